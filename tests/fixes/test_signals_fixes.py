"""Windows and transforms at the sizes of real audio, against NumPy and SciPy."""

import numpy as np
import pytest
import scipy.signal
from fix_helpers import op_named, without_sizes
from helpers import foreign_only, mapped, to_numpy
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.core
CLIP = np.random.default_rng(0).normal(size=1234).astype("float32")


def spectrum(clip, window, stride, size):
    before = (size - len(window)) // 2
    window = np.pad(window, (before, size - len(window) - before))
    frames = sliding_window_view(np.pad(clip, size // 2, "reflect"), size)[::stride]
    return np.fft.rfft(frames * window)


@foreign_only
@pytest.mark.parametrize(("name", "length"), [("hann", 255), ("hamming", 25)])
def test_stft_with_a_window_of_odd_length(name, length):
    real, imag = without_sizes(lambda x: ops.stft(x, length, 128, 256, name), CLIP)
    expected = spectrum(CLIP, scipy.signal.get_window(name, length), 128, 256)
    assert_allclose(real + 1j * imag, expected, atol=1e-4)


def test_stft_of_a_clip_shorter_than_half_a_frame_with_a_window_from_the_element():
    clip, window = CLIP[:50], np.abs(CLIP[:256])
    real, imag = without_sizes(lambda x, w: ops.stft(x, 256, 16, 256, w), clip, window)
    assert_allclose(real + 1j * imag, spectrum(clip, window, 16, 256), atol=1e-4)


@pytest.mark.parametrize("sizes", [(256, 64, 256), (400, 160, 512), (255, 100, 255)])
def test_istft_undoes_stft_at_both_ends(sizes):
    def round_trip(x):
        return ops.istft(ops.stft(x, *sizes), *sizes, length=len(CLIP))

    clips = np.stack([CLIP, -CLIP])
    assert_allclose(without_sizes(round_trip, clips), clips, atol=1e-4, strict=True)


@pytest.mark.parametrize("length", [1, 2, 5])
def test_bartlett_of_a_length_from_the_element(length):
    assert_allclose(mapped(ops.bartlett, length), np.bartlett(length), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("blackman", ()), ("hamming", ()), ("hanning", ()), ("kaiser", (2.0,))],
)
def test_windows_of_one_sample(name, arguments):
    window = op_named(name)
    assert_array_equal(mapped(lambda n: window(n, *arguments), 1), [1])


def test_stft_of_short_frames_without_a_window():
    def spectrum(x):
        return ops.stft(x, 12, 4, 16, window=None)

    clip = np.sin(np.arange(64, dtype="float32"))
    expected = to_numpy(spectrum(ops.convert_to_tensor(clip)))
    assert_allclose(mapped(spectrum, clip), expected, atol=1e-5)

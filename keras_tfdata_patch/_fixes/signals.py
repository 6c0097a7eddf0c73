"""Faults in windows and in the short-time Fourier transform."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._fixes.padding import padded
from keras_tfdata_patch._fixes.registry import fixes
from keras_tfdata_patch._graph_helpers import (
    alike_in_shape,
    arguments_of,
    as_tensor,
    shape_of,
)
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

_WINDOWS: dict[str, Function] = {"hann": np.hanning, "hamming": np.hamming}


@fixes("numpy", "bartlett")
def _bartlett(_: Function, x: TensorLike) -> Any:
    """Keras tests the length with a Python `if`, which fails in any graph."""
    length = tf.cast(x, tf.float32)
    middle = (length - 1) / 2
    window = 1 - tf.math.divide_no_nan(tf.abs(tf.range(length) - middle), middle)
    return tf.cast(window, keras.config.floatx())


@fixes("numpy", "blackman", "hamming", "hanning", "kaiser")
def _window_of_one(original: Function, x: TensorLike, *args: Any) -> Any:
    """If a length of 1 is not static, TensorFlow divides by zero."""
    window = original(x, *args)
    return tf.where(tf.size(window) == 1, tf.ones_like(window), window)


def _periodic(window: Any, length: int) -> Any:
    """TensorFlow's own windows are symmetric, not periodic, if the length is odd."""
    if isinstance(window, str) and window in _WINDOWS:
        return _WINDOWS[window](length + 1)[:-1] if length > 1 else np.ones(1)
    return window


def _arguments(original: Function, *args: Any) -> dict[str, Any]:
    """Keras takes a window of unknown length for one of the wrong length."""
    given = arguments_of(original, *args)
    window = given["window"]
    if tf.is_tensor(window) and window.shape.as_list() == [None]:
        given["window"] = tf.ensure_shape(window, [given["sequence_length"]])
    return given


@fixes("math", "stft")
def _stft(original: Function, *args: Any) -> Any:
    """TensorFlow has other windows, and cannot mirror a clip under half a frame."""
    given = _arguments(original, *args)
    if native.is_foreign:
        given["window"] = _periodic(given["window"], given["sequence_length"])
    if given["window"] is None and native.pads_short_frames:
        given["window"] = np.ones(given["sequence_length"])
    x, half = as_tensor(given["x"]), given["fft_length"] // 2
    if given["center"] and x.shape.rank and (x.shape[-1] or 0) <= half:
        x = padded(x, x.shape.rank - 1, half, half, "reflect")
        given |= {"x": x, "center": False}
    return original(**given)


def _centered(window: Any, length: int, size: int, dtype: DType) -> Tensor:
    if isinstance(window, str) and not native.is_foreign:  # As its `stft` takes it.
        make = tf.signal.hann_window if window == "hann" else tf.signal.hamming_window
        window = make(length)
    window = tf.ensure_shape(as_tensor(_periodic(window, length), dtype), [length])
    before = (size - length) // 2
    return tf.pad(window, [[before, size - length - before]])


@fixes("math", "istft")
def _istft(original: Function, *args: Any) -> Any:
    """Keras divides by the overlap of an endless clip, and so fades its ends."""
    given = _arguments(original, *args)
    given["x"] = _two_parts(given["x"])
    if not context.in_non_native_graph():
        return original(**given)
    size, stride = given["fft_length"], given["sequence_stride"]
    if given["window"] is None:
        # Keras does not undo the overlap then, so a clip comes back louder.
        given |= {"window": np.ones(size), "sequence_length": size}
        gain = size / stride
    else:
        gain = 1
    # Keras checks the arguments, and gives the length. Its ops are pruned.
    plain = original(**given)
    window = _centered(given["window"], given["sequence_length"], size, plain.dtype)
    frames = tf.signal.irfft(tf.complex(*map(as_tensor, given["x"])), [size])
    weights = tf.broadcast_to(window**2, (shape_of(frames)[-2], size))
    overlap = tf.signal.overlap_and_add(weights, stride)
    clip = tf.signal.overlap_and_add(frames * window, stride)
    clip *= gain / tf.where(overlap > 1e-10, overlap, tf.ones_like(overlap))
    start = size // 2 if given["center"] else 0
    end = (
        shape_of(clip)[-1] - start
        if given["length"] is None
        else start + given["length"]
    )
    return tf.ensure_shape(clip[..., start:end], plain.shape)


def _two_parts(x: Any) -> Any:
    """Keras compares the static shapes of the real and the imaginary part."""
    is_pair = isinstance(x, list | tuple) and len(x) == 2
    return alike_in_shape(*map(as_tensor, x)) if is_pair else x


@fixes("math", "fft", "fft2", "ifft2", "irfft")
def _transform(original: Function, x: Any, *args: Any) -> Any:
    return original(_two_parts(x), *args)

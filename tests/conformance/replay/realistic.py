"""Arguments that real data has and Keras's tests mostly lack.

Most are the cases of the sweep, with their floats changed in one way.
"""

from functools import partial

import keras
import ml_dtypes
import numpy as np

from ..cases import floats, ints
from ..layer_cases import FIXED_IMAGE_LAYERS, LAYER_CASES, RANDOM_IMAGE_LAYERS
from ..op_cases import OP_CASES
from .calls import Call
from .operands import calls_with_other_operands

# They give floats for uint8 by design, which the tests of built-in layers cover.
_IMAGE_LAYERS = {f"layers.{name}" for name in FIXED_IMAGE_LAYERS | RANDOM_IMAGE_LAYERS}
# LAPACK does not define what these do with a NaN, and some never return.
_DECOMPOSITIONS = """cholesky cholesky_inverse det eig eigh inv logdet lstsq lu_factor
    matrix_rank pinv qr slogdet solve solve_triangular svd"""


def _as_uint8(x):
    scale = 255 if 0 <= x.min() <= x.max() <= 1 else 50
    return np.array(np.abs(np.nan_to_num(x, posinf=0, neginf=0) * scale), "uint8")


def _as_int64(x):
    """As from `Dataset.range`, a vocabulary or a `tf.train.Example`."""
    return np.array(np.ceil(np.nan_to_num(x, posinf=0, neginf=0) * 2), "int64")


def _with_one(value, x):
    x = x.copy()
    x.flat[x.size // 2] = value
    return x


def _variants(case):
    """Yields a name, and the samples of `case` changed accordingly."""

    def changed(change, samples):
        return keras.tree.map_structure(
            lambda x: change(x) if x.dtype == np.float32 else x, samples
        )

    first, others = case.samples[:1], case.samples[1:]
    leading = keras.tree.flatten(first)[0]
    is_op = not case.name.startswith("layers.")
    if leading.dtype == np.float32 and case.name not in _IMAGE_LAYERS:
        yield "uint8", changed(_as_uint8, first) + others
    if is_op and leading.dtype == np.float32:
        for dtype in np.float16, ml_dtypes.bfloat16:
            yield (
                dtype.__name__,
                changed(lambda x, to=dtype: x.astype(to), case.samples),
            )
        if case.name.removeprefix("ops.") not in _DECOMPOSITIONS.split():
            for origin, value in ("NaN", np.nan), ("infinity", -np.inf):
                yield origin, changed(partial(_with_one, value), first) + others
            yield "int64", changed(_as_int64, case.samples)
    if is_op and leading.ndim == 2:
        yield (
            "vector",
            tuple(np.array(x[0]) if x.ndim == 2 else x for x in case.samples),
        )
    if is_op and leading.dtype == np.int32:
        yield "uint8", (np.array(np.abs(leading), "uint8"), *others)
    if is_op and leading.ndim:
        # As for an image without boxes.
        rows = leading.shape[:1]
        yield "empty", tuple(x[:0] if x.shape[:1] == rows else x for x in case.samples)


def _from_the_sweep():
    for case in [*OP_CASES, *LAYER_CASES]:
        if not case.variant and case.name != "ops.convert_to_numpy":
            for origin, samples in _variants(case):
                yield Call(case.name, origin, samples, {}, case=case)


def _audio():
    def call(name, *args, **kwargs):
        return Call(f"ops.{name}", "audio", args, kwargs)

    clip, clips = floats(1234), floats(2, 4000)
    for x, window, hop, size in (
        (clip, 256, 64, 256),
        (clip, 512, 256, 512),
        (clip, 255, 128, 256),
        (clip, 25, 10, 32),
        (clips, 400, 160, 512),
        (clips, 401, 160, 401),
    ):
        for options in (
            {},
            {"window": "hamming"},
            {"window": "hamming", "center": False},
        ):
            yield call("stft", x, window, hop, size, **options)
            shape = (*x.shape[:-1], 1 + x.shape[-1] // hop, 1 + size // 2)
            spectrum = floats(*shape), floats(*shape, seed=1)
            yield call("istft", spectrum, window, hop, size, **options)
        yield call("istft", spectrum, window, hop, size, length=x.shape[-1] - hop)
        yield call("extract_sequences", x, window, hop)
        yield call("rfft", x, size)
    yield call("stft", clip[:200], 512, 128, 512)
    for mode in "constant", "reflect", "symmetric", "edge", "wrap":
        yield call("pad", clips[:, :100], ((0, 0), (30, 250)), mode)
    samples = ints(4000, low=-(2**15), high=2**15, dtype="int16")
    for name in "abs max mean std sum square cumsum sort sign diff".split():
        yield call(name, samples)


def _pictures():
    pixels = ints(20, 30, 3, high=256, dtype="uint8")
    table = floats(256)
    yield Call("ops.take", "pixels", (table, pixels), {})
    yield Call("ops.take_along_axis", "pixels", (table, pixels.ravel()), {"axis": 0})
    yield Call("ops.bincount", "pixels", (pixels.ravel(),), {"minlength": 256})
    yield Call("ops.rot90", "pixels", (pixels, 3), {})
    for hue in -0.7, 1.3:
        hsv = floats(4, 4, 3, low=0, high=1) + np.float32([hue, 0, 0])
        yield Call("ops.image.hsv_to_rgb", "pixels", (hsv,), {})


def _tables():
    ids = ints(3, 4, low=2**24, high=2**25)
    weights = ints(4, 4, high=3)
    for name in "dot inner matmul tensordot".split():
        yield Call(
            f"ops.{name}",
            "ids",
            (ids, weights),
            {"axes": 1} if name == "tensordot" else {},
        )
    for name in "vdot outer kron add maximum".split():
        yield Call(f"ops.{name}", "ids", (ids, weights[:3]), {})
    for name in "sum cumsum sort argsort argmax unique diff".split():
        yield Call(f"ops.{name}", "ids", (ids,), {})
    with_gaps = np.int32([0, 0, 3])
    for name in "max", "min", "sum", "prod":
        yield Call(f"ops.segment_{name}", "ids", (floats(3, 4), with_gaps, 5, True), {})


def realistic_calls():
    return [
        *_from_the_sweep(),
        *_audio(),
        *_pictures(),
        *_tables(),
        *calls_with_other_operands(),
    ]

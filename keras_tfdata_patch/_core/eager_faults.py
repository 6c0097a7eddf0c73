"""Tells `assert_matches_eager` where a pipeline is right and the eager call is not."""

import contextlib
import contextvars
from collections.abc import Iterator

from keras_tfdata_patch._native import native

#: For each backend, the ops that are wrong there. Fixes of layers note their own.
_OF_OPS = {
    "jax": {
        "adaptive_average_pool average_pool": "It adds uint8 in uint8, which wraps.",
        "shuffle": "It shuffles each column by itself.",
        "sobel_edges": "It pads with zeros, and so finds edges at the border.",
    },
    "torch": {
        "affine_transform": "It rounds ties to even, and so drops columns.",
        "argpartition": "It truncates floats before it compares them.",
        "associative_scan": "It gives integers the dtype float32.",
        "dot inner tensordot vdot": "It multiplies integers as float32.",
        "istft": "It may fade the ends of a clip.",
        "nonzero": "It stacks the indices of all axes.",
        "perspective_transform": "It casts the corners to the dtype of the pixels.",
        "scale_and_translate": "It fills the outside of integers with their minimum.",
        "sobel_edges": "It pads with zeros, and so finds edges at the border.",
        "top_k": "Its indices are int64.",
    },
    "tensorflow": {
        "affine_transform": 'With `fill_mode="wrap"` it takes the wrong pixels.',
        "digitize dot": "It rounds integers to float32.",
        "hsv_to_rgb": "It gives a hue outside 0 to 1 the wrong colour.",
        "median": "It gives NaN beside an infinity.",
        "moments": "It truncates the mean of integers.",
        "vstack": "It joins vectors end to end.",
    },
}

_met: contextvars.ContextVar[dict[str, None] | None] = contextvars.ContextVar(
    "met", default=None
)


def note(name: str, fault: str) -> None:
    """Records that the graph being traced mends a fault of the op or layer `name`."""
    if (met := _met.get()) is not None:
        met[f"`{name}`: {fault}"] = None


def note_op(name: str) -> None:
    for names, fault in _OF_OPS[native.name].items():
        if name in names.split():
            note(name, fault)


@contextlib.contextmanager
def collected() -> Iterator[dict[str, None]]:
    """Collects the faults that are noted in a block, in order and once each."""
    met: dict[str, None] = {}
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)

"""The Python values that layers may exchange, and their symbolic stand-ins."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Nest
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes

NUMBERS = (bool, int, float)
_SCALARS = (*NUMBERS, str, bytes, type(None))


def is_python_value(value: Any) -> bool:
    return isinstance(value, _SCALARS)


def is_number(value: Any) -> bool:
    """Whether `value` is a Python number, or the symbol that an exporter has for it."""
    return isinstance(value, NUMBERS) or native.is_symbolic_dimension(value)


def is_tensor(value: Any) -> bool:
    return bool(
        isinstance(value, keras.KerasTensor | keras.Variable)
        or native.is_tensor(value)
        or tf.is_tensor(value)
    )


def is_shape(value: Any) -> bool:
    return isinstance(value, native.shape_types)


def plain(structure: Nest) -> Any:
    """Spells shapes as tuples and NumPy scalars as numbers, on every backend."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, np.number | np.bool_ | np.str_):
            return leaf.item()
        return tuple(leaf) if is_shape(leaf) else leaf

    return keras.tree.map_structure(convert, structure)


def same(first: Any, second: Any) -> bool:
    """Equality in which `True` is not 1, and NaN is NaN."""
    return is_python_value(first) and repr(first) == repr(second)


class Known(keras.KerasTensor):
    """Holds the place of a Python value where Keras needs a `KerasTensor`."""

    def __init__(self, value: Any) -> None:
        super().__init__((), dtypes.of_python_value(value))
        self.value = value


class Unknown(keras.KerasTensor):
    """A Python number that is known only at run time, such as a size."""

    def __init__(self, dtype: str) -> None:
        super().__init__((), dtype)


def reveal(structure: Nest) -> Any:
    """Replaces each `Known` with its value."""
    return keras.tree.map_structure(
        lambda leaf: leaf.value if isinstance(leaf, Known) else leaf, structure
    )


def check_outputs(outputs: Nest, producer: str) -> None:
    """Refuses what a symbolic output cannot stand for."""
    for path, leaf in keras.tree.flatten_with_path(outputs):
        if not (isinstance(leaf, keras.KerasTensor) or is_python_value(leaf)):
            place = "".join(f"[{key!r}]" for key in path)
            raise ValueError(
                "All operation outputs must be tensors, or ints, floats, bools, "
                f"strings or `None`, but {producer} returned a value of type "
                f"`{type(leaf).__name__}` at `outputs{place}`. Convert an array with "
                "`keras.ops.convert_to_tensor`, and keep other objects out of the "
                "outputs."
            )

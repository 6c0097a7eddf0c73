"""Lets an op in a Functional model take sizes that are known only at run time.

`ops.reshape(x, (-1, h, w, 8))` keeps its shape as a setting of the `Reshape`
operation, where the model would never see `h` and `w`. So an op whose settings
hold a `KerasTensor` is replaced by one that takes them as an argument. The bounds
of a slice are hidden in the same way.
"""

import contextlib
from typing import Any

import keras

from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._outputs import examples, internals, output_specs
from keras_tfdata_patch._patching import Function, around


@keras.saving.register_keras_serializable("keras_tfdata_patch")
class WithSettings(keras.Operation):
    """Runs the op of Keras that `path` names. Saved models use this name."""

    def __init__(self, path: str, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.path = path
        self._op_class = internals.op_class(path)

    def _op(self, settings: dict[str, Any]) -> Any:
        op = object.__new__(self._op_class)  # Its `__init__` has made the settings.
        for name, value in settings.items():
            setattr(op, name, value)
        return op

    def call(self, *args: Any, settings: dict[str, Any], **kwargs: Any) -> Any:
        return self._op(settings).call(*args, **kwargs)

    def compute_output_spec(
        self, *args: Any, settings: dict[str, Any], **kwargs: Any
    ) -> Any:
        # Few ops can tell their shape from such settings.
        with contextlib.suppress(TypeError, ValueError):
            return self._op(settings).compute_output_spec(*args, **kwargs)
        if not all(
            examples.is_unknown_number(leaf)
            for leaf in tensors.leaves(settings)
            if isinstance(leaf, keras.KerasTensor)
        ):
            raise ValueError(
                f"The shape that '{self.name}' gives depends on the values in a "
                "tensor. Have the layer return its sizes as Python numbers, or call "
                "the op inside a layer that has a `compute_output_spec`."
            )
        return output_specs.infer_by_example(
            self.call, *args, settings=settings, **kwargs
        )

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "path": self.path}


@keras.saving.register_keras_serializable("keras_tfdata_patch")
class WithBounds(keras.Operation):
    """`x[key]`, with a list of bounds for each slice. Saved models use this name."""

    def call(self, x: Any, key: Any) -> Any:
        return x[tuple(slice(*k) if isinstance(k, list | tuple) else k for k in key)]

    def compute_output_spec(self, x: Any, key: Any) -> Any:
        # Keras works out the rest, for a shape in which these axes are unknown.
        parts = [part for part in key if part is not None]
        ellipsis = next((i for i, k in enumerate(parts) if k is ...), len(parts))
        axes = (i if i < ellipsis else i - len(parts) for i in range(len(parts)))
        unknown = {
            axis % len(x.shape)
            for axis, part in zip(axes, parts, strict=True)
            if tensors.has_keras_tensor(part)
        }
        shape = (None if i in unknown else size for i, size in enumerate(x.shape))
        known = keras.tree.map_structure(
            lambda k: 1 if isinstance(k, keras.KerasTensor) else k, key
        )
        return examples.reshaped(x, self.call(examples.reshaped(x, shape), known).shape)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}


def _with_open_slices(key: Any) -> list[Any] | None:
    """Returns `key` as `WithBounds` takes it, if there is an unknown size in it."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(part, list | tuple) for part in parts):
        return None  # Keras has its own answer to a list of indices.
    parts = [[k.start, k.stop, k.step] if isinstance(k, slice) else k for k in parts]
    symbols = [k for k in tensors.leaves(parts) if isinstance(k, keras.KerasTensor)]
    for symbol in symbols:
        if symbol.shape or "int" not in symbol.dtype:
            raise ValueError(
                "An index or a slice in a Functional model takes only scalar integers. "
                "Write `size // 2` for `size / 2`, and `keras.ops.take` for an array "
                f"of indices. Received: {symbol}"
            )
    return parts if symbols else None


@around("keras:Operation", "symbolic_call")
def pass_settings(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An op would keep an unknown size as a setting, out of the graph."""
    path = internals.op_path(type(op))
    if path == "numpy:GetItem" and len(args) == 2:
        if (key := _with_open_slices(args[1])) is not None:
            return original(WithBounds(), args[0], key)
    elif path is not None:
        settings = {
            name: value
            for name, value in vars(op).items()
            if name != "name" and not name.startswith("_")
        }
        if tensors.has_keras_tensor(settings):
            op = WithSettings(path, name=op.name)
            return original(op, *args, settings=settings, **kwargs)
    return original(op, *args, **kwargs)

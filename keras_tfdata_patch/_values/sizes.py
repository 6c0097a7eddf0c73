"""Lets an op in a Functional model take sizes that are known only at run time.

`ops.reshape(x, (-1, h, w, 8))` keeps its shape as a setting of the `Reshape`
operation, where the model would never see `h` and `w`. So an op whose settings
hold a `KerasTensor` is replaced by one that takes them as an argument.
"""

import contextlib
from typing import Any

import keras

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import tensors
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._values import examples, inference


@keras.saving.register_keras_serializable("keras_tfdata_patch")
class WithSettings(keras.Operation):
    """Runs the op of Keras that `path` names. Saved models use this name."""

    def __init__(self, path: str, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.path = path
        self._op_class = keras_internals.op_class(path)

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
        return inference.infer_by_example(self.call, *args, settings=settings, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "path": self.path}


@around
def pass_settings(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Operation.symbolic_call`."""
    if (path := keras_internals.op_path(type(op))) is not None:
        settings = {
            name: value
            for name, value in vars(op).items()
            if name != "name" and not name.startswith("_")
        }
        if tensors.has_keras_tensor(settings):
            op = WithSettings(path, name=op.name)
            return original(op, *args, settings=settings, **kwargs)
    return original(op, *args, **kwargs)

"""What stands in for a part that has stepped aside, where a use would be wrong."""

from typing import Any, NoReturn

import tensorflow as tf

from keras_tfdata_patch._compat.keras_internals import ImageLayer
from keras_tfdata_patch._dispatch import context, hooks, tensors
from keras_tfdata_patch._dispatch.context import LayerKind
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, Patch, wrapping


def public_name(name: str, cause: str) -> Any:
    """Returns a stand-in that raises when it is called, or its subclass is."""
    if name == "jit_compile":
        return lambda fn: fn

    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(f"Cannot use `{name}`. {cause}")

    return type(name, (), {"__new__": refuse})


def patches(part: str, cause: str) -> list[Patch]:
    def refuse_ragged(original: Function, op: Function, args: Any, kwargs: Any) -> Any:
        is_new = context.current().layer in (None, LayerKind.ORDINARY)
        leaves = tensors.leaves((args, kwargs)) if is_new and native.is_foreign else []
        if any(isinstance(leaf, tf.RaggedTensor) for leaf in leaves):
            raise RuntimeError(f"`{op.__name__}` cannot take a ragged batch. {cause}")
        return original(op, args, kwargs)

    def refuse_annotations(original: Function, layer: Any, inputs: Any) -> Any:
        if isinstance(layer, ImageLayer) and isinstance(inputs, dict):
            annotations = {"bounding_boxes", "keypoints", "segmentation_masks"}
            for key in inputs.keys() & annotations:
                raise RuntimeError(f"'{layer.name}' cannot move '{key}'. {cause}")
        return original(layer, inputs)

    def refuse_export(original: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
        is_wide = any("64" in x.dtype for x in getattr(model, "inputs", None) or ())
        if is_wide or any(isinstance(x, ImageLayer) for x in model._flatten_layers()):
            raise RuntimeError(f"'{model.name}' would be exported wrongly. {cause}")
        return original(model, *args, **kwargs)

    rows: dict[str, tuple[tuple[str, str], Function]] = {
        "_ragged": (hooks.CALL_OP, refuse_ragged),
        "_fixes": (hooks.CONVERT_INPUTS, refuse_annotations),
        "_export": (("keras:Model", "export"), refuse_export),
    }
    if part not in rows:
        return []
    target, refuse = rows[part]
    return [Patch(*target, wrapping(refuse), reason=f"It stands in for `{part}`.")]

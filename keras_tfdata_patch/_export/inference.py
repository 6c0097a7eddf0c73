"""Traces an export as `predict` runs: in inference mode, and from its inputs."""

import contextlib
import functools
import inspect
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Layer, Model
from keras_tfdata_patch._export import internals
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing
from keras_tfdata_patch._thread_values import ThreadValue

#: While it is true, a layer gets `training=False` unless its caller says otherwise.
is_exporting = ThreadValue(False)


@replacing("keras:Layer", "_get_call_context")
def default_to_inference(original: Function) -> Function:
    """An exporter calls a model without saying that it does not train."""

    @functools.wraps(original)
    def get_call_context(self: Layer) -> Any:
        call_context = original(self)
        if is_exporting.value and getattr(call_context, "training", None) is None:
            call_context.training = False
        return call_context

    return get_call_context


@replacing("keras:Model", "_default_save_signature", needed=not native.is_foreign)
def default_signature(original: property) -> property:
    """`tf.saved_model.save` would serve a model that augments."""

    def signature(model: Model) -> Any:
        function = original.__get__(model)
        serve = is_exporting.set_to(True)(function.python_function)
        return tf.function(serve, function.input_signature)

    return property(signature)


@around("keras:Model", "export")
def export(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """An export would trace layers that augment by default, or lose its input."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    with is_exporting.set_to(True):
        if call.arguments.get("format", "tf_saved_model") != "tf_saved_model":
            _refuse_lost_input(model, call.arguments.get("input_signature"))
        return original(model, *args, **kwargs)


def _refuse_lost_input(model: Model, signature: Any) -> None:
    """Raises if the export would keep what NumPy made of its example input."""
    is_lost = False
    with contextlib.suppress(Exception):  # The export has its own word for any error.
        specs = signature or internals.input_signature_of(model)
        is_lost = native.leaves_backend(model, specs)
    if is_lost:
        raise ValueError(
            f"Model '{model.name}' computes with its input in NumPy or TensorFlow, as "
            "a lookup or `Hashing` does, so this export would hold a constant in its "
            'place. Export with `format="tf_saved_model"`, or leave that layer out.'
        )

"""Lets layers and models return and take Python values beside tensors."""

from keras_tfdata_patch._outputs import (
    arguments,
    functional,
    op_settings,
    output_specs,
    predict,
)
from keras_tfdata_patch._outputs.output_specs import compute_output_spec
from keras_tfdata_patch._patching import Patch

__all__ = ["compute_output_spec"]

PATCHES = (
    Patch(
        "keras.src.layers.layer",
        "is_backend_tensor_or_symbolic",
        arguments.accept_python_values,
        reason="It refuses Python values by position, and in a nest of tensors.",
    ),
    Patch(
        "keras:Layer",
        "__call__",
        arguments.refuse_likely_mistakes,
        reason="A value that was meant as `training` must still be refused.",
    ),
    Patch(
        "keras.src.layers.layer:CallSpec",
        "__init__",
        arguments.set_values_aside,
        reason="It would ask a Python value for its shape.",
    ),
    Patch(
        "keras:Layer",
        "_set_mask_metadata",
        arguments.mask_tensors_only,
        reason="It would attach a mask to a Python value.",
    ),
    Patch(
        "keras.src.backend",
        "compute_output_spec",
        output_specs.infer_for_keras,
        reason="Each backend fails on Python values, or turns them into tensors.",
    ),
    Patch(
        "keras:Layer",
        "compute_output_spec",
        output_specs.infer_for_layer,
        reason="A value that is known at build time must come back as itself.",
    ),
    Patch(
        "keras:Operation",
        "symbolic_call",
        op_settings.pass_settings,
        reason="An op would keep an unknown size as a setting, out of the graph.",
    ),
    Patch(
        "keras.src.ops.node:Node",
        "__init__",
        functional.record_values,
        reason="It refuses outputs that are not tensors.",
    ),
    Patch(
        ("keras:Function", "keras.src.models.functional:Functional"),
        "__init__",
        functional.accept_value_outputs,
        reason="It refuses Python values as a model's outputs.",
    ),
    Patch(
        "keras:Function",
        "_run_through_graph",
        functional.check_values_while_running,
        reason="A value that was taken as constant could change in silence.",
    ),
    Patch(
        "keras:Function",
        "compute_output_spec",
        functional.infer_model_outputs,
        reason="A nested model would turn its Python values into tensors.",
    ),
    Patch(
        "keras:Sequential",
        "build",
        functional.mark_chain,
        reason="It would keep the sizes of its first input for all later ones.",
    ),
    Patch(
        "keras:Model",
        "predict_step",
        predict.encode_step,
        reason="A compiled step can return only tensors.",
    ),
    Patch(
        "keras:Model",
        ("predict", "predict_on_batch"),
        predict.decode_predictions,
        reason="It must turn the step's codes back into Python values.",
    ),
    Patch(
        "keras.callbacks:CallbackList",
        "on_predict_batch_end",
        predict.decode_for_callbacks,
        reason="Callbacks would get the step's codes.",
    ),
)

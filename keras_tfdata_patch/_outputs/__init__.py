"""Lets layers and models return and take Python values beside tensors."""

from keras_tfdata_patch._outputs import arguments, functional, op_settings, predict
from keras_tfdata_patch._outputs.output_specs import compute_output_spec

__all__ = ["compute_output_spec"]

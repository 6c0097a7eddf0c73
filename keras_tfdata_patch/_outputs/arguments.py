"""Lets a layer take Python values by position, and beside tensors in a nest."""

import functools
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._aliases import Layer, Nest
from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._dispatch import tensors
from keras_tfdata_patch._native import native
from keras_tfdata_patch._outputs import python_values
from keras_tfdata_patch._patching import Function, replacing

_BY_KEYWORD_ONLY = ("training", "mask")
# The types of which a lone argument may be refused.
_RAW_DATA = (*python_values.NUMBERS, str, list, tuple)


@replacing("keras.src.layers.layer", "is_backend_tensor_or_symbolic")
def accept_python_values(original: Function) -> Function:
    """Keras refuses Python values by position, and in a nest of tensors.

    It sets `allow_none` only where it would refuse an argument.
    """

    @functools.wraps(original)
    def is_acceptable(x: Any, allow_none: bool = False) -> Any:
        return original(x, allow_none) or (allow_none and _is_data(x))

    return is_acceptable


def _is_data(value: Any) -> bool:
    return (
        python_values.is_python_value(value)
        or python_values.is_number(value)
        or python_values.is_shape(value)
        or isinstance(value, np.ndarray | np.generic)
    )


@replacing("keras:Layer", "__call__")
def refuse_likely_mistakes(original: Function) -> Function:
    """A value that was meant as `training` must still be refused."""

    @functools.wraps(original)
    def call(self: Layer, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or isinstance(args[0], _RAW_DATA):
            _check_positional(self, args)
        return original(self, *args, **kwargs)

    return call


def _check_positional(layer: Layer, args: tuple[Any, ...]) -> None:
    if getattr(layer, "_allow_non_tensor_positional_args", True):
        return
    for position, value in enumerate(args):
        if isinstance(value, (*python_values.NUMBERS, str)):
            if _may_mean_training(layer, position, value):
                _refuse(value, "It could be meant as `training`.")
    if len(args) == 1 and _is_raw_data(args[0]):
        if keras_internals.get_global_attribute("current_call_ctx") is None:
            _refuse(args[0], "Convert it with `keras.ops.convert_to_tensor`.")


def _may_mean_training(layer: Layer, position: int, value: Any) -> bool:
    parameters = [
        parameter
        for parameter in layer._call_signature.parameters.values()
        if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
    ]
    if not parameters:
        return False
    parameter = parameters[min(position, len(parameters) - 1)]
    is_variadic = parameter.kind is parameter.VAR_POSITIONAL
    if parameter.name in _BY_KEYWORD_ONLY:
        return True
    if not isinstance(value, bool):
        return False
    if position >= len(parameters) and not is_variadic:
        return True
    if parameter.default is parameter.empty and not is_variadic:
        return False
    expects_bool = is_variadic or isinstance(parameter.default, bool | None)
    return bool(layer._call_has_training_arg) or not expects_bool


def _is_raw_data(value: Any) -> bool:
    """Whether `value` is a number or a string, or nested lists of them."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_raw_data, value))
    return isinstance(value, (*python_values.NUMBERS, str))


def _refuse(value: Any, advice: str) -> None:
    raise ValueError(
        "Only input tensors may be passed as positional arguments, with Python "
        "values beside them. The following argument value should be passed as a "
        f"keyword argument: {value} (of type {type(value)}). {advice}"
    )


@replacing("keras.src.layers.layer:CallSpec", "__init__")
def set_values_aside(original: Function) -> Function:
    """Keras would ask a Python value for its shape and its mask."""

    @functools.wraps(original)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.nested_tensor_argument_names:
            for name in list(self.nested_tensor_argument_names):
                _keep_tensors(self, name)

    return initialize


def _keep_tensors(call_spec: Any, name: str) -> None:
    argument = call_spec.tensor_arguments_dict[name]
    if isinstance(argument, list | tuple):
        if all(native.is_tensor(item) for item in argument):
            return  # The usual case, as in `Add()([x, y])`.
    leaves = [leaf for leaf in keras.tree.flatten(argument) if leaf is not None]
    if not any(_is_data(leaf) for leaf in leaves):
        return
    if all(_is_data(leaf) for leaf in leaves):
        del call_spec.tensor_arguments_dict[name]
        call_spec.tensor_arguments_names.remove(name)
        call_spec.nested_tensor_argument_names.remove(name)
        call_spec.eager = all(
            native.is_tensor(value)
            for value in call_spec.tensor_arguments_dict.values()
        )
    else:
        call_spec.tensor_arguments_dict[name] = tensors.with_shapes_only(argument)


@replacing("keras:Layer", "_set_mask_metadata")
def mask_tensors_only(original: Function) -> Function:
    """Keras would attach a mask to a Python value."""

    @functools.wraps(original)
    def set_masks(self: Any, inputs: Any, outputs: Nest, previous_mask: Any) -> Any:
        if isinstance(outputs, list | tuple | dict):
            leaves = keras.tree.flatten(outputs)
            if any(
                python_values.is_python_value(x) or python_values.is_number(x)
                for x in leaves
            ):
                return _set_masks(leaves, self.compute_mask(inputs, previous_mask))
        return original(self, inputs, outputs, previous_mask)

    return set_masks


def _set_masks(outputs: list[Any], masks: Any) -> None:
    masks = keras.tree.flatten(masks)
    if len(masks) < len(outputs):  # The masks do not count the Python values.
        outputs = [output for output in outputs if python_values.is_tensor(output)]
    for output, mask in zip(outputs, masks, strict=False):
        if mask is not None and python_values.is_tensor(output):
            if keras_internals.get_keras_mask(output) is None:
                keras_internals.set_keras_mask(output, mask)

"""Hands a key to each element, in transformations whose function draws.

Whether a function draws is known only once TensorFlow has traced it, which
happens inside the transformation. So the transformation gets a stand-in for
its input, and the keys are attached to that just before it is used.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.tf_internals import Wrapper
from keras_tfdata_patch._datasets import nesting, stages, streams
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._dispatch.context import Trace, Transformation
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._random import keys
from keras_tfdata_patch._weights import captures

_DATA, _DATASET = "tensorflow.python.data", "tensorflow.data:Dataset"


def _expecting(
    on_draw: Callable[[Wrapper], None], is_loop_body: bool = False
) -> contextlib.AbstractContextManager[None]:
    return context.changed(transformation=Transformation(on_draw, is_loop_body))


def _keys_for(dataset: Dataset, trace: Trace, captured: list[Tensor]) -> Dataset:
    """Returns a dataset with a key for each element of `dataset`."""
    if not tf.executing_eagerly():
        return tf_internals.VariantDataset(nesting.new_keys(dataset), keys.KEY_SPEC)
    inputs = filter(None, map(stages.stage_of, [dataset._variant_tensor, *captured]))
    shards = trace.shards.union(*(stage.shards for stage in inputs))
    # Readers get instances. This one is for what does not read, such as a SavedModel.
    variant = streams.keys_from(streams.random_source(keys.execution_key()))
    captures.set_origin(variant, streams.KeyStream(trace, shards))
    return tf_internals.VariantDataset(variant, keys.KEY_SPEC)


class _Input(tf_internals.UnaryDataset):
    """A dataset that can gain a key per element. It adds no op of its own."""

    def __init__(self, dataset: Dataset, outputs_keys: bool = False) -> None:
        self._input_dataset = self._original = dataset
        self._outputs_keys = outputs_keys
        super().__init__(dataset, dataset._variant_tensor)

    @property
    def element_spec(self) -> Any:
        keyed = self._input_dataset if self._outputs_keys else self._original
        return keyed.element_spec

    @property
    def _variant_tensor(self) -> Any:
        return self._input_dataset._variant_tensor

    @property
    def has_keys(self) -> bool:
        return self._input_dataset is not self._original

    def attach_keys(self, wrapper: Wrapper) -> None:
        trace = wrapper.function.graph._tfdata_trace
        wrapper._function = streams.take_key_as_argument(wrapper.function, trace.key)
        if not self.has_keys:
            captured = wrapper.function.captured_inputs
            stream = _keys_for(self._original, trace, captured)
            self._input_dataset = tf.data.Dataset.zip(self._original, stream)

    def step_aside(self, result: Any) -> None:
        """Leaves `result` as it would be without us, if nothing drew."""
        if getattr(result, "_input_dataset", None) is self and not self.has_keys:
            result._input_dataset = self._original


@around(_DATASET, ("map", "flat_map", "interleave", "reduce"))
def key_elements(
    original: Function, dataset: Dataset, *args: Any, **kwargs: Any
) -> Any:
    """A function that draws needs a key for each element."""
    keyed = _Input(dataset)
    with _expecting(keyed.attach_keys):
        result = original(keyed, *args, **kwargs)
    keyed.step_aside(result)
    return result


@around(
    (
        f"{_DATA}.ops.scan_op:_ScanDataset",
        f"{_DATA}.ops.readers:ParallelInterleaveDataset",
        f"{_DATA}.experimental.ops.batching:_MapAndBatchDataset",
    ),
    "__init__",
)
def key_elements_on_init(
    original: Function, result: Any, input_dataset: Dataset, *args: Any, **kwargs: Any
) -> None:
    """TensorFlow also makes these stages without their `Dataset` method."""
    keyed = _Input(input_dataset)
    # AutoGraph turns `for element in dataset` into a scan with this option.
    is_loop_body = kwargs.get("use_default_device") is False
    with _expecting(keyed.attach_keys, is_loop_body):
        original(result, keyed, *args, **kwargs)
    keyed.step_aside(result)


@around(_DATASET, ("filter", "take_while"))
def key_predicate(
    original: Function, dataset: Dataset, *args: Any, **kwargs: Any
) -> Any:
    """A predicate that draws needs a key, which must not be passed on."""
    keyed = _Input(dataset, outputs_keys=True)
    with _expecting(keyed.attach_keys):
        result = original(keyed, *args, **kwargs)
    keyed.step_aside(result)
    return result.map(_first) if keyed.has_keys else result


def _first(first: Any, _: Any) -> Any:
    return first


def _replay(wrapper: Wrapper) -> Function:
    """Calls a function that has been traced, without tracing it again."""
    function, trace = wrapper.function, wrapper.function.graph._tfdata_trace
    draws = trace.key is not None
    if draws:
        function = streams.take_key_as_argument(function, trace.key)

    def call(*args: Any) -> Any:
        spec = wrapper._input_structure
        element = args if type(spec) is tuple else args[0]
        inputs = tf_internals.structure.to_tensor_list(spec, element)
        inputs += [keys.execution_key()] if draws else []
        outputs = function._call_flat(inputs, function.captured_inputs)
        if current := captures.current_trace():
            current.records |= trace.records
            current.draws += trace.draws
            current.notes |= trace.notes
        return tf_internals.structure.from_compatible_tensor_list(
            wrapper.output_structure, tf.nest.flatten(outputs)
        )

    return call


@around(_DATASET, "group_by_window")
def key_windows(original: Function, dataset: Dataset, *args: Any, **kwargs: Any) -> Any:
    """Each function of `group_by_window` that draws needs keys of its own."""
    drawing: list[Any] = []
    with _expecting(drawing.append):
        grouped = original(dataset, *args, **kwargs)
    if not drawing:
        return grouped
    # Moves the functions into a `map` and a `flat_map`, which have keys.
    group_of = _replay(grouped._key_func)
    size_of = _replay(grouped._window_size_func)
    is_tuple = type(dataset.element_spec) is tuple
    labelled = dataset.map(lambda *x: (x if is_tuple else x[0], group_of(*x)))
    windows = original(
        labelled,
        key_func=lambda _, group: group,
        reduce_func=lambda group, window: tf.data.Dataset.from_tensors(
            (group, window.map(_first))
        ),
        window_size_func=size_of,
    )
    return windows.flat_map(_replay(grouped._reduce_func))

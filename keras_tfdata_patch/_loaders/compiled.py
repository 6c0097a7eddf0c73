"""One trace of a pipeline function, to be called without a dataset."""

from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, Tensor
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._compat.tf_internals import structure
from keras_tfdata_patch._datasets import fitting, streams
from keras_tfdata_patch._datasets.stages import Stage, trace_of
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._loaders import elements
from keras_tfdata_patch._loaders.internals import eager_context, execute
from keras_tfdata_patch._patching import Function
from keras_tfdata_patch._random import draws
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import dependencies_in
from keras_tfdata_patch._weights.mirrors import Mirror
from keras_tfdata_patch._weights.records import Record


def _options() -> tuple[Any, ...]:
    """Those of `tf.data`. Folding constants would turn `x / 255` into a product."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    rewrites = config.graph_options.rewrite_options
    rewrites.constant_folding = rewrites.layout_optimizer = rewrites.OFF
    return "executor_type", "", "config_proto", config.SerializeToString()


_OPTIONS = _options()


class Compiled:
    """Holds the graph of `fn` for elements of one spec, and what it has captured."""

    def __init__(self, fn: Function, element_spec: Nest) -> None:
        asked = context.Transformation(lambda _: None, keys_every_draw=True)
        with context.changed(transformation=asked):
            wrapper = tf_internals.Wrapper(
                fn, "Transform", input_structure=element_spec
            )
        self._function, self._output_spec = wrapper.function, wrapper.output_structure
        trace = trace_of(self._function) or context.Trace(None)  # None in debug mode.
        self.draws = trace.key is not None
        if self.draws:
            self._function = streams.take_key_as_argument(self._function, trace.key)
        origins = list(map(captures.origin_of, self._function.captured_inputs))
        if any(isinstance(x, Stage) and x.contents.streams for x in origins):
            raise ValueError(
                "This function reads a dataset that draws and was made outside it, so "
                "`rng` could not decide those draws. Call its `map` in the function."
            )
        self._dependencies = dependencies_in([*trace.records, *origins])
        fitting.read_by_loaders |= [x for x in self._dependencies if type(x) is Mirror]
        numbers = draws.portable_inputs(trace.draws)
        self._captured = [
            numbers.get(captures.origin_of(x), x)
            for x in self._function.captured_inputs
        ]

    def catch_up(self) -> bool:
        """Follows what has changed in its layers. False if only a new trace can."""
        for each in self._dependencies:
            if isinstance(each, Record) and each.changed_attributes():
                return False
            if not (each.waits_for_epoch and fitting.running):
                each.refresh()
        return True

    def __call__(self, leaves: list[Tensor], key: int | None) -> Any:
        inputs = leaves if key is None else [*leaves, tf.constant(key, tf.int64)]
        tables = {
            k: v for x in self._dependencies for k, v in (x.replacements or {}).items()
        }
        captured = [tables.get(id(x), x) for x in self._captured]
        with tf.device("CPU:0"):
            name, count = self._function.name, len(self._function.outputs)
            flat = execute(name, count, inputs + captured, _OPTIONS, eager_context())
            outputs = structure.from_compatible_tensor_list(self._output_spec, flat)
            return tf.nest.map_structure(elements.to_array, outputs)

"""What must happen when a pipeline is iterated, saved or sent elsewhere."""

import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch import _graphs, _keys, _mirrors, _tf_internals
from keras_tfdata_patch._patching import Function, around

_VARIABLE_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd")
# Stateful in name only, or only if a function that they call is.
_HARMLESS_STATE = frozenset(
    {"Assert", "If", "While", "Case", "StatefulPartitionedCall"}
    | {"LookupTableFindV2", "LookupTableSizeV2"}
)


def _stages(dataset: Any) -> list[Any]:
    stages, queue = {}, [dataset]
    while queue:
        stage = queue.pop()
        if isinstance(stage, tf.data.Dataset) and id(stage) not in stages:
            stages[id(stage)] = stage
            queue += stage._inputs()
    return list(stages.values())


def _functions(dataset: Any) -> Iterator[Any]:
    for stage in _stages(dataset):
        for value in vars(stage).values():
            if isinstance(value, _tf_internals.StructuredFunctionWrapper):
                yield value


def _nodes(dataset: Any) -> Iterator[Any]:
    """The ops in the functions of `dataset`, and in all that they call."""
    for wrapper in _functions(dataset):
        yield from wrapper.function.function_def.node_def
        for callee in wrapper.function.graph._functions.values():
            yield from callee.cached_definition.node_def


def _key_streams(dataset: Any) -> list[_keys.KeyStream]:
    return [stage for stage in _stages(dataset) if isinstance(stage, _keys.KeyStream)]


def _catch_up(dataset: Any) -> None:
    _mirrors.refresh_all()
    for wrapper in _functions(dataset):
        for trace in getattr(wrapper, "_keras_traces", ()):
            for check in trace.staleness_checks:
                check()


@around
def before_iteration(
    original: Function, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    trace = _graphs.current_trace()
    if tf.executing_eagerly():
        _catch_up(dataset)
        _keys.start_iteration(_key_streams(dataset))
    elif trace and not trace.per_element and any(map(_is_ours, _nodes(dataset))):
        _catch_up_at_each_call(dataset)
    return original(dataset, *args, **kwargs)


def _catch_up_at_each_call(dataset: Any) -> Any:
    """For a `tf.function` that iterates: it makes a new iterator per call."""
    trace = _graphs.current_trace()
    if trace is None or trace.per_element or _tf_internals.in_save_context():
        _catch_up(dataset)
        return tf.constant(0)
    return _graphs.hidden_argument(
        trace,
        id(dataset),
        tf.TensorSpec((), tf.int32),
        lambda: _catch_up_at_each_call(dataset),
    )


@around
def before_epoch(original: Function, epochs: Any) -> Any:
    _catch_up(getattr(epochs.data_adapter, "_dataset", None))
    return original(epochs)


def _is_ours(node: Any) -> bool:
    return _graphs.OUR_OPS in node.name


def _has_other_state(dataset: Any) -> bool:
    graph = tf.compat.v1.get_default_graph()
    return any(
        graph.op_def_for_type(node.op).is_stateful
        and not (node.op in _HARMLESS_STATE or "Dataset" in node.op)
        and not _is_ours(node)
        for node in _nodes(dataset)
    )


@around
def save_iterator(original: Function, iterator: Any) -> Any:
    """Saves an iterator whose only outside state is our keys and our mirrors."""
    dataset = getattr(iterator, "_dataset", None)
    if not any(map(_is_ours, _nodes(dataset))) or _has_other_state(dataset):
        return original(iterator)
    state = tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    return {"_STATE": state}


def _reads_variables(dataset: Any) -> bool:
    return any(node.op in _VARIABLE_READS for node in _nodes(dataset))


@around
def warn_of_snapshot(
    original: Function, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    if _reads_variables(dataset):
        warnings.warn(
            "This dataset reads variables, and a `snapshot` of it does not follow "
            "them: later epochs and later runs get the values that were first "
            "written. If the weights change, take the snapshot before the `map` "
            "that reads them, or use a new path.",
            stacklevel=3,
        )
    return original(dataset, *args, **kwargs)


@around
def send_to_workers(
    original: Function, service: Any, dataset: Any, *args: Any, **kwargs: Any
) -> Any:
    if _reads_variables(dataset):
        warnings.warn(
            "This dataset reads variables. The workers of the `tf.data` service get "
            "their present values, and do not follow later changes. If the weights "
            "change, distribute the dataset again, or read them in a `map` after "
            "`distribute`.",
            stacklevel=3,
        )
    if _key_streams(dataset):
        if tf.executing_eagerly():
            _catch_up(dataset)
            dataset = _keys.for_workers(dataset)
        else:
            warnings.warn(
                "This dataset is sent to the `tf.data` service from inside a graph, "
                "so its workers will repeat each other's random draws. Call "
                "`distribute` outside `tf.function`.",
                stacklevel=3,
            )
    return original(service, dataset, *args, **kwargs)

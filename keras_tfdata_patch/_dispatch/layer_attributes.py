"""Takes graph tensors off the layers that stored them during a trace."""

import functools
from typing import Any

from keras_tfdata_patch._aliases import Layer
from keras_tfdata_patch._dispatch import context, tensors

_ABSENT = object()


def remember(layer: Layer) -> None:
    """Arranges that `layer` holds no graph tensor when the trace ends."""
    trace = context.current().trace
    if trace is None or id(layer) in trace.cleanups:
        return
    for part in layer._flatten_layers():
        drop = functools.partial(_drop_graph_tensors, part, dict(vars(part)))
        trace.cleanups.setdefault(id(part), drop)


def _drop_graph_tensors(layer: Layer, before: dict[str, Any]) -> None:
    attributes = vars(layer)
    for name, value in list(attributes.items()):
        if not _holds_graph_tensor(value):
            continue
        if value is not before.get(name, _ABSENT):
            del attributes[name]
            if name in before:
                attributes[name] = before[name]
        elif isinstance(value, list):
            value[:] = [item for item in value if not _holds_graph_tensor(item)]
        elif isinstance(value, dict):
            for key in [key for key in value if _holds_graph_tensor(value[key])]:
                del value[key]


def _holds_graph_tensor(value: Any) -> bool:
    # Not `tf.nest`, which fails on a dictionary whose keys cannot be sorted.
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_graph_tensor, value))
    return tensors.is_symbolic(value)

"""Takes graph tensors off the layers that stored them during a trace."""

import functools
from typing import Any

from keras_tfdata_patch._core import context, tensors
from keras_tfdata_patch._core.aliases import Layer
from keras_tfdata_patch._weights import staleness

_ABSENT = object()


def remember(layer: Layer) -> None:
    """Arranges that no graph tensor stays on `layer` when the trace ends."""
    trace = context.current().trace
    if trace is None or id(layer) in trace.cleanups:
        return
    for part in layer._flatten_layers():
        if id(part) not in trace.cleanups:
            trace.cleanups[id(part)] = functools.partial(
                _drop_graph_tensors, part, dict(vars(part))
            )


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
    staleness.watch_adapted_state(layer)


def _holds_graph_tensor(value: Any) -> bool:
    # Not `tf.nest`, which fails on a dictionary whose keys cannot be sorted.
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_holds_graph_tensor, value))
    return tensors.is_symbolic(value)

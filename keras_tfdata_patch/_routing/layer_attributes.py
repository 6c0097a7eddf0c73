"""Takes graph tensors off the layers that stored them during a trace."""

import dataclasses
from typing import Any

from keras_tfdata_patch._core import context, tensors
from keras_tfdata_patch._core.aliases import Layer
from keras_tfdata_patch._weights import records

_ABSENT = object()


@dataclasses.dataclass
class _Visit:
    layer: Layer
    before: dict[str, Any]
    is_called: bool = False

    def __call__(self) -> None:
        _drop_graph_tensors(self.layer, self.before)
        records.record_layer(self.layer, self.is_called)


def remember(layer: Layer) -> None:
    """Arranges that `layer` is recorded when the trace ends, with no graph tensor."""
    trace = context.current().trace
    if trace is None:
        return
    for part in () if id(layer) in trace.cleanups else layer._flatten_layers():
        if id(part) not in trace.cleanups:
            trace.cleanups[id(part)] = _Visit(part, dict(vars(part)))
    visit = trace.cleanups[id(layer)]
    assert isinstance(visit, _Visit)
    visit.is_called = True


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

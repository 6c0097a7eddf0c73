"""Tells `assert_matches_eager` where a pipeline is right and the eager call is not."""

import contextlib
import contextvars
from collections.abc import Iterator

_met: contextvars.ContextVar[dict[str, None] | None] = contextvars.ContextVar(
    "met", default=None
)


def note(name: str, fault: str) -> None:
    """Records that the graph being traced mends a fault of the op or layer `name`."""
    if (met := _met.get()) is not None:
        met[f"`{name}`: {fault}"] = None


@contextlib.contextmanager
def collected() -> Iterator[dict[str, None]]:
    """Collects the faults that are noted in a block, in order and once each."""
    met: dict[str, None] = {}
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)

"""Every replayed call that does not match, with its cause."""

import dataclasses
import re

FOREIGN = ("jax", "torch")


@dataclasses.dataclass(frozen=True)
class Known:
    #: Names without their `ops.` or `layers.`, separated by spaces.
    names: str
    #: A pattern for the call, its mode and its message, as the replay prints them.
    pattern: str
    #: Markdown, for the support page.
    cause: str
    backends: tuple = FOREIGN


DIFFERS = ()
REFUSED = ()
RAISES = ()


def describe(call, failure):
    return f"{call} [{failure.mode}] {' '.join(failure.message.split())}"


def explanation(call, failure, backend):
    """The entry that covers a failure, if there is one."""
    for known in (*REFUSED, *RAISES) if failure.raised else DIFFERS:
        if (
            backend in known.backends
            and call.name.partition(".")[2] in known.names.split()
        ):
            if re.search(known.pattern, describe(call, failure)):
                return known
    return None

"""What the optimiser did with one function."""

import collections
import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Report:
    """It goes to the log at level `INFO`, and into the record of the trace."""

    #: The function, such as `"augment"` or `"jit_compile(augment)"`.
    name: str
    #: Why the function runs as it was written, if it does.
    skipped: str | None = None
    #: Each kind of rewrite, once for each time that it was made.
    rewrites: tuple[str, ...] = ()
    #: The types of the ops in each XLA kernel.
    compiled: tuple[tuple[str, ...], ...] = ()
    #: Reasons, each with the types of the large ops that it kept out of XLA.
    left_out: tuple[tuple[str, tuple[str, ...]], ...] = ()

    def __str__(self) -> str:
        if self.skipped:
            lines = [f"{self.name}: not optimised, because {self.skipped}"]
        else:
            lines = [f"{self.name}: {len(self.compiled)} part(s) compiled"]
        lines += [f"  rewritten: {line}" for line in _counted(self.rewrites)]
        parts = (f"({', '.join(_counted(types))})" for types in self.compiled)
        lines += [f"  compiled: {line}" for line in _counted(parts)]
        lines += [
            f"  not compiled ({reason}): {', '.join(_counted(types))}"
            for reason, types in self.left_out
        ]
        return "\n".join(lines)


def _counted(items: Iterable[str]) -> list[str]:
    counts = collections.Counter(items).items()
    return [f"{item} x{count}" if count > 1 else item for item, count in counts]

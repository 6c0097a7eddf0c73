"""What the optimiser did with one function."""

import collections
import dataclasses
from collections.abc import Iterable


@dataclasses.dataclass
class Summary:
    """The changes to one function, as the argument of a log record at `INFO`."""

    #: The function, such as `"augment"` or `"jit_compile(augment)"`.
    name: str
    #: Why the function runs as it was written, if it does.
    skipped: str | None = None
    #: The name of each rule or pass, once for each time that it fired.
    fired: list[str] = dataclasses.field(default_factory=list)
    #: The name of a rule or pass, and why it left a large op as it was.
    declined: list[tuple[str, str]] = dataclasses.field(default_factory=list)
    #: The types of the ops in each XLA kernel.
    compiled: list[list[str]] = dataclasses.field(default_factory=list)
    #: What the user can do about speed that is lost. `explain` shows it.
    advice: list[str] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        if self.skipped:
            lines = [f"{self.name}: not optimised, because {self.skipped}"]
        else:
            lines = [f"{self.name}: {len(self.compiled)} part(s) compiled"]
        lines += [f"  fired: {line}" for line in _counted(self.fired)]
        parts = (f"({', '.join(_counted(types))})" for types in self.compiled)
        lines += [f"  compiled: {line}" for line in _counted(parts)]
        reasons = (f"{name}, because {reason}" for name, reason in self.declined)
        lines += [f"  declined: {line}" for line in _counted(reasons)]
        return "\n".join(lines)


def _counted(items: Iterable[str]) -> list[str]:
    counts = collections.Counter(items).items()
    return [f"{item} x{count}" if count > 1 else item for item, count in counts]

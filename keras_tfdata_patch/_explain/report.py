"""Shows what `explain` has found, in a terminal and in a notebook."""

import dataclasses
import html
import textwrap

from keras_tfdata_patch._dispatch.context import Topic
from keras_tfdata_patch._explain.findings import Finding

_WIDTH = 88
_HURTS = (Topic.FROZEN, Topic.UNSEEDED, Topic.LOST)


@dataclasses.dataclass(frozen=True)
class Row:
    number: int
    title: str
    findings: list[Finding]
    #: Its share of the time for one element of the whole pipeline, if measured.
    seconds: float | None

    @property
    def time(self) -> str:
        return "" if self.seconds is None else f"{self.seconds * 1000:.2f} ms"

    def said(self, hurts: bool) -> list[str]:
        found = (x for x in self.findings if (x[0] in _HURTS) == hurts)
        return [f"{topic.value}: {text}" for topic, text in found]


def _indent(text: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=" " * 3, subsequent_indent=" " * 7
    )


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    steps: tuple[Row, ...]
    #: How many elements were timed.
    elements: int

    def _risks(self) -> str:
        lines = []
        for step in self.steps:
            if risks := step.said(hurts=True):
                lines += [f"- step {step.number}, {step.title}", *map(_indent, risks)]
        return "\n".join(["What can hurt:", *lines]) if lines else ""

    def _verdict(self) -> str:
        if not self.elements:
            return ""
        total = sum(step.seconds or 0 for step in self.steps)
        slowest = max(self.steps, key=lambda step: step.seconds or 0)
        return (
            f"Slowest: step {slowest.number}, {slowest.title}, with {slowest.time} of "
            f"{total * 1000:.2f} ms per element of the dataset. Measured over "
            f"{self.elements} element(s), without parallel calls, buffers or caches."
        )

    def __repr__(self) -> str:
        lines = []
        for step in self.steps:
            time = f": {step.time}" if step.time else ""
            lines.append(f"{step.number}. {step.title}{time}")
            lines += map(_indent, step.said(hurts=False))
        verdict = textwrap.fill(self._verdict(), _WIDTH)
        return "\n\n".join(filter(None, [self._risks(), "\n".join(lines), verdict]))

    def _repr_html_(self) -> str:
        def row(tag: str, *cells: str) -> str:
            style = "text-align: left; vertical-align: top; white-space: pre-wrap"
            shown = map(html.escape, cells if self.elements else cells[:-1])
            joined = "".join(f'<{tag} style="{style}">{x}</{tag}>' for x in shown)
            return f"<tr>{joined}</tr>"

        rows = [row("th", "", "Step", "What it does", "Time")]
        for step in self.steps:
            findings = "\n".join(step.said(hurts=False))
            rows.append(row("td", str(step.number), step.title, findings, step.time))
        risks, verdict = html.escape(self._risks()), html.escape(self._verdict())
        return f"<pre>{risks}</pre><table>{''.join(rows)}</table><p>{verdict}</p>"

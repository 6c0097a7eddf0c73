"""Shows what `explain` has found, in a terminal and in a notebook."""

import dataclasses
import html
import textwrap

from keras_tfdata_patch._explain.findings import Finding

_WIDTH = 88


@dataclasses.dataclass(frozen=True)
class Row:
    number: int
    title: str
    findings: tuple[Finding, ...]
    #: Its share of the time for one element of the whole pipeline, if measured.
    seconds: float | None

    @property
    def time(self) -> str:
        return "" if self.seconds is None else f"{self.seconds * 1000:.2f} ms"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    stages: tuple[Row, ...]
    #: How many elements were timed.
    elements: int

    def _verdict(self) -> str:
        if not self.elements:
            return ""
        total = sum(stage.seconds or 0 for stage in self.stages)
        slowest = max(self.stages, key=lambda stage: stage.seconds or 0)
        return (
            f"Slowest: stage {slowest.number}, {slowest.title}, with {slowest.time} of "
            f"{total * 1000:.2f} ms per element of the dataset. Measured over "
            f"{self.elements} element(s), without parallel calls, buffers or caches."
        )

    def __repr__(self) -> str:
        lines = []
        for stage in self.stages:
            time = f": {stage.time}" if stage.time else ""
            lines.append(f"{stage.number}. {stage.title}{time}")
            for topic, text in stage.findings:
                for line in f"{topic.value}: {text}".splitlines():
                    lines += textwrap.wrap(
                        line, _WIDTH, initial_indent=" " * 3, subsequent_indent=" " * 7
                    )
        return "\n".join([*lines, *textwrap.wrap(self._verdict(), _WIDTH)])

    def _repr_html_(self) -> str:
        def row(tag: str, *cells: str) -> str:
            style = "text-align: left; vertical-align: top; white-space: pre-wrap"
            shown = cells if self.elements else cells[:-1]
            joined = "".join(f'<{tag} style="{style}">{x}</{tag}>' for x in shown)
            return f"<tr>{joined}</tr>"

        rows = [row("th", "", "Stage", "What it does", "Time")]
        for stage in self.stages:
            findings = "\n".join(
                f"<b>{topic.value}</b>: {html.escape(text)}"
                for topic, text in stage.findings
            )
            title = html.escape(stage.title)
            rows.append(row("td", str(stage.number), title, findings, stage.time))
        verdict = f"<p>{html.escape(self._verdict())}</p>" if self.elements else ""
        return f"<table>{''.join(rows)}</table>{verdict}"

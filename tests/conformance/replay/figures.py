"""Counts the outcomes of a whole replay, and keeps the support page true to them."""

import collections
import re

from ..support_page import PAGE, TITLES, table
from . import known

#: The share of the calls that may raise, not counting the deliberate refusals.
MOST_RAISING = 0.01
#: How many calls may fall on the other side of a tolerance on another processor.
SLACK = 6
#: The rows of the page's table. A call counts in the last that either mode is in.
_ROWS = {
    "Match": (),
    "Differ in rounding": known.ROUNDING,
    "Differ, as the pipeline keeps more bits": known.WIDER,
    "Differ where Keras leaves the answer open": known.OPEN,
    "Differ, as the eager call is wrong": known.EAGER_IS_WRONG,
    "Refused, as they write weights": known.REFUSED,
    "Raise": known.RAISES,
    "Fail for another reason": (None,),
}
_ON_PAGE = re.compile(r"(?s)(?<=<!-- replay -->\n).*?(?=<!-- end -->)")


def _row(call, failures, backend):
    causes = {known.explanation(call, failure, backend) for failure in failures}
    rows = [row for row, entries in _ROWS.items() if causes.intersection(entries)]
    return rows[-1] if rows else "Match"


def _columns_on_page():
    """Each column's cells by their row, under the column's title."""
    lines = _ON_PAGE.search(PAGE.read_text())[0].splitlines()
    (_, *titles), _, *rows = (line.strip("| ").split(" | ") for line in lines)
    return {
        title: {row[0]: row[index] for row in rows}
        for index, title in enumerate(titles, start=1)
    }


class Figures:
    def __init__(self, results, backend):
        self.title = TITLES[backend]
        self.counts = collections.Counter(
            _row(call, failures, backend) for call, failures in results
        )
        self.total = self.counts.total()

    def _cells(self):
        return {"All": f"{self.total:,}"} | {
            row: f"{self.counts[row]:,} ({self.counts[row] / self.total:.2%})"
            for row in _ROWS
        }

    def __str__(self):
        return "\n".join(f"{row}: {cell}" for row, cell in self._cells().items())

    def write(self):
        columns = _columns_on_page() | {self.title: self._cells()}
        rows = [
            [row, *(x.get(row, "0") for x in columns.values())] for row in self._cells()
        ]
        PAGE.write_text(
            _ON_PAGE.sub(table(["Calls", *columns], rows), PAGE.read_text())
        )

    def complaints(self):
        if self.counts["Raise"] >= MOST_RAISING * self.total:
            yield f"At least {MOST_RAISING:.0%} of the calls raise."
        column = _columns_on_page().get(self.title, self._cells())
        claimed = column["Match"].split()[0].replace(",", "")
        if abs(self.counts["Match"] - int(claimed)) > SLACK:
            yield "The support page is out of date. Run this with `--update-page`."

"""Counts the outcomes of a whole replay, and keeps the support page true to them."""

import collections
import re

from ..support_page import PAGE, TITLES
from . import known

#: The share of the calls that may raise, not counting the deliberate refusals.
MOST_RAISING = 0.01
_COLUMNS = ("match", "differ", "refused", "raise")


def _outcome(call, failures, backend):
    """The worse of the two modes counts."""
    if not failures:
        return "match"
    if not all(failure.raised for failure in failures):
        return "differ"
    causes = {known.explanation(call, failure, backend) for failure in failures}
    return "refused" if causes <= set(known.REFUSED) else "raise"


class Figures:
    def __init__(self, results, backend):
        self.backend = backend
        self.counts = collections.Counter(
            _outcome(call, failures, backend) for call, failures in results
        )
        self.total = self.counts.total()
        self._on_page = re.compile(
            rf"(?s)(<!-- replay -->.*?)(\| {TITLES[backend]} \|[^\n]*)"
        )

    def __str__(self):
        counts = [self.counts[column] for column in _COLUMNS]
        cells = [f"{count:,} ({count / self.total:.2%})" for count in counts]
        return f"| {TITLES[self.backend]} | {self.total:,} | {' | '.join(cells)} |"

    def write(self):
        PAGE.write_text(self._on_page.sub(rf"\g<1>{self}", PAGE.read_text(), count=1))

    def complaints(self):
        if self.counts["raise"] >= MOST_RAISING * self.total:
            yield f"At least {MOST_RAISING:.0%} of the calls raise."
        row = self._on_page.search(PAGE.read_text())[2]
        total, matching = (
            int(cell.split()[0].replace(",", "")) for cell in row.split("|")[2:4]
        )
        if self.total - self.counts["match"] > total - matching or self.total < total:
            yield "The support page claims more. Run this with `--update-page`."

"""Writes the generated parts of docs/support.md.

Run `python -m tests.conformance.support_page` in the repository's root.
"""

import re
from pathlib import Path

from .cases import FUNCTIONS, LAYERS
from .exceptions import BACKENDS, LIMITS, UNKNOWN_SIZES, Kind

PAGE = Path(__file__).resolve().parents[2] / "docs" / "support.md"
TITLES = {"jax": "JAX", "torch": "PyTorch", "tensorflow": "TensorFlow"}
_SWEEP = [limit for limit in LIMITS if limit.modes != UNKNOWN_SIZES]


def score(names, backend):
    """How many of `names` match, differ only where Keras is wrong, and exist."""
    absent, mended, failing = set(), set(), set()
    for limit in (limit for limit in _SWEEP if backend in limit.backends):
        if limit.kind is not Kind.NOT_IN_KERAS:
            is_mended = "The pipeline is right" in limit.cause
            cases = (case.partition(":")[0] for case in limit.cases.split())
            (mended if is_mended else failing).update(cases)
        elif not limit.modes:
            absent.update(limit.cases.split())
    present = set(names) - absent
    return (
        len(present - failing - mended),
        len(present & mended - failing),
        len(present),
    )


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _totals():
    def cell(names, backend):
        matching, mended, present = score(names, backend)
        return f"{matching} of {present} match, {mended} mended"

    return table(
        ["Backend", "Functions", "Layers"],
        [[TITLES[b], cell(FUNCTIONS, b), cell(LAYERS, b)] for b in BACKENDS],
    )


def _limits(limits):
    def row(limit):
        backends = ", ".join(TITLES[backend] for backend in limit.backends)
        return [
            ", ".join(f"`{case}`" for case in limit.cases.split()),
            "all" if limit.backends == BACKENDS else backends,
            limit.cause,
        ]

    return table(["Case", "Backend", "Cause"], list(map(row, limits)))


def regenerate(page):
    """`page`, with new text between each `<!-- name -->` and `<!-- end -->`."""
    parts = {"totals": _totals()}
    for kind in (Kind.DIFFERS, Kind.RAISES):
        parts[kind.name.lower()] = _limits(x for x in _SWEEP if x.kind is kind)
    for name, text in parts.items():
        start = f"<!-- {name} -->\n"
        (old,) = re.findall(f"{start}.*?(?=<!-- end -->)", page, re.DOTALL)
        page = page.replace(old, start + text)
    return page


if __name__ == "__main__":
    PAGE.write_text(regenerate(PAGE.read_text()))

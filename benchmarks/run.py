"""Runs the benchmarks, prints their tables, and writes them into docs/speed.md.

A name is that of a table, or of a case such as `RandomHue`. Single cases, and runs
on one backend, are only printed.
"""

import argparse
import functools
import os
import re
import statistics
import time
from pathlib import Path

import probes

PAGE = Path(__file__).resolve().parents[1] / "docs" / "speed.md"
OFF, PLAIN, BY_HAND, PEER = "off", "plain", "tf", "Albumentations"
HEADINGS = {
    OFF: "optimiser off",
    PLAIN: "import",
    BY_HAND: "`tf.*`",
    PEER: PEER,
}
ALL_WAYS = (OFF, PLAIN, BY_HAND, PEER)
BACKENDS = ("jax", "torch")


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"


@functools.cache
def cases(backend):
    return probes.measure(backend, [["timing.names"]])[0]


def cpu_table(backend, names, ways, seconds):
    """Milliseconds, and the speed with the import as a multiple of the last way's."""
    calls = [["timing.cpu_milliseconds", name, ways, seconds] for name in names]
    results = dict(zip(names, probes.measure(backend, calls), strict=True))
    peer = ways[-1]
    multiples = {name: x[peer] / x[PLAIN] for name, x in results.items() if peer in x}
    rows = [
        [name, *map(number, (*map(times.get, ways), multiples.get(name)))]
        for name, times in results.items()
    ]
    if peer == PEER and len(multiples) > 1:
        for average in (statistics.median, statistics.geometric_mean):
            name, value = (
                average.__name__.replace("_", " "),
                average(multiples.values()),
            )
            rows.append([name, *[""] * len(ways), number(value)])
    header = [*map(HEADINGS.get, ways), f"import, times {HEADINGS[peer]}"]
    return table([f"on {backend}", *header], rows)


def beside_albumentations(group, ways, backend, seconds):
    notes = cases(backend)[group]
    lines = [f"- {name}: {note}." for name, note in notes.items() if note]
    return "\n\n".join([cpu_table(backend, notes, ways, seconds), "\n".join(lines)])


def recipes(backends, seconds):
    return beside_albumentations("recipes", ALL_WAYS, backends[0], 6 * seconds)


def per_sample(backends, seconds):
    return beside_albumentations(
        "per-sample", (OFF, PLAIN, PEER), backends[0], 6 * seconds
    )


def throughput(backends, seconds):
    def rates(names, ways):
        calls = [
            ["timing.samples_per_second", name, way, 4 * seconds]
            for name in names
            for way in ways
        ]
        results = map(number, probes.measure("torch", calls))
        rows = [[name, *(next(results) for _ in ways)] for name in names]
        return table([f"{os.cpu_count()} cores", *map(HEADINGS.get, ways)], rows)

    return rates(cases("torch")["recipes"], (PLAIN, PEER))


def layers(backends, seconds):
    return beside_albumentations("layers", (PLAIN, PEER), backends[-1], 2 * seconds)


def workloads(backends, seconds):
    names = cases(backends[0])["workloads"]
    return cpu_table(backends[0], names, ALL_WAYS[:-1], 6 * seconds)


def _beside_plain_keras(backend, case, seconds):
    """The speed of whole epochs of about `seconds`, as a multiple of plain Keras's."""

    def epoch(side, repeats):
        return probes.measure(side, [["kinds.seconds_per_epoch", *case, repeats]])[0]

    sides = "tensorflow", backend
    short, long = (min(epoch(sides[0], n) for _ in range(2)) for n in (1, 4))
    repeats = max(1, round(3 * seconds / max(long - short, 1e-3)))
    rounds = [[epoch(side, repeats) for side in sides] for _ in range(8)][1:]
    return statistics.median(plain / ours for plain, ours in rounds)


def kinds(backends, seconds):
    columns = {
        f"{size}, {place} `batch`": (size == "large", place == "after")
        for size in ("small", "large")
        for place in ("before", "after")
    }
    rows, means = [], []
    for name in probes.measure(backends[0], [["kinds.names"]])[0]:
        ratios = [
            _beside_plain_keras(backends[0], (name, *column), 3 * seconds)
            for column in columns.values()
        ]
        means.append(statistics.geometric_mean(ratios))
        first = [["kinds.seconds_per_epoch", name, False, True, 1]] * 9
        plain, ours = (
            statistics.median(probes.measure(side, first)) * 1000
            for side in ("tensorflow", backends[0])
        )
        rows.append(
            [name, *map(number, (*ratios, means[-1])), f"{ours:.0f} ({plain:.0f})"]
        )
    rows.append(["all", *[""] * 4, number(statistics.geometric_mean(means)), ""])
    header = [*columns, "geometric mean", "ms for an epoch of two batches (plain)"]
    return table([f"on {backends[0]}", *header], rows)


def loaders(backends, seconds):
    (times,) = probes.measure("torch", [["loaders.milliseconds", 8 * seconds]])
    rows = [[name, *map(number, each)] for name, each in times.items()]
    return table(["on torch", "Keras", PEER], rows)


def start_up(backends, seconds):
    names = "Equalization", "RandAugment", "AugMix"
    calls = [["timing.seconds_to_first_batch", name] for name in names]
    results = zip(names, probes.measure(backends[0], calls), strict=True)
    rows = [[name, *(f"{x:.1f} s" for x in times)] for name, times in results]
    return table([f"on {backends[0]}", "first batch", "a second iterator"], rows)


def overhead(backends, seconds):
    rows = []
    for backend in backends:
        calls = [["probes.native_calls"], ["probes.import_time"]]
        ratios, seconds = probes.measure(backend, calls)
        percents = (f"{ratio - 1:+.1%}" for ratio in ratios.values())
        rows.append([backend, *percents, f"{seconds:.2f} s"])
    return table(["backend", *ratios, "the import itself"], rows)


def memory(backends, seconds):
    calls = [
        ["probes.streaming", 500],
        *(["probes.many_sizes", 300, x] for x in (False, True)),
    ]
    calls += [["probes.many_maps", variant] for variant in ("keras", "tf")]
    (few, many), sizes, warps, with_keras, with_tf = probes.measure(backends[-1], calls)
    maps = "200 maps, each with a new weight of 1 MB"
    rows = [
        ["peak after 500 batches, over that after 50", f"{many / few:.2f}"],
        ["300 maps, each with a new static size", f"{sizes:+.0f} MB"],
        ["the same, with a `RandomRotation`", f"{warps:+.0f} MB"],
        [maps, f"{with_keras:+.0f} MB (`tf.*`: {with_tf:+.0f} MB)"],
    ]
    return table([f"on {backends[-1]}", "growth"], rows)


TABLES = {
    function.__name__.replace("_", "-"): function
    for function in (
        recipes,
        per_sample,
        throughput,
        layers,
        workloads,
        kinds,
        loaders,
        start_up,
        overhead,
        memory,
    )
}


def write(name, text):
    start, end = f"<!-- bench: {name} -->\n", "\n<!-- end -->"
    pattern = f"{start}.*?{end}"
    page, found = re.subn(pattern, start + text + end, PAGE.read_text(), flags=re.S)
    assert found == 1, f"{PAGE} has no place for {name}"
    PAGE.write_text(page)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"tables: {', '.join(TABLES)}")
    parser.add_argument("--seconds", type=float, default=0.25, help="per measurement")
    parser.add_argument("--backend", choices=BACKENDS, help="use only this one")
    options = parser.parse_args()
    backends = [options.backend] if options.backend else BACKENDS
    if singles := [name for name in options.names if name not in TABLES]:
        known = [name for group in cases(backends[-1]).values() for name in group]
        if unknown := set(singles) - set(known):
            parser.error(
                f"unknown: {', '.join(unknown)}. The cases: {', '.join(known)}"
            )
        print(cpu_table(backends[-1], singles, ALL_WAYS, options.seconds))
    for name in filter(TABLES.__contains__, options.names or TABLES):
        start = time.perf_counter()
        text = TABLES[name](backends, options.seconds)
        print(
            f"\n### {name} ({time.perf_counter() - start:.0f} s)\n\n{text}", flush=True
        )
        if not options.backend:
            write(name, text)


if __name__ == "__main__":
    main()

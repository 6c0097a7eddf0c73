"""Runs the benchmarks, prints their tables, and writes them into docs/speed.md.

A name is that of a table, or of a case such as `RandomHue`. Single cases are only
printed.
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
OFF, PLAIN, JIT, BY_HAND, PEER = "off", "plain", "jit", "tf", "Albumentations"
HEADINGS = {
    OFF: "passes off",
    PLAIN: "import",
    JIT: "`jit_compile`",
    BY_HAND: "`tf.*`",
    PEER: PEER,
    "Grain": "Grain",
}
ALL_WAYS = (OFF, PLAIN, JIT, BY_HAND, PEER)
BACKENDS = ("jax", "torch")


def table(header, rows):
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def number(value):
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 100 else f"{value:#.{3 if value >= 1 else 2}g}"


@functools.cache
def cases():
    return probes.measure("torch", [["timing.names"]])[0]


def cpu_table(backend, names, ways, seconds):
    """Milliseconds, and the speed of the two forms as a multiple of the last way's."""
    calls = [["timing.cpu_milliseconds", name, ways, seconds] for name in names]
    results = dict(zip(names, probes.measure(backend, calls), strict=True))
    forms, peer = (PLAIN, JIT), ways[-1]
    multiples = {
        name: [times[peer] / times[form] for form in forms]
        for name, times in results.items()
        if peer in times
    }
    rows = [
        [name, *map(number, (*map(times.get, ways), *multiples.get(name, [None] * 2)))]
        for name, times in results.items()
    ]
    if peer == PEER and len(multiples) > 1:
        means = map(statistics.geometric_mean, zip(*multiples.values(), strict=True))
        rows.append(["geometric mean", *[""] * len(ways), *map(number, means)])
    header = [HEADINGS[way] for way in ways]
    header += [f"{HEADINGS[form]}, times {HEADINGS[peer]}" for form in forms]
    return table([f"on {backend}", *header], rows)


def with_differences(group, *tables):
    notes = [f"- {name}: {note}." for name, note in cases()[group].items() if note]
    return "\n\n".join([*tables, "Where the libraries differ:", "\n".join(notes)])


def recipes(seconds):
    names = cases()["recipes"]
    return with_differences(
        "recipes",
        cpu_table("jax", names, ALL_WAYS, 8 * seconds),
        cpu_table("torch", names, (PLAIN, JIT, PEER), 8 * seconds),
    )


def throughput(seconds):
    def rates(names, ways):
        calls = [
            ["timing.samples_per_second", name, way, 4 * seconds]
            for name in names
            for way in ways
        ]
        results = map(number, probes.measure("torch", calls))
        rows = [[name, *(next(results) for _ in ways)] for name in names]
        return table([f"{os.cpu_count()} cores", *map(HEADINGS.get, ways)], rows)

    return "\n\n".join(
        [
            rates(cases()["recipes"], (PLAIN, JIT, PEER)),
            rates(("photometric", "trilinear", "sequential"), (PLAIN, JIT, "Grain")),
        ]
    )


def layers(seconds):
    times = cpu_table("torch", cases()["layers"], ALL_WAYS, seconds)
    return with_differences("layers", times)


def workloads(seconds):
    return cpu_table("jax", cases()["workloads"], ALL_WAYS[:-1], 6 * seconds)


def start_up(seconds):
    names, ways = ("Equalization", "RandAugment", "AugMix"), (PLAIN, JIT)
    calls = [["timing.seconds_to_first_batch", n, way] for n in names for way in ways]
    results = iter(probes.measure("jax", calls))
    rows = [[name, *(f"{next(results):.1f} s" for _ in ways)] for name in names]
    return table(["on jax", *map(HEADINGS.get, ways)], rows)


def overhead(seconds):
    rows = []
    for backend in BACKENDS:
        calls = [["probes.native_calls"], ["probes.import_time"]]
        ratios, seconds = probes.measure(backend, calls)
        percents = (f"{ratio - 1:+.1%}" for ratio in ratios.values())
        rows.append([backend, *percents, f"{seconds:.2f} s"])
    return table(["backend", *ratios, "the import itself"], rows)


def memory(seconds):
    forms = {"plain": "import", "jit_compile": "`jit_compile`"}
    calls = [["probes.streaming", form, 500] for form in forms]
    calls += [["probes.many_maps", variant] for variant in ("keras", "tf")]
    *streams, with_keras, with_tf = probes.measure("torch", calls)
    rows = [
        [f"{name}: peak after 500 batches, over that after 50", f"{many / few:.2f}"]
        for name, (few, many) in zip(forms.values(), streams, strict=True)
    ]
    maps = "200 maps, each with a new weight of 1 MB"
    rows.append([maps, f"{with_keras:+.0f} MB (`tf.*`: {with_tf:+.0f} MB)"])
    return table(["on torch", "growth"], rows)


TABLES = {
    function.__name__.replace("_", "-"): function
    for function in (recipes, throughput, layers, workloads, start_up, overhead, memory)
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
    options = parser.parse_args()
    if singles := [name for name in options.names if name not in TABLES]:
        known = [name for group in cases().values() for name in group]
        if unknown := set(singles) - set(known):
            parser.error(
                f"unknown: {', '.join(unknown)}. The cases: {', '.join(known)}"
            )
        print(cpu_table("torch", singles, ALL_WAYS, options.seconds))
    for name in filter(TABLES.__contains__, options.names or TABLES):
        start = time.perf_counter()
        text = TABLES[name](options.seconds)
        print(
            f"\n### {name} ({time.perf_counter() - start:.0f} s)\n\n{text}", flush=True
        )
        write(name, text)


if __name__ == "__main__":
    main()

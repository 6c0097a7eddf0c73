"""Runs the benchmarks, prints their tables, and draws `out/throughput.png`."""

import argparse
import json
import os
import platform
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import probes

BACKENDS = ("jax", "torch")
BASELINE = "hand-written"
CHARTED = ("plain", "jit_compile", "hand-written, XLA", "numpy_function", "Grain")
OUT = Path(__file__).resolve().parents[1] / "out"


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|", flush=True)


def ratios(rates, name):
    """A contender's rate over the baseline's in the same round, for each round."""
    return np.divide(rates[name], rates[BASELINE])


def print_throughput(backend, results):
    names = [name for name in next(iter(results.values())) if name != BASELINE]

    def cell(rates, name):
        if name not in rates:
            return "n/a"
        low, median, high = np.quantile(ratios(rates, name), [0.25, 0.5, 0.75])
        return f"{median:.{1 if median >= 10 else 2}f} ±{(high - low) / 2 / median:.0%}"

    rows = [
        [workload, f"{np.median(rates[BASELINE]):,.0f}/s"]
        + [cell(rates, name) for name in names]
        for workload, rates in results.items()
    ]
    print_table(f"Throughput on {backend}", ["workload", BASELINE, *names], rows)


def draw(results):
    figure, axes = plt.subplots(len(results), figsize=(9, 6), layout="constrained")
    for axis, (backend, workloads) in zip(axes, results.items(), strict=True):
        for index, name in enumerate(CHARTED):
            heights = [
                np.median(ratios(rates, name)) if name in rates else np.nan
                for rates in workloads.values()
            ]
            places = np.arange(len(workloads)) + (index - 2) * 0.17
            axis.bar(places, np.subtract(heights, 1), 0.16, bottom=1, label=name)
        axis.axhline(1, color="black", linewidth=0.8)
        axis.set(title=backend, yscale="log", ylabel="times hand-written tf.*")
        axis.set_xticks(range(len(workloads)), list(workloads))
        axis.yaxis.set_major_formatter("{x:g}")
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=5
    )
    figure.savefig(OUT / "throughput.png", dpi=90)


def report_throughput(options):
    results = {}
    for backend in BACKENDS:
        arguments = options.rounds, options.seconds
        results[backend] = probes.measure(probes.rates, *arguments, backend=backend)
        print_throughput(backend, results[backend])
    OUT.mkdir(exist_ok=True)
    (OUT / "throughput.json").write_text(json.dumps(results))
    draw(results)


def report_overhead(options):
    rows = []
    for backend in BACKENDS:
        calls = probes.measure(probes.native_calls, backend=backend)
        seconds = probes.measure(probes.import_time, backend=backend)
        imports = f"{seconds['ours']:.2f} s on top of {seconds['frameworks']:.1f} s"
        rows.append([backend, *(f"{x - 1:+.1%}" for x in calls.values()), imports])
    print_table("Native calls and import", ["backend", *calls, "import"], rows)


def report_tracing(options):
    variants = [("tensorflow", "unpatched"), ("tensorflow", "plain")]
    variants += [(b, v) for b in BACKENDS for v in ("plain", "jit_compile")]
    results = {
        (backend, variant): probes.measure(probes.tracing, variant, backend=backend)
        for backend, variant in variants
    }
    reference = results[variants[0]]
    rows = [
        [*key, *(f"{s:.2f} s ({s / reference[n]:.1f}x)" for n, s in seconds.items())]
        for key, seconds in results.items()
    ]
    print_table("Tracing and compiling", ["backend", "variant", *reference], rows)


def report_memory(options):
    rows = []
    for backend in BACKENDS:
        for variant in ("plain", "jit_compile"):
            few, many = (
                probes.measure(probes.streaming, variant, count, backend=backend)
                for count in (50, 500)
            )
            rows.append([backend, variant, f"{few:.0f} MB", f"{many / few:.2f}x"])
    print_table(
        "Peak memory", ["backend", "variant", "50 batches", "500 batches"], rows
    )
    rows = [
        [backend]
        + [
            f"{probes.measure(probes.many_maps, variant, backend=backend):+.0f} MB"
            for variant in ("keras", "tf")
        ]
        for backend in BACKENDS
    ]
    print_table("500 maps over new weights", ["backend", "Keras", "plain tf.*"], rows)


REPORTS = {
    "throughput": report_throughput,
    "overhead": report_overhead,
    "tracing": report_tracing,
    "memory": report_memory,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=REPORTS, nargs="+", default=list(REPORTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0.5, help="per measurement")
    options = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, {platform.system()}")
    for name in options.only:
        REPORTS[name](options)


if __name__ == "__main__":
    main()

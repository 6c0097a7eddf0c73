"""Runs Keras's own tests without and with the import, and lists what changed.

The 3.15.1 wheel ships them. `make keras-tests` runs this with that release on
`PYTHONPATH`. It exits non-zero if a test changed that is not in `RELAXED`.
"""

import argparse
import collections
import importlib.util
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

PARTS = ("layers", "models", "ops/core_test.py", "random", "saving", "trainers")
RESULTS = Path(__file__).resolve().parents[1] / "build" / "keras-tests"

#: The tests of what this package changes on purpose.
RELAXED = {
    "layers.layer_test.LayerTest.test_positional_arg_error": (
        "a required parameter takes a bool by position"
    ),
    "layers.preprocessing.image_preprocessing.random_flip_test.RandomFlipTest."
    "test_tf_data_compatibility": "it expects one seed's draws in a pipeline",
} | {
    f"layers.preprocessing.image_preprocessing.{test}_tf_data_bounding_boxes_"
    f"with_{x}": "it expects boxes that do not follow the pixels"
    for test, variants in {
        "random_perspective_test.RandomPerspectiveTest.test_random_flip": (
            "large_scale small_scale"
        ),
        "random_shear_test.RandomShearTest.test_random_shear": (
            "x_shift xy_shift y_shift"
        ),
        "random_zoom_test.RandomZoomTest.test_random_flip": "zoom_in zoom_out",
        "resizing_test.ResizingTest.test_resize": "crop_to_aspect_ratio",
    }.items()
    for x in variants.split()
}


def run(source, parts, report, patched, workers):
    """Runs pytest in a new process, and leaves a JUnit report."""
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(workers)]
    command += ["-c", os.devnull, "--rootdir", str(source), f"--junitxml={report}"]
    # Our own `conftest.py` lies above `.venv`, and would import the package.
    command += ["--confcutdir", str(source)]
    command += ["-p", "no:cacheprovider", "--continue-on-collection-errors"]
    # Keras comes first in both runs: PyTorch must be imported before TensorFlow.
    command += ["-p", "keras_tfdata_patch" if patched else "keras"]
    command += ["--import-mode=importlib", *(str(source / part) for part in parts)]
    with report.with_suffix(".log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log, cwd=RESULTS, check=False)


def outcomes(report):
    results = {}
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "skipped" if "skipped" in tags else "passed"
        name = f"{case.get('classname')}.{case.get('name')}"
        results[name] = "failed" if tags & {"failure", "error"} else outcome
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help="under keras/src")
    parser.add_argument("--workers", default="auto", help="for pytest-xdist")
    parser.add_argument("--name", default="all", help="of the reports, in build/")
    parser.add_argument(
        "--keep-baseline",
        action="store_true",
        help="reuse the last report of the run without the import",
    )
    args = parser.parse_args()

    source = Path(importlib.util.find_spec("keras").origin).parent / "src"
    if not (source / "layers" / "layer_test.py").exists():
        sys.exit(f"{source} has no tests. Put Keras 3.15.1 on PYTHONPATH.")
    backend = os.environ.setdefault("KERAS_BACKEND", "jax")
    RESULTS.mkdir(parents=True, exist_ok=True)
    plain = RESULTS / f"{args.name}-{backend}-plain.xml"
    patched = RESULTS / f"{args.name}-{backend}-patched.xml"
    if not (args.keep_baseline and plain.exists()):
        run(source, args.parts, plain, False, args.workers)
    run(source, args.parts, patched, True, args.workers)

    before, after = outcomes(plain), outcomes(patched)
    print(
        f"{backend}, without the import: {dict(collections.Counter(before.values()))}"
    )
    print(f"{backend}, with the import:    {dict(collections.Counter(after.values()))}")
    changed = sorted(n for n in before | after if before.get(n) != after.get(n))
    for name in changed:
        reason = RELAXED.get(name, "UNEXPECTED")
        print(f"  {name}: {before.get(name)} -> {after.get(name)} ({reason})")
    if "passed" not in before.values():
        sys.exit(f"No test passed. See {plain.with_suffix('.log')}.")
    sys.exit(any(name not in RELAXED for name in changed))


if __name__ == "__main__":
    main()

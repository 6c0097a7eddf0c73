"""Replays the calls of Keras's own tests, and some realistic ones, in a map.

It exits non-zero if a call differs or raises and `known.py` does not say why.
The calls, their eager answers and the last results are kept in `build/replay`.
"""

import argparse
import re
import sys

import keras

from . import calls, known, making, recording

BACKEND = keras.config.backend()
RUN = f"{BACKEND}-{keras.__version__}"
#: The tests of `--slice`, which takes one in `SLICE_STRIDE` of them.
SLICE = r"ops/(core|linalg|math|nn|numpy)|layers/(core|merging|reshaping)"
SLICE_STRIDE = 21 if BACKEND == "jax" else 7  # JAX compiles each eager call.
#: With `--failed`, a run that was cut off goes on from the last save.
CALLS_PER_SAVE = 100


def record():
    for file in recording.files_with_tests():
        name = f"calls-{file.removesuffix('_test.py').replace('/', '.')}"
        if calls.load(name) is None:
            calls.store(name, recording.record(file))


def all_calls(only):
    """The recorded calls of each file of tests, and our own."""
    paths = sorted(calls.CACHE.glob("calls-*.pickle"))
    if not (paths or only):
        sys.exit("Nothing is recorded. Run this with `--record` on Keras 3.15.1.")
    parts = {path.stem.removeprefix("calls-"): calls.load(path.stem) for path in paths}
    if not recording.HAS_TESTS:  # The sweep's cases need the newest release.
        from .realistic import realistic_calls

        parts["realistic"] = realistic_calls()
    return parts


def with_answers(wanted, answers):
    """Those of the calls that plain Keras can make, each with its answer."""
    assert "keras_tfdata_patch" not in sys.modules
    for call in wanted:
        if call.key not in answers:
            answers[call.key] = making.eager_answer(call)
    pairs = [(call, answers[call.key]) for call in wanted]
    return [pair for pair in pairs if not isinstance(pair[1], Exception)]


def with_cached_answers(part, wanted):
    name = f"answers-{RUN}-{part}"
    answers = calls.load(name, {})
    before = len(answers)
    pairs = with_answers(wanted, answers)
    if len(answers) > before:
        calls.store(name, answers)
    return pairs


def replay(pairs, results):
    """Adds to `results`, and prints and counts the failures that nothing explains."""
    from .mapping import failures  # Only now is Keras patched.

    unexplained = 0
    for call, expected in pairs:
        results[call.key] = failures(call, expected)
        for failure in results[call.key]:
            if not known.explanation(call, failure, BACKEND):
                text = known.describe(call, failure)
                print(
                    text if len(text) < 600 else f"{text[:200]} ... {text[-400:]}",
                    flush=True,
                )
                unexplained += 1
    return unexplained


def replay_slice():
    files = [file for file in recording.files_with_tests() if re.match(SLICE, file)]
    wanted = [call for file in files for call in recording.record(file, SLICE_STRIDE)]
    pairs = with_answers(wanted, {})
    print(f"{RUN}: replaying {len(pairs)} calls")
    return replay(pairs, {}) if pairs else "No call was recorded."


def check_whole(results, update_page):
    """Checks what only the results of all calls can show."""
    from .figures import Figures

    figures = Figures(results, BACKEND)
    print(figures)
    if update_page:
        figures.write()
    used = {
        known.explanation(call, x, BACKEND) for call, found in results for x in found
    }
    complaints = [*figures.complaints()] + [
        f"This no longer happens: {entry}"
        for entry in (*known.DIFFERS, *known.REFUSED, *known.RAISES)
        # Rounding depends on the processor.
        if BACKEND in entry.backends and entry not in (*used, *known.ROUNDING)
    ]
    return "\n".join(complaints)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    flag = {"action": "store_true"}
    parser.add_argument("--record", **flag, help="only record, on Keras 3.15.1")
    parser.add_argument("--slice", **flag, help="record and replay a few, on 3.15.1")
    parser.add_argument("--only", default="", help="a pattern for the calls to replay")
    parser.add_argument(
        "--failed", **flag, help="skip the calls that matched last time"
    )
    parser.add_argument("--update-page", **flag, help="write the figures to the docs")
    args = parser.parse_args()
    if BACKEND not in known.FOREIGN:
        return "The replay compares a pipeline with JAX or PyTorch. Set KERAS_BACKEND."
    if BACKEND == "jax":
        import jax

        # It compiles each op for one tiny call, so optimising that is wasted time.
        jax.config.update("jax_disable_most_optimizations", True)
    if args.record or args.slice:
        return record() if args.record else replay_slice()

    pairs = []
    for part, every in all_calls(args.only).items():
        wanted = [call for call in every if re.search(args.only, str(call))]
        pairs += with_cached_answers(part, wanted)
    if not pairs:
        return f"No call matches `{args.only}`."
    results = calls.load(f"results-{RUN}", {})
    due = [pair for pair in pairs if not args.failed or results.get(pair[0].key, True)]
    unexplained = 0
    for start in range(0, len(due), CALLS_PER_SAVE):
        unexplained += replay(due[start : start + CALLS_PER_SAVE], results)
        calls.store(f"results-{RUN}", results)
    print(f"{RUN}: {len(due)} calls replayed, {unexplained} failures unexplained")
    if args.only or recording.HAS_TESTS:
        return unexplained
    whole = [(call, results[call.key]) for call, _ in pairs]
    return check_whole(whole, args.update_page) or unexplained


if __name__ == "__main__":
    verdict = main()
    sys.exit(verdict if isinstance(verdict, str) else bool(verdict))

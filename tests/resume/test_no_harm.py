"""What is killed and resumed without the import is killed and resumed with it."""

import json

import pytest
from helpers import ROOT, run_python

PROGRAMS = ROOT / "tests/resume/plain_programs.py"
WITH_THE_IMPORT = f"""
import runpy, keras_tfdata_patch
runpy.run_path({str(PROGRAMS)!r}, run_name="__main__")
"""


@pytest.mark.parametrize(
    "seeds", [range(5), pytest.param(range(5, 60), marks=pytest.mark.slow)]
)
def test_random_programs_beside_plain_keras(seeds, tmp_path):
    plain, patched = (
        json.loads(run_python(program, tmp_path / name, *seeds).stdout.splitlines()[-1])
        for name, program in (("plain", PROGRAMS), ("patched", WITH_THE_IMPORT))
    )
    for seed, without, with_import in zip(seeds, plain, patched, strict=True):
        assert with_import["bytes"] < without["bytes"] + 100_000, seed
        first, *later = with_import["losses"]
        # The mean of the first epoch includes its steps before the kill.
        assert 1 <= first < 9 and set(later) == {1}, seed
        assert len(later) < len(without["losses"]), seed

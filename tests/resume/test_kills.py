"""A `fit` that is killed at any moment ends as the unbroken one, bit for bit."""

import contextlib
import random
import signal
import warnings

import pytest
from helpers import ROOT, Dataset, only_on, run_python
from scripts import Killed, Script, moments, rows

slow = pytest.mark.slow


def unbroken(script, folder, **options):
    with moments() as (reach, seen):
        return script.run(folder / "unbroken", reach, **options), seen


def kill(script, folder, moment, **options):
    """Returns whether the run was still going at that moment."""
    with moments(moment) as (reach, _), contextlib.suppress(Killed):
        script.run(folder / "broken", reach, **options)
        return False
    return True


def check_resumes(script, folder, expected, **options):
    with moments() as (reach, seen):
        warnings.filterwarnings("error", "`fit` cannot resume")
        weights, logs = script.run(folder / "broken", reach, **options)
    assert weights == expected[0], script
    assert logs in ({}, expected[1]), script
    assert not (folder / "broken" / "backup").exists()
    return seen


@pytest.mark.parametrize(
    "seed", [pytest.param(x, marks=() if x < 1 else slow) for x in range(40)]
)
def test_random_script_that_is_killed(seed, tmp_path):
    script, pick = Script.from_seed(seed), random.Random(-seed)
    expected, all_moments = unbroken(script, tmp_path)
    first = pick.randint(len(all_moments) // 4, len(all_moments) * 3 // 4)
    assert kill(script, tmp_path, first)
    if seed % 3 == 2:  # A resumed run can be killed too.
        assert kill(script, tmp_path, len(all_moments) // 8 + 1)
    seen = check_resumes(script, tmp_path, expected)
    if script.save_freq == 1 and script.fits == 1:
        assert seen.count("step") <= all_moments[first:].count("step") + 2


@pytest.mark.once
def test_kill_after_a_sampled_input_has_ended(tmp_path):
    """TensorFlow's restored iterator would wait for that input to end, for ever."""

    def data():
        sampled = Dataset.sample_from_datasets([rows().take(1), rows().repeat(3)])
        return {"x": sampled.batch(4).map(lambda x: (x, x[:, :1]))}

    script = Script(save_freq=3)
    expected, seen = unbroken(script, tmp_path, data=data)
    steps = [place for place, name in enumerate(seen, 1) if name == "step"]
    assert kill(script, tmp_path, steps[7], data=data)
    check_resumes(script, tmp_path, expected, data=data)


@pytest.mark.once
@pytest.mark.parametrize(
    ("seed", "kind"),
    [
        (3, "move"),
        pytest.param(4, "write", marks=slow),
        pytest.param(5, "step", marks=slow),
        pytest.param(6, "move", marks=slow),
    ],
)
def test_random_script_that_gets_sigkill(seed, kind, tmp_path):
    script = Script.from_seed(seed)
    expected, seen = unbroken(script, tmp_path)
    places = [place for place, name in enumerate(seen, 1) if name == kind]
    moment = random.Random(seed).choice(places[len(places) // 3 :])
    result = run_python(
        ROOT / "tests/resume/scripts.py",
        *(seed, tmp_path / "broken", moment),
        check=False,
        PYTHONPATH=f"{ROOT}:{ROOT}/tests",
    )
    assert result.returncode == -signal.SIGKILL, result.stderr
    resumed = check_resumes(script, tmp_path, expected)
    assert len(resumed) < len(seen)


@slow
def test_kill_at_each_moment_of_a_backup(tmp_path):
    script = Script(stages=("shuffle", "repeat", "noise"), steps_per_epoch=4)
    expected, seen = unbroken(script, tmp_path)
    second = seen.index("write", seen.index("write") + 1)
    for moment in range(second + 1, seen.index("step", second) + 2):
        assert kill(script, tmp_path, moment)
        check_resumes(script, tmp_path, expected)


ON_TWO_REPLICAS = """
import sys, pathlib, tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
two = [tf.config.LogicalDeviceConfiguration()] * 2
tf.config.set_logical_device_configuration(cpu, two)
from test_kills import Script, check_resumes, kill, unbroken

for drops_remainder in (False, True):
    folder = pathlib.Path(sys.argv[1], str(drops_remainder))
    script = Script(
        stages=("shuffle", "repeat", "noise"), steps_per_epoch=4, save_freq=3,
        drops_remainder=drops_remainder,
        scope=tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope,
    )
    expected, seen = unbroken(script, folder)
    assert kill(script, folder, len(seen) * 2 // 3)
    assert len(check_resumes(script, folder, expected)) < len(seen) // 2
"""


@only_on("tensorflow")
def test_resume_under_a_mirrored_strategy(tmp_path):
    paths = f"{ROOT}:{ROOT}/tests:{ROOT}/tests/resume"
    run_python(ON_TWO_REPLICAS, tmp_path, PYTHONPATH=paths)

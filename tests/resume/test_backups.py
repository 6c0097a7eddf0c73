"""What a backup holds, and what happens when it does not fit."""

import itertools
import random
import shutil
import types
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer, no_warning
from helpers import Dataset
from scripts import ROWS, Killed, Script, moments
from test_kills import check_resumes, kill, unbroken

from keras_tfdata_patch._native import native
from keras_tfdata_patch._resume import progress

slow = pytest.mark.slow


class Meter:
    """Fits a model that predicts 0 and never learns. Its loss is the label."""

    def __init__(self):
        dense = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        self.model = keras.Sequential([keras.Input((1,)), dense])
        self.model.compile(keras.optimizers.SGD(0.0), "mae")

    def __call__(self, data, *callbacks, dies_in=None, **given):
        def stop(epoch, logs):
            if epoch == dies_in:
                raise Killed

        callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_epoch_begin=stop)]
        given = {"epochs": 3, "shuffle": False, "verbose": 0} | given
        return self.model.fit(data, callbacks=callbacks, **given).history.get("loss")


@pytest.fixture(scope="module")
def meter():
    return Meter()


@pytest.fixture
def backup(tmp_path):
    return lambda **given: keras.callbacks.BackupAndRestore(str(tmp_path), **given)


def counting(rows=12, batch=1):
    column = np.arange(rows, dtype="float32").reshape(-1, 1)
    return Dataset.from_tensor_slices((column, column)).repeat().batch(batch)


def drawn():
    draw = drawer()
    return Dataset.range(1).map(lambda _: (tf.zeros((1, 1)), draw()[None, :1]))


def die(meter, *args, **given):
    with pytest.raises(Killed):
        meter(*args, **given)


@pytest.mark.core
def test_repeated_dataset_goes_on_and_the_next_fit_starts_anew(meter, backup):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=1)
    assert meter(counting(), backup(), steps_per_epoch=3) == [4, 7]
    assert meter(counting(), steps_per_epoch=3) == [1, 4, 7]


@pytest.mark.parametrize(
    ("other", "steps", "cause"),
    [
        (counting(rows=13), 3, "12 rows"),
        (counting(batch=2), 3, "batch_size=1"),
        (counting().shuffle(1, 1), 3, "shuffle"),
        (counting(), 4, "steps_per_epoch=3"),
    ],
)
def test_backup_of_another_dataset_resumes_from_its_weights(
    meter, backup, other, steps, cause
):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=1)
    with pytest.warns(UserWarning, match=f"cannot resume exactly.*{cause}"):
        rest = meter(other, backup(), steps_per_epoch=steps)
    assert rest == meter(other, steps_per_epoch=steps, epochs=2)


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: d.prefetch(2),
        lambda d: d.map(lambda x, y: (x + keras.random.normal(()), y)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*where it now has `draws")
def test_edit_that_moves_no_element_resumes_at_its_row(meter, backup, edit):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=1)
    assert meter(edit(counting()), backup(), steps_per_epoch=3) == [4, 7]


def test_files_that_were_staged_elsewhere_are_read_there(meter, tmp_path):
    def run(folder, **given):
        (tmp_path / folder).mkdir()
        np.savetxt(file := tmp_path / folder / "rows", np.arange(12))
        rows = tf.data.TextLineDataset(str(file)).repeat()
        rows = rows.map(lambda x: (tf.strings.to_number(x)[None, None],) * 2)
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        return meter(rows, backup, steps_per_epoch=3, **given)

    die(run, "old", dies_in=1)
    shutil.rmtree(tmp_path / "old")
    with no_warning():
        assert run("new") == [4, 7]


def noisy_labels(draw):
    return counting().map(lambda x, y: (x, y + draw()))


def from_a_generator():
    generator = tf.random.Generator.from_seed(1)
    return noisy_labels(lambda: generator.uniform(()))


INEXACT = {
    "unseeded shuffle": lambda: counting().shuffle(3),
    "unseeded `RandomUniform`": lambda: noisy_labels(lambda: tf.random.uniform(())),
    "tf.random.Generator": from_a_generator,
    "deterministic=False": lambda: counting().map(lambda *x: x, 2, False),
    r"draws\(seed": lambda: noisy_labels(lambda: drawer(None)()[0]),
    r"shuffle\(seed": lambda: counting().shuffle(3, np.random.randint(2**30)),
}


@pytest.mark.once
@pytest.mark.parametrize("cause", INEXACT)
def test_resume_that_cannot_be_exact_names_the_cause(meter, backup, cause):
    die(meter, INEXACT[cause](), backup(), steps_per_epoch=3, dies_in=1)
    np.random.seed()
    random.seed()
    with pytest.warns(UserWarning, match=f"cannot resume exactly.*{cause}"):
        assert len(meter(INEXACT[cause](), backup(), steps_per_epoch=3)) == 2


@pytest.fixture
def slow_skips(monkeypatch):
    """Each look at the clock takes five minutes."""
    clock = types.SimpleNamespace(monotonic=itertools.count(0, 300).__next__)
    return lambda: monkeypatch.setattr(progress, "time", clock)


def test_slow_skip_in_reshuffled_data_goes_on_with_new_orders(
    meter, backup, slow_skips, monkeypatch
):
    def run(*callbacks, **given):
        rows = counting(10_000).take(10_000).shuffle(10_000, seed=1).repeat()
        return meter(rows, *callbacks, steps_per_epoch=9, epochs=5, **given)

    def resume(**given):
        slow_skips()
        with pytest.warns(UserWarning, match="over five minutes") as caught:
            losses = run(backup(), **given)
        assert len([x for x in caught if "resume" in str(x.message)]) == 1
        return losses

    die(run, backup(), dies_in=2)
    rest = resume()
    assert len(rest) == 3 and are_distinct(run(), rest)
    # The run that went on so is itself resumed exactly.
    die(run, backup(), dies_in=2)
    with pytest.warns(UserWarning, match="over five minutes"):
        die(run, backup(), dies_in=3)
    monkeypatch.undo()
    assert run(backup()) == rest[1:]


def test_slow_skip_in_unshuffled_data_shows_its_progress(
    meter, backup, slow_skips, capsys
):
    die(meter, counting(99), backup(), steps_per_epoch=9, dies_in=1)
    slow_skips()
    with no_warning():
        assert meter(counting(99), backup(), steps_per_epoch=9) == [13, 22]
    assert "8/8" in capsys.readouterr().out


def test_slow_skip_in_a_generator_is_given_up(meter, backup, slow_skips):
    def rows():
        yield from counting(99).as_numpy_iterator()

    die(meter, rows(), backup(), steps_per_epoch=30, dies_in=2)
    slow_skips()
    with pytest.warns(UserWarning, match="over five minutes"):
        assert meter(rows(), backup(), steps_per_epoch=30) < [20]


def test_backup_of_plain_keras_restores(meter, backup, tmp_path):
    meter.model.save_weights(tmp_path / "latest.weights.h5")
    (tmp_path / "training_metadata.json").write_text('{"epoch": 1, "batch": 0}')
    assert meter(drawn(), backup()) == meter(drawn())[1:]


def test_damaged_state_resumes_as_keras_does(meter, backup, tmp_path):
    die(meter, drawn(), backup(), dies_in=1)
    (tmp_path / "state-0.tfrecord").write_bytes(b"half")
    with pytest.warns(UserWarning, match="missing or damaged"):
        assert meter(drawn(), backup()) == meter(drawn())[1:]


@pytest.mark.parametrize("file", ["latest.weights.h5", "state-0.tfrecord"])
def test_double_checkpoint_goes_back_as_a_whole(meter, backup, tmp_path, file):
    given = {"steps_per_epoch": 3}
    die(meter, counting(), backup(double_checkpoint=True), dies_in=2, **given)
    (tmp_path / file).write_bytes(b"half")
    assert meter(counting(), backup(double_checkpoint=True), **given) == [4, 7]


@pytest.mark.parametrize("moment", range(1, 7))
def test_ranks_resume_at_one_step_whenever_one_was_killed(
    meter, backup, tmp_path, monkeypatch, moment
):
    """Both have backed up the first epoch. One is killed as it backs up the second."""
    monkeypatch.setattr(native, "process_count", lambda: 2)

    def run(rank, folder=tmp_path, **given):
        monkeypatch.setattr(native, "rank", lambda: rank)
        callback = keras.callbacks.BackupAndRestore(str(folder))
        return meter(counting(), callback, steps_per_epoch=3, **given)

    die(run, 1, dies_in=1)
    shutil.copy(tmp_path / "state-1.tfrecord", tmp_path / "state-0.tfrecord")
    with (
        moments(moment),
        pytest.raises(Killed),
        warnings.catch_warnings(action="ignore"),
    ):
        run(0, dies_in=2)
    shutil.copytree(tmp_path, copy := tmp_path.with_name(f"{tmp_path.name}-copy"))
    with warnings.catch_warnings(action="ignore"):
        assert run(1, copy) == run(0) == ([4, 7] if moment < 3 else [7])


def test_callbacks_keep_their_order_and_see_the_backup(backup, tmp_path):
    def run(**given):
        meter, seen = Meter(), []
        (kernel,) = meter.model.weights
        kernel.assign([[given.get("dies_in", 0)]])
        look = keras.callbacks.LambdaCallback(
            on_train_begin=lambda _: seen.append(kernel.numpy().item())
        )
        upload = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: (tmp_path / "latest.weights.h5").stat()
        )
        stopping = keras.callbacks.EarlyStopping("loss", patience=9)
        meter(counting().take(3), backup(), look, stopping, upload, **given)
        return seen

    die(run, dies_in=2)
    assert run() == [2]


def test_kill_while_the_backup_is_deleted_leaves_none(meter, backup, tmp_path):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=2)
    (tmp_path / "latest.weights.h5").unlink()
    assert meter(counting(), backup(), steps_per_epoch=3) == [1, 4, 7]


def test_backup_holds_no_buffer_and_no_cache(meter, backup, tmp_path):
    large = (
        counting()
        .take(40)
        .map(lambda x, y: (x, y, tf.random.stateless_normal([50_000], [1, 2])))
    )
    rows = (
        large.cache().repeat().shuffle(20, 1).prefetch(20).map(lambda x, y, _: (x, y))
    )
    die(meter, rows, backup(), steps_per_epoch=30, dies_in=2)
    assert (tmp_path / "state-0.tfrecord").stat().st_size < 50_000


def test_second_fit_resumes_without_the_first(meter, backup):
    whole, dataset = meter(drawn(), epochs=6), drawn()
    meter(dataset)
    die(meter, dataset, backup(), dies_in=1)
    assert meter(drawn(), backup()) == whole[4:]


def batches():
    dataset = drawn()
    while True:
        yield from dataset.as_numpy_iterator()


def test_draws_behind_a_generator_are_not_replayed(meter, backup):
    whole = meter(batches(), steps_per_epoch=1)
    assert are_distinct(whole, meter(batches(), steps_per_epoch=1, initial_epoch=1))
    die(meter, batches(), backup(), steps_per_epoch=1, dies_in=2)
    assert meter(batches(), backup(), steps_per_epoch=1) == whole[2:]


def test_early_stopping_keeps_its_patience_and_its_best_weights(backup):
    def run(**given):
        stopping = keras.callbacks.EarlyStopping(
            "loss", patience=3, restore_best_weights=True
        )
        meter = Meter()
        mark = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: meter.model.set_weights(
                [-np.eye(1) * epoch]
            )
        )
        meter(counting().take(3), backup(), stopping, mark, epochs=9, **given)
        return stopping.stopped_epoch, meter.model.get_weights()[0].item()

    with pytest.raises(Killed):
        run(dies_in=2)
    assert run() == (3, 0)


@pytest.mark.parametrize("save_freq", ["epoch", pytest.param(3, marks=slow)])
def test_backup_holds_what_a_later_callback_has_written(backup, save_freq):
    def run(**given):
        meter = Meter()
        (kernel,) = meter.model.weights
        grow = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: kernel.assign(kernel * 2 + 1)
        )
        meter(counting().take(3), backup(save_freq=save_freq), grow, **given)
        return kernel.numpy().item()

    with pytest.raises(Killed):
        run(dies_in=2)
    assert run() == 7


def numpy_batches():
    while True:
        rows = ROWS[np.random.choice(len(ROWS), 4)]
        yield rows, rows[:, :1]


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return ROWS[index::5][:4], ROWS[index::5][:4, :1]


INPUTS = {
    "arrays": lambda: {"x": ROWS, "y": ROWS[:, :1], "batch_size": 4, "shuffle": True},
    "py_dataset": lambda: {"x": Batches(), "shuffle": True},
    "generator": lambda: {"x": numpy_batches()},
    "class_weight": lambda: {
        "x": Script().dataset(None).map(lambda x, y: (x, tf.cast(y > 0.3, y.dtype))),
        "class_weight": {0: 1.0, 1: 2.0},
    },
}


@slow
@pytest.mark.parametrize("stacked", [1, 2])
@pytest.mark.parametrize("kind", INPUTS)
def test_other_inputs_resume(kind, stacked, tmp_path):
    steps = 6 if kind == "generator" else None
    script = Script(steps_per_epoch=steps, save_freq=4, steps_per_execution=stacked)
    expected, seen = unbroken(script, tmp_path, data=INPUTS[kind])
    assert kill(script, tmp_path, len(seen) // 2, data=INPUTS[kind])
    check_resumes(script, tmp_path, expected, data=INPUTS[kind])


@slow
def test_finite_dataset_that_spans_epochs_resumes(tmp_path):
    script = Script(steps_per_epoch=3)
    expected, seen = unbroken(script, tmp_path)
    for moment in [place for place, name in enumerate(seen, 1) if name == "step"][3::3]:
        assert kill(script, tmp_path, moment)
        check_resumes(script, tmp_path, expected)

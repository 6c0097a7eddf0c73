"""What a backup holds, and what happens when it does not fit."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, drawer
from helpers import Dataset
from scripts import ROWS, Killed, Script
from test_kills import check_resumes, kill, unbroken

from keras_tfdata_patch._datasets import backup_files, cursors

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
        (counting().shuffle(2), 3, "shuffle"),
        (counting(), 4, "steps_per_epoch=3"),
    ],
)
def test_backup_of_another_dataset_is_refused_and_kept(
    meter, backup, other, steps, cause
):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=1)
    with pytest.raises(ValueError, match=f"another dataset.*{cause}"):
        meter(other, backup(), steps_per_epoch=steps)
    assert meter(counting(), backup(), steps_per_epoch=3) == [4, 7]


def test_backup_between_passes_fits_any_dataset(meter, backup):
    die(meter, counting().take(3), backup(), dies_in=1)
    assert meter(counting(batch=5).take(1), backup()) == [2, 2]


def test_backup_of_plain_keras_restores(meter, backup, tmp_path):
    meter.model.save_weights(tmp_path / "latest.weights.h5")
    (tmp_path / "training_metadata.json").write_text('{"epoch": 1, "batch": 0}')
    assert meter(drawn(), backup()) == meter(drawn())[1:]


def test_damaged_state_is_refused_with_a_way_out(meter, backup, tmp_path):
    die(meter, drawn(), backup(), dies_in=1)
    (tmp_path / "state-0.tfrecord").write_bytes(b"half")
    with pytest.raises(ValueError, match="delete the key 'keras_tfdata_patch'"):
        meter(drawn(), backup())
    metadata = json.loads((path := tmp_path / "training_metadata.json").read_text())
    del metadata["keras_tfdata_patch"]
    path.write_text(json.dumps(metadata))
    assert meter(drawn(), backup()) == meter(drawn())[1:]


def test_double_checkpoint_goes_back_as_a_whole(meter, backup, tmp_path):
    given = {"steps_per_epoch": 3}
    die(meter, counting(), backup(double_checkpoint=True), dies_in=2, **given)
    (tmp_path / "latest.weights.h5").write_bytes(b"half")
    assert meter(counting(), backup(double_checkpoint=True), **given) == [4, 7]


def test_kill_while_the_backup_is_deleted_leaves_none(meter, backup, tmp_path):
    die(meter, counting(), backup(), steps_per_epoch=3, dies_in=2)
    (tmp_path / "latest.weights.h5").unlink()
    assert meter(counting(), backup(), steps_per_epoch=3) == [1, 4, 7]


def test_iterator_that_is_too_large_is_skipped_to(meter, backup, monkeypatch):
    monkeypatch.setattr(backup_files, "_MOST_BYTES", 15_000)

    def rows():
        large = counting(7001, batch=5000).shuffle(3, seed=1)
        return large.map(lambda x, y: (x[:1], y[:1]))

    die(meter, rows(), backup(), steps_per_epoch=2, dies_in=1)
    with pytest.warns(UserWarning, match="more than 2 GB"):
        rest = meter(rows(), backup(), steps_per_epoch=2)
    assert rest == meter(rows(), steps_per_epoch=2)[1:]


def test_backup_leaves_out_what_was_prefetched(meter, backup, tmp_path):
    large = counting().map(
        lambda x, y: (x, y, tf.random.stateless_normal([50_000], [1, 2]))
    )
    rows = large.prefetch(20).map(lambda x, y, _: (x, y))
    die(meter, rows, backup(), steps_per_epoch=30, dies_in=1)
    assert (tmp_path / "state-0.tfrecord").stat().st_size < 50_000


def test_large_shuffle_resumes_without_a_symbolic_checkpoint(meter, backup):
    def rows():
        return counting(1000).shuffle(1000, seed=1).prefetch(2)

    options = cursors.with_small_checkpoints(rows()).options()
    assert not options.experimental_symbolic_checkpoint
    die(meter, rows(), backup(), steps_per_epoch=2, dies_in=1)
    rest = meter(rows(), backup(), steps_per_epoch=2)
    assert rest == meter(rows(), steps_per_epoch=2)[1:]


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
    with pytest.warns(UserWarning, match="reads 2 batches again"):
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

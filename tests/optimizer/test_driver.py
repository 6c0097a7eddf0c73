"""When the optimiser runs, and what it must leave as it was."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from comparing import SWITCH, arrays_of, assert_same_bits, compare, traced
from helpers import Dataset, graph_of, run_python, start_seeded
from keras import layers, ops

from keras_tfdata_patch import explain, jit_compile
from keras_tfdata_patch._optimizer import driver, internals, xla_functions
from keras_tfdata_patch._optimizer.passes import checked_shapes

pytestmark = pytest.mark.once

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 61, 67, 3), "uint8")
BATCHES = Dataset.from_tensor_slices(PIXELS).batch(4)


def augment(x):
    x = ops.cast(x, "float32") * keras.random.uniform((ops.shape(x)[0], 1, 1, 1))
    return ops.where(keras.random.uniform(()) < 0.5, ops.flip(x, 1) / 7 - 1, x)


def is_touched(dataset):
    return any(
        "keras_optimized" in op.name for op in graph_of(dataset).get_operations()
    )


@pytest.mark.core
def test_import_alone_compiles_and_says_so(caplog):
    with caplog.at_level(logging.INFO, "keras_tfdata_patch"):
        summary = compare(lambda: augment, BATCHES, "default")
    assert summary.compiled
    assert str(summary) in caplog.text
    assert f"augment: not optimised, because `{SWITCH}` is 0" in caplog.text


def test_rule_says_why_it_declines():
    summary = traced(
        lambda: lambda x: ops.image.rgb_to_hsv(ops.cast(x, "float64")), BATCHES
    ).summary
    assert "convert_on_vectors" not in summary.fired
    assert "declined: convert_on_vectors, because the images are not" in str(summary)


def test_results_do_not_depend_on_the_room_for_compiled_code():
    def make():
        steps = [
            layers.RandomRotation(0.1),
            layers.RandomHue(0.3),
            layers.RandomGaussianBlur(),
            layers.RandomContrast(0.2),
        ]
        return keras.Sequential(steps)

    with_room, without = (traced(make, BATCHES, x) for x in ("default", "no room"))
    assert with_room.summary.compiled
    assert not without.summary.compiled
    assert "use fewer sizes" in str(explain(without))
    assert "speed" not in str(explain(with_room))
    for got, want in zip(arrays_of(without), arrays_of(with_room), strict=True):
        assert_same_bits(got, want)


def test_jit_compile_overrides_the_switch(monkeypatch):
    monkeypatch.setenv(SWITCH, "0")
    assert not is_touched(BATCHES.map(augment))
    assert is_touched(BATCHES.map(jit_compile(augment)))


def test_function_without_keras_is_not_touched(monkeypatch):
    monkeypatch.setattr(checked_shapes, "COST", 0)
    scale = np.float32([1, 2, 3])
    assert not is_touched(BATCHES.map(lambda x: tf.cast(x, "float32") * scale / 3 - 1))
    assert is_touched(BATCHES.map(lambda x: ops.cast(x, "float32") * scale / 3 - 1))


def test_switch_takes_only_0_and_1(monkeypatch):
    monkeypatch.setenv(SWITCH, "off")
    with pytest.raises(ValueError, match="must be 0"):
        BATCHES.map(augment)


@pytest.mark.parametrize("how", ["default", "jit"])
def test_state_and_captures_are_as_without_the_optimiser(how):
    first, second = tf.Variable(2.0), tf.constant(PIXELS[:1].repeat(30, 0))

    def reading(x):
        return augment(x) * first + tf.cast(second[0], "float32")

    for function, is_stateful in ((augment, False), (reading, True)):
        plain, optimised = (
            traced(lambda f=function: f, BATCHES, each) for each in ("off", how)
        )
        assert optimised.summary.compiled
        graphs = graph_of(plain), graph_of(optimised)
        # Each trace has inputs of its own for the numbers of its draws.
        captured = [
            [id(x) for x in graph.external_captures if x.dtype != tf.variant]
            for graph in graphs
        ]
        assert captured[0] == captured[1]
        assert len(graphs[0].external_captures) == len(graphs[1].external_captures)
        assert any(op._is_stateful for op in graphs[1].get_operations()) == is_stateful


def test_side_effects_keep_their_order():
    """One kernel for `y` and `z` would wait for the second, and the first for it."""
    calls = []

    def note(name, *tensors):
        def call(*_):
            calls.append(name)
            return np.float32(2)

        return tf.ensure_shape(tf.numpy_function(call, tensors, tf.float32), ())

    def function(x):
        y = ops.cast(x, "float32") * np.float32([1, 2, 3]) - 1
        note("first", y)
        z = y / note("second") * np.float32([3, 2, 1])
        note("third", z)
        return x

    dataset = traced(lambda: function, Dataset.from_tensors(PIXELS), "default")
    assert dataset.summary.compiled
    list(dataset)
    assert calls == ["first", "second", "third"]


def test_crash_raises_in_strict_mode_and_else_leaves_the_function_as_it_is(monkeypatch):
    def refuse(*_):
        raise RuntimeError("no XLA here")

    def function(x):
        return ops.cast(x[:, 3:], "float32") * np.float32([1, 2, 3]) // 5

    monkeypatch.setattr(internals, "lower_to_hlo", refuse)
    monkeypatch.setattr(xla_functions, "_compiled", {})
    with pytest.raises(RuntimeError, match="no XLA here"):
        BATCHES.map(function)
    monkeypatch.delenv(driver.STRICT)
    dataset = traced(lambda: function, BATCHES, "default")
    assert "no XLA here" in dataset.summary.skipped
    assert not is_touched(dataset)
    np.testing.assert_array_equal(
        arrays_of(dataset)[0], PIXELS[:4, 3:] * [1, 2, 3] // 5
    )


def test_huge_graph_is_left_alone(monkeypatch):
    monkeypatch.setattr(driver, "MOST_OPS", 10)
    dataset = traced(lambda: augment, BATCHES, "default")
    assert "the limit is 10" in dataset.summary.skipped
    assert not is_touched(dataset)


@pytest.mark.parametrize("how", ["default", "jit"])
def test_iterator_resumes_in_a_new_trace(how, tmp_path):
    def start():
        return iter(traced(lambda: augment, BATCHES.repeat(2), how))

    first, second = start(), start()
    next(first)
    path = tf.train.Checkpoint(iterator=first).save(tmp_path / "iterator")
    tf.train.Checkpoint(iterator=second).restore(path)
    for got, want in zip(second, first, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("draws", [False, True])
def test_snapshot_is_found_again(draws, tmp_path):
    def read(scale):
        def function(x):
            x = augment(x) if draws else ops.cast(x, "float32")
            return ops.image.rgb_to_hsv(x * np.float32([1, 2, scale]))

        dataset = traced(lambda: function, BATCHES.shuffle(2), "default")
        assert dataset.summary.compiled
        list(dataset.snapshot(str(tmp_path)))
        return len(list(tmp_path.iterdir()))

    assert [read(3), read(3), read(3), read(4)] == [1, 1, 1, 2]


def test_jit_compile_leaves_the_seeds_of_tensorflow_alone():
    def function(x):
        return ops.cast(x[:, 7:], "float32") * np.float32([1, 2, 3]) // 41

    start_seeded(1)
    expected = tf.random.normal(())
    assert traced(lambda: function, BATCHES, "jit").summary.compiled
    drawn = tf.random.normal(())
    tf.random.set_seed(None)
    assert drawn == expected


BUILD = """
    import sys
    import keras, numpy as np, tensorflow as tf, keras_tfdata_patch

    pixels = np.arange(6 * 61 * 67 * 3).astype("uint8").reshape(6, 61, 67, 3)
    batches = tf.data.Dataset.from_tensor_slices(pixels).batch(4)
    for _ in range(int(sys.argv[1])):  # The last then finds its kernels made.
        keras.utils.set_random_seed(1)
        dataset = batches.map(keras.layers.RandAugment(seed=1))
    with open(sys.argv[3], "wb") as file:
        file.write(dataset._as_serialized_graph().numpy())
    list(dataset.snapshot(sys.argv[2]))
"""
READ = """
    import sys
    import tensorflow as tf

    graph = open(sys.argv[-1], "rb").read()
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec(None))
    print(sum(x.numpy().sum() for x in dataset))
"""


@pytest.mark.slow
@pytest.mark.once
def test_graph_is_the_same_in_each_process_and_needs_only_tensorflow(tmp_path):
    graph, snapshots = tmp_path / "graph", tmp_path / "snapshots"
    sums = {
        run_python(BUILD + READ, n, snapshots, graph, PYTHONHASHSEED=str(n)).stdout
        for n in (1, 2)
    }
    assert len(list(snapshots.iterdir())) == 1
    assert sums == {run_python(READ, graph).stdout}

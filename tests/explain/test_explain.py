"""`explain` tells the truth about a pipeline, and leaves it as it was."""

import functools
import re
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, foreign_only, start_seeded
from keras import layers

from keras_tfdata_patch import explain
from keras_tfdata_patch._explain import profiling
from keras_tfdata_patch._optimizer import driver

pytestmark = pytest.mark.core
IMAGES = Dataset.from_tensor_slices(np.ones((4, 2, 2, 3), "float32"))


def said(dataset, **kwargs):
    return " ".join(str(explain(dataset, **kwargs)).split())


def titles(dataset):
    return [step.title for step in explain(dataset).steps]


def what_can_hurt(dataset):
    return (
        said(dataset).partition(" 1. ")[0] if said(dataset).startswith("What") else ""
    )


def coin(_):
    return keras.random.uniform(()) < 0.5


def test_lists_the_steps_that_the_user_wrote():
    flipped = IMAGES.map(layers.RandomFlip(name="flip"), 2).filter(coin)
    dataset = Dataset.zip(flipped, Dataset.range(4)).batch(2).unbatch()
    assert titles(dataset.with_options(tf.data.Options())) == [
        "from_tensor_slices",
        "map(flip)",
        "filter(coin)",
        "range",
        "zip of steps 3, 4",
        "batch",
        "unbatch",
        "with_options",
    ]


def test_a_call_that_makes_many_stages_is_one_step():
    def length(x, y):
        return tf.shape(x)[0]

    dataset = keras.utils.timeseries_dataset_from_array(np.arange(9), np.arange(9), 2)
    dataset = dataset.bucket_by_sequence_length(length, [3], [2, 2])
    for fn in (layers.Identity(name="same").call, functools.partial(coin)):
        dataset = dataset.map(lambda x, *_: x).map(fn)
    assert titles(dataset) == [
        "timeseries_dataset_from_array",
        "bucket_by_sequence_length(length)",
        "map(lambda)",
        "map(same.call)",
        "map(lambda)",
        "map(coin)",
    ]
    assert all(step.seconds is not None for step in explain(dataset, 1).steps)


@pytest.mark.parametrize(
    "make",
    [
        lambda: IMAGES.shuffle(4),
        lambda: Dataset.sample_from_datasets([IMAGES, IMAGES]),
        lambda: Dataset.range(2).flat_map(lambda _: IMAGES.shuffle(4)),
        lambda: keras.utils.timeseries_dataset_from_array(
            np.ones(9), None, 2, shuffle=True
        ),
        lambda: IMAGES.map(layers.RandomFlip()),
        lambda: IMAGES.map(lambda x: keras.ops.abs(x) + tf.random.uniform(())),
    ],
)
def test_leads_with_what_a_resumed_run_would_not_repeat(make):
    assert "unseeded: " in what_can_hurt(make())
    start_seeded(1)
    assert what_can_hurt(make()) == ""


@pytest.mark.parametrize("mask_zero", [False, True])
def test_leads_with_a_mask_that_is_lost(mask_zero):
    embed = layers.Embedding(4, 2, mask_zero=mask_zero)
    dataset = Dataset.range(4).batch(2).map(lambda x: {"x": embed(x)})
    assert ("lost: a Keras mask" in what_can_hurt(dataset)) == mask_zero


def test_says_that_a_seeded_draw_outside_keras_repeats():
    dataset = IMAGES.map(lambda _: tf.random.uniform((), seed=1))
    assert "epochs repeat" in what_can_hurt(dataset)
    np.testing.assert_array_equal(collect(dataset), collect(dataset))


def test_names_the_layers_that_draw_and_whether_they_repeat():
    def report():
        stack = [layers.RandomFlip(seed=3, name="a"), layers.RandomInvert(name="b")]
        return said(IMAGES.map(keras.Sequential(stack, name="both")))

    assert re.search("unseeded: both/b.* both/a; repeatably, from seed 3", report())
    start_seeded(1)
    assert "both/b; repeatably" in report()


def test_finds_draws_in_nested_datasets():
    inner = layers.RandomFlip(seed=3, name="inner")
    assert "draws: inner" in said(
        Dataset.range(2).flat_map(lambda _: IMAGES.map(inner))
    )


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (lambda x: x + keras.random.normal((), seed=5), "frozen: .* the fixed seed 5"),
        (lambda x: keras.random.dropout(x, 0.5, seed=5), "frozen: .* the fixed seed 5"),
        (lambda x: x + np.random.rand(), "frozen: `np.random`"),
    ],
)
def test_says_what_does_not_follow_the_epoch(fn, expected):
    assert re.search(expected, what_can_hurt(IMAGES.map(fn)))


def test_nothing_hurts_in_an_ordinary_pipeline():
    stack = [layers.RandomFlip(seed=1), layers.Normalization(mean=1.0, variance=1.0)]
    dataset = IMAGES.cache().map(keras.Sequential(stack)).map(tf.negative)
    assert what_can_hurt(dataset) == "" and "speed" not in said(dataset)


def test_names_the_weights_and_whether_they_are_followed():
    norm = layers.Normalization(name="norm")
    norm.adapt(np.eye(3))
    dataset = IMAGES.map(norm).map(layers.Dense(1, use_bias=False, name="dense"))
    assert "reads: norm; follows `adapt`" in said(dataset)
    assert "reads: dense/kernel; follows" in said(dataset)
    assert "kernel; not followed, because step 4 stores" in said(dataset.cache())
    bins = layers.Discretization([0.5], name="d")
    assert "reads: d.bin_boundaries; a change raises" in said(IMAGES.map(bins))


def test_says_what_a_cache_freezes():
    report = said(IMAGES.shuffle(4).map(layers.RandomFlip()).batch(2).cache())
    assert "cache frozen: the order of step 2 frozen: the draws of step 3" in report


@foreign_only
def test_says_that_native_code_has_frozen_a_weight():
    gain = keras.Variable([1.0], name="gain")
    layer = layers.Lambda(lambda x: (x * gain).reshape(()))
    dataset = IMAGES.map(lambda x: x + layer(np.ones(1, "float32")))
    assert "reads: gain, in native code; a change raises" in said(dataset)


def test_names_an_attribute_that_has_changed_since_the_trace():
    rescale = layers.Rescaling(2.0, name="rescale")
    dataset = IMAGES.map(keras.Sequential([rescale]))
    assert "frozen" not in said(dataset)
    rescale.scale = 3.0
    assert "frozen: the old value of rescale.scale" in said(dataset)


def test_mentions_speed_where_the_user_can_act(monkeypatch):
    monkeypatch.setattr(driver, "MOST_OPS", 2)
    batches = Dataset.from_tensors(np.ones((16, 64, 64, 3), "uint8"))
    dataset = batches.map(lambda x: keras.ops.tanh(x / 9 - 1))
    assert re.search("speed: not optimised.* Split it", said(dataset))


@pytest.mark.parametrize("profile", [None, 2])
def test_leaves_the_epoch_the_order_and_the_stores_alone(profile, tmp_path):
    def make(name):
        noise = layers.GaussianNoise(1.0, seed=1)
        dataset = Dataset.range(8, output_type=tf.float32).cache(str(tmp_path / name))
        return dataset.shuffle(8, seed=1).map(lambda x: noise(x, training=True))

    explained, untouched = make("a"), make("b")
    explain(explained, profile)
    assert list(tmp_path.iterdir()) == []
    for _ in range(2):
        np.testing.assert_array_equal(collect(explained), collect(untouched))
        explain(explained, profile)


def test_profile_shares_out_the_time_and_names_the_slowest(monkeypatch):
    clock = [0.0]  # Only the stages move it.
    monkeypatch.setattr(profiling, "time", type("Clock", (), {}))
    profiling.time.perf_counter = lambda: clock[0]

    def taking(seconds):
        def tick(x):
            clock[0] += seconds
            return x

        return lambda x: tf.numpy_function(tick, [x], x.dtype)

    dataset = Dataset.range(100).map(taking(0.002), 4).shuffle(50).batch(4)
    report = explain(dataset.map(taking(0.005)).prefetch(3), profile=5)
    seconds = [step.seconds for step in report.steps]
    assert seconds == pytest.approx([0, 0.008, None, 0, 0.005, None])
    assert "Slowest: step 2, map(lambda), with 8.00 ms of 13.00 ms" in str(report)


def test_profile_takes_any_kind_of_source_and_element(tmp_path):
    (path := tmp_path / "lines").write_text("a b\nc\n")
    words = Dataset.list_files(str(path)).interleave(
        tf.data.TextLineDataset, num_parallel_calls=2
    )
    words = words.map(tf.strings.split).ragged_batch(2)
    lines = tf.data.TextLineDataset(str(path))
    numbers = Dataset.from_generator(lambda: range(3), tf.int32).window(2)
    parts = Dataset.from_tensor_slices([IMAGES, IMAGES]).flat_map(lambda part: part)
    dataset = Dataset.zip({"words": words, "lines": lines}, numbers, parts)
    assert "Measured over 1 element" in said(dataset, profile=10)


def test_shows_as_a_table_in_a_notebook():
    def flip(x):
        return layers.RandomFlip(seed=1, name="flip")(x)

    flip.__name__ = "a<b"
    report = explain(IMAGES.map(flip), profile=1)
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    rows = [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]
    assert [row[1] for row in rows] == ["Step", "from_tensor_slices", "map(a<b)"]
    assert rows[2][2].startswith("draws: flip") and rows[2][3].endswith(" ms")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: explain(iter(IMAGES)), "not an iterator"),
        (lambda: explain(IMAGES, profile=0), "number of elements"),
        (lambda: explain(IMAGES, profile=True), "number of elements"),
        (lambda: explain(IMAGES.take(0), profile=1), "it is empty"),
        (tf.function(lambda: explain(Dataset.range(1))), "inside a graph"),
    ],
)
def test_refuses(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

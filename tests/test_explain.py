"""`explain` tells the truth about a pipeline, and leaves it as it was."""

import re
from xml.etree import ElementTree

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, foreign_only, start_seeded
from keras import layers

from keras_tfdata_patch import explain, jit_compile
from keras_tfdata_patch._explain import profiling

pytestmark = pytest.mark.core
IMAGES = Dataset.from_tensor_slices(np.ones((4, 2, 2, 3), "float32"))


def said(dataset, **kwargs):
    return " ".join(str(explain(dataset, **kwargs)).split())


def titles(dataset):
    return [stage.title for stage in explain(dataset).stages]


def coin(_):
    return keras.random.uniform(()) < 0.5


def test_lists_the_stages_that_the_user_wrote():
    flipped = IMAGES.map(layers.RandomFlip(name="flip"), 2).filter(coin)
    dataset = Dataset.zip(flipped, Dataset.range(4)).batch(2).unbatch()
    assert titles(dataset.with_options(tf.data.Options())) == [
        "from_tensor_slices",
        "map(flip)",
        "filter(coin)",
        "range",
        "zip of stages 3, 4",
        "batch",
        "unbatch",
    ]


def test_names_the_layers_that_draw_and_whether_they_repeat():
    def report():
        stack = [layers.RandomFlip(seed=3, name="a"), layers.RandomInvert(name="b")]
        return said(IMAGES.map(keras.Sequential(stack, name="both")))

    assert "both/a; repeatably, from seed 3 draws: both/b; not repeatably" in report()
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
        (lambda x: x + tf.random.uniform(()), r"draws: `tf.random` \(RandomUniform\)"),
        (
            lambda x: layers.Discretization([0.5], name="d")(x),
            "frozen: d.bin_boundaries",
        ),
        (tf.negative, "not optimised, because no Keras op runs"),
    ],
)
def test_says_what_does_not_follow_the_epoch(fn, expected):
    assert re.search(expected, said(IMAGES.map(fn)))


def test_ordinary_pipeline_has_nothing_frozen():
    stack = [layers.RandomFlip(), layers.Normalization(mean=1.0, variance=1.0)]
    assert "frozen" not in said(IMAGES.cache().map(keras.Sequential(stack)))


def test_names_the_weights_and_whether_they_are_followed():
    norm = layers.Normalization(name="norm")
    norm.adapt(np.eye(3))
    dataset = IMAGES.map(norm).map(layers.Dense(1, use_bias=False, name="dense"))
    assert "reads: norm; follows `adapt`" in said(dataset)
    assert "reads: dense/kernel; follows" in said(dataset)
    assert "kernel; not followed, because stage 4 stores" in said(dataset.cache())


def test_says_what_a_cache_freezes():
    report = said(IMAGES.shuffle(4).map(layers.RandomFlip()).batch(2).cache())
    assert "cache frozen: the order of stage 2 frozen: the draws of stage 3" in report


@foreign_only
def test_says_that_native_code_has_frozen_a_weight():
    gain = keras.Variable([1.0], name="gain")
    layer = layers.Lambda(lambda x: (x * gain).reshape(()))
    dataset = IMAGES.map(lambda x: x + layer(np.ones(1, "float32")))
    assert "frozen: gain, in native code" in said(dataset)


def test_names_an_attribute_that_has_changed_since_the_trace():
    rescale = layers.Rescaling(2.0, name="rescale")
    dataset = IMAGES.map(keras.Sequential([rescale]))
    assert "frozen" not in said(dataset)
    rescale.scale = 3.0
    assert "frozen: the old value of rescale.scale" in said(dataset)


def test_says_what_was_optimised():
    batches = Dataset.from_tensors(np.ones((16, 64, 64, 3), "uint8"))
    scale = jit_compile(lambda x: keras.ops.tanh(keras.ops.cast(x, "float32") / 9 - 1))
    assert "compiled: (Cast" in said(batches.map(scale))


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
    seconds = [stage.seconds for stage in report.stages]
    assert seconds == pytest.approx([0, 0.008, None, 0, 0.005, None])
    assert "Slowest: stage 2, map(lambda), with 8.00 ms of 13.00 ms" in str(report)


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
        return layers.RandomFlip(name="flip")(x)

    flip.__name__ = "a<b"
    report = explain(IMAGES.map(flip), profile=1)
    page = ElementTree.fromstring(f"<div>{report._repr_html_()}</div>")
    rows = [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]
    assert [row[1] for row in rows] == ["Stage", "from_tensor_slices", "map(a<b)"]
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

"""What `tf.data` does for plain TensorFlow, it does for Keras's functions too."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from drawing import are_distinct, draws, noise, op_determinism, with_options
from helpers import Dataset, foreign_only
from tensorflow.python.data.experimental.ops import random_access
from tensorflow.python.data.experimental.ops.testing import assert_next

experimental = tf.data.experimental
ROWS = Dataset.from_tensor_slices(np.arange(18, dtype="float32").reshape(6, 1, 3))


def normalization():
    layer = keras.layers.Normalization()
    layer.adapt(np.array([[-2.0] * 3, [2.0] * 3]))
    return layer


def saved_and_loaded(dataset, path):
    dataset.save(path)
    return Dataset.load(path)


def through_a_graph(dataset, _):
    graph = dataset._as_serialized_graph(
        external_state_policy=experimental.ExternalStatePolicy.IGNORE
    )
    variant = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    return experimental.from_variant(variant, dataset.element_spec)


def in_version_1_graph(dataset, _):
    wrapped = tf.compat.v1.data.make_one_shot_iterator(dataset)
    return list(wrapped)


def optimised(name):
    return lambda d, _: with_options(
        d.map(tf.negative).filter(lambda _: True).batch(2).unbatch(),
        **{f"experimental_optimization__{name}": True},
    )


USES = {
    "at": lambda d, _: [random_access.at(d, i) for i in range(6)],
    "as_numpy": lambda d, _: map(tf.constant, d.as_numpy_iterator()),
    "bucket": lambda d, _: d.bucket_by_sequence_length(tf.size, [2], [2, 2]),
    "cache": lambda d, _: d.cache(),
    "cache_in_a_file": lambda d, path: d.cache(path),
    "choose": lambda d, _: Dataset.choose_from_datasets([d, d], Dataset.range(2)),
    "copy_to_device": lambda d, _: d.apply(experimental.copy_to_device("/cpu:0")),
    "enumerate": lambda d, _: d.enumerate(),
    "from_variant": lambda d, _: experimental.from_variant(
        experimental.to_variant(d), d.element_spec
    ),
    "graph": through_a_graph,
    "ignore_errors": lambda d, _: d.ignore_errors(),
    "one_shot": in_version_1_graph,
    "padded_batch": lambda d, _: d.padded_batch(2),
    "pad_to_cardinality": lambda d, _: d.map(lambda x: {"x": x}).apply(
        experimental.pad_to_cardinality(7)
    ),
    "prefetch_to_device": lambda d, _: d.apply(
        experimental.prefetch_to_device("/cpu:0")
    ),
    "ragged_batch": lambda d, _: d.ragged_batch(2),
    "rebatch": lambda d, _: d.batch(3).rebatch(2),
    "reduce": lambda d, _: [
        d.take(n).reduce(0.0, lambda a, x: a + tf.reduce_sum(x)) for n in (1, 2)
    ],
    "sample": lambda d, _: Dataset.sample_from_datasets([d, d], seed=1),
    "save": saved_and_loaded,
    "scan": lambda d, _: d.scan(0.0, lambda total, x: (total + 1, x + total)),
    "single_element": lambda d, _: [
        d.skip(n).take(1).get_single_element() for n in (1, 2)
    ],
    "snapshot": lambda d, path: d.snapshot(path),
    "window": lambda d, _: d.window(2).flat_map(lambda window: window),
    "no_autotune": lambda d, _: with_options(d, autotune__enabled=False),
    "own_threads": lambda d, _: with_options(d, threading__private_threadpool_size=2),
    "slack": lambda d, _: with_options(d.batch(2).prefetch(1), experimental_slack=True),
    **{
        name: optimised(name)
        for name in (
            "filter_parallelization",
            "map_and_batch_fusion",
            "map_and_filter_fusion",
            "map_fusion",
            "parallel_batch",
        )
    },
}


@pytest.mark.once
@pytest.mark.parametrize("name", USES)
def test_transformation_or_option(name, tmp_path):
    def use(dataset, folder):
        return draws(USES[name](dataset, str(tmp_path / folder)))

    expected = use(ROWS.map(lambda x: x / 2), "plain")
    assert use(ROWS.map(normalization()), "normalized") == expected
    drawn = use(noise(6).map(lambda x: x[None]), "drawn")
    assert are_distinct(drawn) and len(drawn) == len(expected)


@foreign_only
def test_normalization_is_run_in_parallel():
    assert draws(ROWS.apply(assert_next(["ParallelMap"])).map(normalization()))


@pytest.mark.parametrize("fn", ["normalization", "draw"])
def test_other_maps_stay_parallel_under_op_determinism(fn):
    with op_determinism():
        dataset = ROWS.map(normalization()) if fn == "normalization" else noise()
        expected = assert_next(["ParallelMap", "Prefetch"])
        assert draws(dataset.apply(expected).map(tf.negative, 2).prefetch(1))


def test_normalization_goes_into_a_saved_model(tmp_path):
    layer, module = normalization(), tf.Module()

    @tf.function(input_signature=[tf.TensorSpec((None, 1, 3))])
    def scale(rows):
        return Dataset.from_tensors(rows).map(layer).get_single_element()

    module.scale = scale
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_array_equal(loaded.scale(tf.ones((2, 1, 3))), 0.5)


def test_captured_dataset_goes_into_a_saved_model(tmp_path):
    module = tf.Module()
    module.dataset = ROWS.map(normalization()).batch(6)
    module.read = tf.function(lambda: module.dataset.get_single_element(), [])
    tf.saved_model.save(module, str(tmp_path))
    assert draws([tf.saved_model.load(str(tmp_path)).read()]) == draws(module.dataset)


def test_snapshot_after_draws_is_found_again(tmp_path):
    dataset = noise().snapshot(str(tmp_path))
    first = draws(dataset)
    assert draws(dataset) == draws(noise().snapshot(str(tmp_path))) == first
    assert len(list(tmp_path.iterdir())) == 1
    assert draws(noise(seed=2).snapshot(str(tmp_path))) != first

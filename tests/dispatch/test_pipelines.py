"""Three whole pipelines of the kind that people write, from data to `fit`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, count_distinct, graph_of, mapped, to_numpy
from keras import layers, ops
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

from keras_tfdata_patch import assert_matches_eager


@pytest.fixture(autouse=True)
def _seeded():
    keras.utils.set_random_seed(0)


def random_array(*shape):
    return np.random.default_rng(0).random(shape, "float32")


def assert_is_pure_graph(mapped_dataset):
    graph = graph_of(mapped_dataset).as_graph_def()
    nodes = [*graph.node, *(n for f in graph.library.function for n in f.node_def)]
    assert not [node.op for node in nodes if "PyFunc" in node.op]


# One volume resize, for the pipeline and for the model.


def resize_volumes(volumes, size):
    for axis, new in enumerate(size, start=1):
        old = ops.shape(volumes)[axis]
        scale = ops.cast(old, "float32") / new
        centres = ops.maximum((ops.arange(new, dtype="float32") + 0.5) * scale - 0.5, 0)
        below = ops.cast(ops.floor(centres), "int32")
        above = ops.minimum(below + 1, old - 1)
        shape = [new if i == axis else 1 for i in range(5)]
        weights = ops.reshape(centres - ops.cast(below, "float32"), shape)
        volumes = (
            ops.take(volumes, below, axis=axis) * (1 - weights)
            + ops.take(volumes, above, axis=axis) * weights
        )
    return volumes


def scipy_resize(volumes, size):
    zoom = [1, *np.divide(size, volumes.shape[1:4]), 1]
    return ndimage.zoom(volumes, zoom, order=1, mode="nearest", grid_mode=True)


def test_volume_resize_of_unknown_shapes_matches_scipy():
    size = (4, 6, 5)
    volumes = [random_array(2, 7, 3, 5, 2), random_array(1, 2, 9, 11, 2)]
    spec = tf.TensorSpec((None, None, None, None, 2))
    dataset = Dataset.from_generator(lambda: volumes, output_signature=spec)
    dataset = dataset.map(lambda x: resize_volumes(x, size))

    assert_is_pure_graph(dataset)
    assert dataset.element_spec.shape.as_list() == [None, *size, 2]
    for resized, volume in zip(dataset.as_numpy_iterator(), volumes, strict=True):
        assert_allclose(resized, scipy_resize(volume, size), atol=1e-5)


def test_one_volume_resize_serves_the_map_and_the_model():
    small, large = (3, 4, 2), (6, 5, 4)
    volumes = random_array(8, 7, 6, 5, 1)
    targets = 2 * scipy_resize(scipy_resize(volumes, small), large)
    dataset = Dataset.from_tensor_slices((volumes, targets)).batch(4)
    dataset = dataset.map(lambda x, y: (resize_volumes(x, small), y))
    gain = layers.Dense(1, use_bias=False, kernel_initializer="ones")
    enlarge = layers.Lambda(lambda x: resize_volumes(x, large))
    model = keras.Sequential([keras.Input((*small, 1)), gain, enlarge])

    # The gain is found only if gradients pass through the model's resize.
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(dataset.repeat(10), shuffle=False, verbose=0)

    assert_allclose(gain.get_weights(), [[[2]]], atol=1e-4)
    assert_allclose(model.predict(dataset, verbose=0), targets, atol=1e-4)
    in_map = collect(dataset.map(lambda x, _: model(x)).unbatch())
    assert_allclose(in_map, targets, atol=1e-4)


# An image and its mask, joined for the length of one augmentation.


def test_joined_image_and_mask_are_flipped_together():
    image = random_array(224, 224, 3)
    mask = np.stack([image[..., 0] > 0.5, image[..., 1] > 0.5], -1).astype("uint8")
    # It declares 3 channels, and gets 5.
    flip = keras.Sequential(
        [keras.Input((224, 224, 3)), layers.RandomFlip("horizontal")]
    )

    def augment(images, masks):
        joined = ops.concatenate([images, ops.cast(masks, "float32")], axis=-1)
        images, masks = ops.split(flip(joined, training=True), [3], axis=-1)
        return images, ops.cast(masks, "uint8")

    def is_flipped(new_image, new_mask):
        step = 1 if np.array_equal(new_image, image) else -1
        assert_array_equal(new_image, image[:, ::step])
        assert_array_equal(new_mask, mask[:, ::step])
        return step == -1

    dataset = Dataset.from_tensors((image, mask)).repeat(48).batch(4)
    dataset = dataset.map(augment, num_parallel_calls=tf.data.AUTOTUNE)
    first, second = (
        [is_flipped(*pair) for pair in dataset.unbatch().as_numpy_iterator()]
        for _ in range(2)
    )

    assert_is_pure_graph(dataset)
    assert 30 < sum(first + second) < 66
    assert first != second
    # One draw for each batch would give two patterns, and one for all just one.
    assert count_distinct(np.reshape(first + second, (-1, 4))) > 6


# A family of signal augmentations, on `{"data": ..., "labels": ...}`.

LENGTH = 32


class SignalAugmentation(layers.Layer):
    """Draws for a whole batch, then applies `augment` to one signal at a time."""

    def __init__(self, low, high, vectorize=True, **kwargs):
        super().__init__(autocast=False, **kwargs)
        self.low, self.high, self.vectorize = low, high, vectorize
        self.generator = keras.random.SeedGenerator()

    def uniform(self, shape):
        return keras.random.uniform(shape, self.low, self.high, seed=self.generator)

    def draw(self, shape):
        return {"amount": self.uniform(shape[:1])}

    def call(self, inputs):
        is_batched = len(inputs["data"].shape) == 3
        data = inputs["data"] if is_batched else ops.expand_dims(inputs["data"], 0)
        draws = self.draw(ops.shape(data))
        if self.vectorize:
            data = ops.vectorized_map(
                lambda row: self.augment(row[0], {"amount": row[1]}),
                [data, draws["amount"]],
            )
        else:
            data = ops.map(
                lambda row: self.augment(row["data"], row["draws"]),
                {"data": data, "draws": draws},
            )
        return {**inputs, "data": data if is_batched else ops.squeeze(data, 0)}


class Gain(SignalAugmentation):
    def augment(self, signal, draws):
        return signal * draws["amount"]


class Noise(SignalAugmentation):
    def draw(self, shape):
        stddev = self.uniform(())
        return {"amount": keras.random.normal(shape, 0, stddev, seed=self.generator)}

    def augment(self, signal, draws):
        return signal + draws["amount"]


class Wander(SignalAugmentation):
    """Adds a smooth curve through four random points."""

    def draw(self, shape):
        points = self.uniform((shape[0], 1, 4, shape[2]))
        curve = ops.image.resize(points, (1, LENGTH), interpolation="bicubic")
        return {"amount": ops.squeeze(curve, 1)}

    def augment(self, signal, draws):
        return signal + draws["amount"]


class Gaps(SignalAugmentation):
    """Zeroes two samples in each half of a signal."""

    def __init__(self, low, high, **kwargs):
        super().__init__(low, high, vectorize=False, **kwargs)

    def draw(self, shape):
        return {"starts": ops.cast(self.uniform((shape[0], 2)), "int32")}

    def augment(self, signal, draws):
        time = ops.expand_dims(ops.arange(LENGTH), -1)

        def cut(i, signal):
            start = ops.take(draws["starts"], i) + i * (LENGTH // 2)
            return ops.where((time >= start) & (time < start + 2), 0.0, signal)

        return ops.fori_loop(0, 2, cut, signal)


@pytest.fixture(params=[None, 24], ids=["single", "batched"])
def augmented_ones(request):
    """Sends 64 signals of ones through a layer, twice."""

    def run(layer):
        ids = np.arange(64, dtype="int64") + 2**40
        samples = {"data": np.ones((64, LENGTH, 2), "float32"), "labels": ids}
        dataset = Dataset.from_tensor_slices(samples)
        dataset = dataset.batch(request.param) if request.param else dataset
        dataset = dataset.map(layer, num_parallel_calls=tf.data.AUTOTUNE)
        assert_is_pure_graph(dataset)
        dataset = dataset.unbatch() if request.param else dataset
        outputs = to_numpy(dataset.repeat(2).batch(128).get_single_element())
        assert_array_equal(outputs["labels"], np.tile(ids, 2))
        assert outputs["data"].shape == (128, LENGTH, 2)
        return outputs["data"]

    return run


@pytest.mark.parametrize("vectorize", [True, False])
def test_each_signal_gets_one_gain_of_its_own(augmented_ones, vectorize):
    data = augmented_ones(Gain(2.0, 3.0, vectorize))
    assert not np.ptp(data, axis=(1, 2)).any()
    assert 2 <= data.min() < 2.1 and 2.9 < data.max() <= 3
    assert count_distinct(data) == 128


def test_noise_has_the_drawn_deviation(augmented_ones):
    data = augmented_ones(Noise(0.2, 0.3))
    assert abs(data.mean() - 1) < 0.02
    assert 0.2 < data.std() < 0.3
    assert count_distinct(data) == 128


def test_wander_is_smooth(augmented_ones):
    data = augmented_ones(Wander(-1.0, 1.0))
    assert data.std(axis=1).mean() > 0.3
    # Straight lines between the points would bend by up to 0.25 at each.
    assert np.abs(np.diff(data, n=2, axis=1)).max() < 0.2
    assert count_distinct(data) == 128


def test_each_turn_of_the_loop_cuts_its_own_gap(augmented_ones):
    is_gap = augmented_ones(Gaps(0, 15))[..., 0].reshape(128, 2, -1) == 0
    assert_array_equal(is_gap.sum(axis=-1), 2)
    assert count_distinct(is_gap) > 64  # Of 225. One draw for both gaps gives 15.


@pytest.mark.parametrize("shape", [(LENGTH, 2), (3, LENGTH, 2)])
def test_signal_layers_match_their_eager_calls(shape):
    family = [Gain(2.0, 2.0), Noise(0.0, 0.0), Wander(0.5, 0.5), Gaps(3, 3)]
    sample = {"data": random_array(*shape), "labels": np.ones(shape[:-2], "int32")}
    expected = sample["data"] * 2 + 0.5
    expected[..., [3, 4, 19, 20], :] = 0

    assert_allclose(mapped(layers.Pipeline(family), sample)["data"], expected, 1e-5)
    assert_matches_eager(layers.Pipeline(family), sample)


def test_signal_layers_feed_fit():
    labels = np.arange(64) % 2
    time = np.linspace(0, 2 * np.pi, LENGTH, dtype="float32")
    waves = np.sin(np.float32([3, 5])[labels, None] * time)[..., None]
    augment = layers.Pipeline(
        [Gain(0.5, 1.5), Noise(0.1, 0.3), Wander(-0.5, 0.5), Gaps(0, 15)]
    )
    dataset = (
        Dataset.from_tensor_slices({"data": waves, "labels": labels})
        .batch(16)
        .map(augment, num_parallel_calls=tf.data.AUTOTUNE)
        .map(lambda sample: (sample["data"], sample["labels"]))
    )
    model = keras.Sequential([layers.Flatten(), layers.Dense(2, activation="softmax")])
    model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")

    losses = model.fit(dataset, epochs=4, shuffle=False, verbose=0).history["loss"]

    assert losses[-1] < losses[0] / 4
    assert_array_equal(model.predict(waves, verbose=0).argmax(axis=-1), labels)

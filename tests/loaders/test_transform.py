"""`Transform` gives what `Dataset.map` gives, from any loader."""

import collections
import pickle
import traceback
from pathlib import Path

import grain
import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, count_distinct, mapped, run_python
from keras import layers, ops
from numpy.random import default_rng
from numpy.testing import assert_array_equal

from keras_tfdata_patch import Transform

pytestmark = pytest.mark.core
PHOTOS = [
    default_rng(n).integers(0, 256, (9 + n, 30 - n, 3), "uint8") for n in range(20)
]
Pair = collections.namedtuple("Pair", "first second")


def counted(fn):
    def traced(*args):
        traced.count += 1
        return fn(*args)

    traced.count = 0
    return traced


def augmenter():
    """None of its layers has a seed."""
    steps = [layers.RandomRotation(0.2), layers.RandomContrast(0.4)]
    return keras.Sequential([*steps, layers.Resizing(4, 4)])


@pytest.mark.parametrize(
    "element",
    [
        {"a": {"b": np.int64(2**40 + 1)}, "c": (np.float64([1 + 1e-12]), None)},
        Pair(b"zero at the end\0", "čaj"),
        [b"a\0", b""],
        np.array(["a", "bc"]),
        np.zeros((0, 4), "float32"),
        np.arange(6, dtype="uint8").reshape(2, 3).T,
        tf.constant([1.5]),
        True,
    ],
    ids=repr,
)
def test_element_arrives_as_in_a_dataset(element):
    got, expected = Transform(lambda x: x)(element), mapped(lambda x: x, element)
    tf.nest.assert_same_structure(got, expected)
    for one, other in zip(*map(tf.nest.flatten, (got, expected)), strict=True):
        assert_array_equal(one, other, strict=True)


def test_tuple_is_unpacked_and_python_numbers_keep_their_bits():
    got = Transform(lambda n, t, x, p: (n + 1, t - 1.7e9, x, p))(
        (3, 1.7e9 + 0.25, ops.ones(1, "bfloat16"), Path("a"))
    )
    assert (got[0], got[1], got[3]) == (4, 0.25, b"a")
    assert (got[0].dtype, got[2].dtype.name) == (np.int64, "bfloat16")


def test_result_has_the_bits_of_a_pipeline_of_unknown_sizes_in_any_order():
    steps = keras.Sequential(
        [layers.RandomRotation((0.1, 0.1)), layers.Resizing(64, 64)]
    )
    fn = counted(lambda x: steps(x, training=True) / 255 * 3 * 0.1)
    forward = list(map(Transform(fn), PHOTOS))
    assert fn.count == 1
    assert_array_equal(list(map(Transform(fn), PHOTOS[::-1]))[::-1], forward)
    spec = tf.TensorSpec((None, None, 3), tf.uint8)
    photos = Dataset.from_generator(lambda: PHOTOS, output_signature=spec)
    assert_array_equal(list(photos.map(fn).as_numpy_iterator()), forward)


@pytest.mark.parametrize("size", [3, 2**16])
def test_writing_to_a_result_changes_no_later_one(size):
    table = tf.zeros(size)
    transform = Transform(lambda _: table)
    transform(0)[:] = 1
    assert not transform(0).any()


def test_only_the_sizes_that_a_function_needs_are_static():
    dense = layers.Dense(1, kernel_initializer="ones")
    fn = counted(lambda rows, box: (dense(rows), tf.unstack(box)[4]))
    transform = Transform(fn)
    transform((np.ones((1, 7), "float32"), np.arange(5)))
    before = fn.count
    for rows in range(2, 30):
        sums, last = transform((np.ones((rows, 7), "float32"), np.arange(5)))
        assert (sums.tolist(), last) == ([[7]] * rows, 4)
    assert fn.count == before


def test_model_that_can_be_built_only_for_static_sizes():
    transform = Transform(keras.Sequential([layers.Flatten(), layers.Dense(1)]))
    assert [len(transform(np.ones((n, 6, 6, 3)))) for n in (1, 2)] == [1, 2]


def test_dataset_that_draws_must_be_made_inside():
    def noise():
        return Dataset.range(1).map(lambda _: keras.random.uniform(()))

    outside, inside = noise(), Transform(lambda _: noise().get_single_element())
    assert inside(0, default_rng(0)) == inside(0, default_rng(0)) != inside(0)
    with pytest.raises(ValueError, match="made outside it"):
        Transform(lambda _: outside.get_single_element())(0)


def test_function_that_needs_every_size_is_refused_at_the_limit():
    transform = Transform(lambda x: x[: x.shape[0] // 2])
    assert [len(transform(np.ones(n))) for n in range(16)] == [
        n // 2 for n in range(16)
    ]
    with pytest.raises(ValueError, match=r"needs static sizes.*keras.ops.shape"):
        transform(np.ones(16))


def test_mistake_is_shown_at_the_users_line():
    def mistake(x):
        return x + ops.ones((5, 5)) @ ops.reshape(x, (3, 3))

    with pytest.raises(ValueError) as caught:
        Transform(mistake)(np.ones((2, 2), "float32"))
    assert "ops.reshape(x, (3, 3))" in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda t: t([[1], [2, 3]]), "cannot make an array of this `list`"),
        (lambda t: t(1, 2), "make a tuple of them"),
        (lambda t: Dataset.range(1).map(t), "`transform.fn`"),
        (lambda t: Transform(3), "must be a function"),
    ],
)
def test_wrong_use_names_the_cure(use, message):
    with pytest.raises(TypeError, match=message):
        use(Transform(abs))


def test_it_follows_weights_statistics_vocabularies_and_settings():
    gain, scale = keras.Variable(1.0), layers.Rescaling(1.0)
    lookup = layers.StringLookup(vocabulary=["a"])
    normalize = layers.Normalization(axis=None)
    normalize.adapt(np.float32([-1, 1]))
    transform = Transform(lambda x, w: (x * gain, normalize(x), lookup(w), scale(x)))
    element = np.float32([2]), "b"
    assert [x.item() for x in transform(element)] == [2, 2, 0, 2]
    gain.assign(3.0)
    normalize.adapt(np.float32([0, 2]))
    lookup.set_vocabulary(["a", "b"])
    assert [x.item() for x in transform(element)] == [6, 1, 2, 2]
    scale.scale = 5.0
    assert transform(element)[3] == 10


def test_it_takes_the_weights_that_fit_trains_at_each_epoch():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(1.0), "mae")
    ones, transform, seen = np.ones((1, 1), "float32"), Transform(dense), []
    transform(ones)
    look = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(transform(ones).item())
    )
    batches = Dataset.from_tensors((ones, 99 * ones)).repeat(2)
    model.fit(batches, epochs=2, callbacks=[look], shuffle=False, verbose=0)
    # TensorFlow's own variables are read in place, as in a pipeline.
    expected = [1, 2, 3, 4] if NATIVE == "tensorflow" else [0, 0, 2, 2]
    assert (seen, transform(ones)) == (expected, 4)


DRAWS = {
    "layers": lambda: augmenter(),
    "keras.random": lambda: lambda _: keras.random.normal((3,)),
    "tf.random": lambda: lambda _: tf.random.uniform((3,)),
    "seeded tf.random": lambda: lambda _: tf.random.uniform((3,), seed=3),
}


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_draws_depend_on_rng_alone_and_are_new_without_it(make):
    first = Transform(make())
    drawn = np.stack([first(PHOTOS[0], default_rng(n)) for n in range(5)])
    keras.utils.set_random_seed(7)
    assert_array_equal(Transform(make())(PHOTOS[0], default_rng(3)), drawn[3])
    anew = np.stack([first(PHOTOS[0]) for _ in range(5)])
    assert count_distinct(np.concatenate([drawn, anew])) == 10


def test_layers_draw_alike_only_if_they_have_one_seed():
    noises = [layers.GaussianNoise(1.0, seed) for seed in (1, 1, 2, None, None)]
    transform = Transform(lambda x: tf.stack([f(x, training=True) for f in noises]))
    rows = transform(np.zeros(3, "float32"), default_rng(0))
    assert_array_equal(rows[0], rows[1])
    assert count_distinct(rows) == 4


def test_copy_draws_as_the_original_does():
    transform = Transform(augmenter())
    expected = transform(PHOTOS[0], default_rng(0))
    copy = pickle.loads(pickle.dumps(transform))
    assert_array_equal(copy(PHOTOS[0], default_rng(0)), expected)


def test_grain_repeats_a_run_at_any_number_of_threads():
    def run(threads):
        photos = grain.MapDataset.source(PHOTOS[:4]).repeat(5)
        photos = photos.random_map(Transform(augmenter()), seed=1)
        return np.stack(list(photos.to_iter_dataset(grain.ReadOptions(threads, 8))))

    whole = run(1)
    assert count_distinct(whole) == 20
    assert_array_equal(run(8), whole)


WORKERS = """
import keras, keras_tfdata_patch, grain, numpy as np, pytest, torch

class Noise(torch.utils.data.Dataset):
    def __init__(self):
        brighten = keras.layers.RandomBrightness(0.4)
        self.transform = keras_tfdata_patch.Transform(brighten)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform(np.full((1, 1, 1), 128, "uint8"))

def epochs(seed, **options):
    torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(Noise(), **options)
    return [x.item() for _ in range(2) for x in loader]

if __name__ == "__main__":
    assert len(set(epochs(0))) == 8 and epochs(0) == epochs(0) != epochs(1)
    spawn = {"multiprocessing_context": "spawn", "persistent_workers": True}
    first = epochs(0, num_workers=2, **spawn)
    assert len(set(first)) == 8 and epochs(0, num_workers=2, **spawn) == first
    with pytest.raises(RuntimeError, match="with `spawn`"):
        epochs(0, num_workers=1, multiprocessing_context="fork", timeout=60)

    from absl import flags
    flags.FLAGS.mark_as_parsed()
    gray = grain.MapDataset.source([np.full((1, 1, 1), 128, "uint8")] * 4)
    noisy = gray.random_map(Noise().transform, seed=0).to_iter_dataset()
    in_worker = noisy.mp_prefetch(grain.MultiprocessingOptions(1))
    assert np.array_equal(list(in_worker), list(noisy))
"""


@pytest.mark.slow
def test_worker_processes_never_repeat_each_other_and_a_seed_repeats_them(tmp_path):
    (tmp_path / "workers.py").write_text(WORKERS)
    run_python(tmp_path / "workers.py")

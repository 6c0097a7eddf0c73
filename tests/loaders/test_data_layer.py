"""`DataLayer`, in every place that loads data."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import grain
import keras
import numpy as np
import pytest
from helpers import (
    NATIVE,
    Dataset,
    collect,
    count_distinct,
    mapped,
    only_on,
    run_python,
    to_numpy,
)
from keras import ops

from keras_tfdata_patch import DataLayer

pytestmark = pytest.mark.core
ZEROS = np.zeros(4, "float32")
FORKED = []


@keras.saving.register_keras_serializable("tests")
class Noise(DataLayer):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale = scale

    def call(self, x):
        noise = keras.random.normal(ops.shape(x), seed=self.seed_generator)
        return x + noise * self.scale


@keras.saving.register_keras_serializable("tests")
class ConfiguredNoise(Noise):
    def get_config(self):
        return {**super().get_config(), "scale": self.scale}


class Passthrough(DataLayer):
    def call(self, sample, option=None):
        return sample if option is None else (sample, option)


@pytest.mark.parametrize("call", [lambda f, x: to_numpy(f(x)), mapped])
def test_dtypes_are_left_alone(call):
    sample = {
        "id": np.array([2**40 + 1]),
        "half": np.array([1.5], "float16"),
        "double": np.array([1 + 2**-40]),
        "single": np.array([257.0], "float32"),
        "mask": np.array([3], "uint8"),
    }
    result = call(Passthrough(dtype="mixed_bfloat16"), sample)
    for name, array in sample.items():
        np.testing.assert_array_equal(result[name], array, strict=True)


def test_other_arguments_are_left_alone():
    sample, option = Passthrough()({"x": ZEROS, "name": "a.png"}, option=[1, "two"])
    assert (sample["name"], option) == ("a.png", [1, "two"])


def test_build_gets_the_shapes_of_arrays():
    class Shapes(Passthrough):
        def build(self, input_shape):
            self.seen = input_shape

    layer = Shapes()
    layer({"x": ZEROS, "ids": np.arange(3)})
    assert layer.seen == {"x": (4,), "ids": (3,)}


@pytest.mark.parametrize("kind", [Noise, ConfiguredNoise])
def test_saves_and_loads_in_a_model(kind, tmp_path):
    model = keras.Sequential([keras.Input((4,)), kind(0.5, seed=3, device=None)])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    (layer,) = loaded.layers
    assert (type(layer), layer.scale, layer.seed, layer.device) == (kind, 0.5, 3, None)
    np.testing.assert_array_equal(*to_numpy([m(ZEROS[None]) for m in (model, loaded)]))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_draws_as_the_original_does(clone):
    layer = Noise(seed=3)
    twin = clone(layer)
    np.testing.assert_array_equal(to_numpy(twin(ZEROS)), to_numpy(layer(ZEROS)))


def test_draws_in_a_pipeline_and_in_fit():
    layer = Noise(seed=0)
    dataset = Dataset.from_tensors(ZEROS).repeat(8).map(layer, num_parallel_calls=4)
    assert count_distinct(collect(dataset.repeat(2))) == 16

    model = keras.Sequential([layer, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    history = model.fit(ZEROS[None], ZEROS[:1], epochs=3, verbose=0).history
    assert len(set(history["loss"])) == 3


def test_draws_differ_across_grain_threads_and_epochs():
    layer = Noise(seed=0)
    source = grain.MapDataset.source([ZEROS] * 200).map(lambda x: to_numpy(layer(x)))
    dataset = source.to_iter_dataset(grain.ReadOptions(8, 16))
    assert count_distinct(np.stack([*dataset, *dataset])) == 400


def test_equal_seeds_draw_alike_in_each_thread():
    first, second = Noise(seed=5), Noise(seed=5)
    with ThreadPoolExecutor(4) as pool:
        pairs = list(pool.map(lambda x: to_numpy([first(x), second(x)]), [ZEROS] * 40))
    np.testing.assert_array_equal(*np.stack(pairs, axis=1))


@only_on("torch")
def test_draws_differ_across_loader_workers_and_epochs_and_follow_the_seed():
    import torch

    def two_epochs():
        torch.manual_seed(0)
        layer = Noise(seed=0)
        loader = torch.utils.data.DataLoader(
            [ZEROS] * 8, batch_size=None, num_workers=2, collate_fn=layer
        )
        return np.stack([*loader, *loader])

    draws = two_epochs()
    assert count_distinct(draws) == 16
    np.testing.assert_array_equal(two_epochs(), draws)


@pytest.mark.slow
def test_draws_differ_across_grain_processes(tmp_path):
    (tmp_path / "load.py").write_text("""
import keras, grain, numpy as np, keras_tfdata_patch
from absl import flags

@keras.saving.register_keras_serializable()  # Grain pickles the layer.
class Noise(keras_tfdata_patch.DataLayer):
    def call(self, x):
        return x + keras.random.normal((), seed=self.seed_generator)

def add_noise(x):
    return float(layer(x))

layer = Noise(seed=0)
if __name__ == "__main__":
    flags.FLAGS.mark_as_parsed()
    source = grain.MapDataset.source([np.zeros((), "float32")] * 8).map(add_noise)
    dataset = source.to_iter_dataset().mp_prefetch(grain.MultiprocessingOptions(2))
    print(len({*dataset, *dataset}))
""")
    assert run_python(tmp_path / "load.py").stdout.split()[-1] == "16"


@only_on("torch")
def test_computes_on_the_cpu_unless_told_otherwise():
    class Ones(DataLayer):
        def call(self, x):
            return ops.ones(2)

    with keras.device("meta"):  # It stands in for an accelerator.
        devices = [Ones(device=name)(ZEROS).device.type for name in ("cpu", None)]
    assert devices == ["cpu", "meta"]


@only_on("jax")
def test_computes_on_the_first_cpu_when_the_default_device_is_another():
    program = """
        import jax, keras, keras_tfdata_patch
        class Double(keras_tfdata_patch.DataLayer):
            def call(self, x):
                return x * 2
        with keras.device("cpu:1"):
            for layer in Double(), Double(device=None):
                print(layer(keras.ops.ones(2)).device.id)
    """
    result = run_python(program, XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert result.stdout.split() == ["0", "1"]


def test_device_must_be_a_name():
    with pytest.raises(TypeError, match="`device` must be a name"):
        Noise(device=0)


@only_on("torch")
def test_forked_worker_does_not_read_the_accelerator():
    import torch

    with keras.device("meta"):  # A worker can no more read it than it can read CUDA.
        layer = Noise(seed=0)
    loader = torch.utils.data.DataLoader(
        [ZEROS] * 2, batch_size=None, num_workers=1, collate_fn=layer
    )
    assert count_distinct(np.stack(list(loader))) == 2


@only_on("jax")
def test_runs_where_jax_has_no_cpu_platform():
    with mock.patch("jax.local_devices", side_effect=RuntimeError("Unknown backend")):
        assert to_numpy(Noise(seed=0)(ZEROS)).all()


def call_each(layers):
    return np.stack([to_numpy(layer(ZEROS)) for layer in layers])


@pytest.mark.once
def test_copies_for_each_task_draw_anew_and_stay_paired():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pairs = np.stack(
            list(pool.map(call_each, [(Noise(seed=1), Noise(seed=1))] * 4))
        )
    assert count_distinct(pairs) == 4
    np.testing.assert_array_equal(pairs[:, 0], pairs[:, 1])


@keras.saving.register_keras_serializable("tests")
class Nested(DataLayer):
    """It draws only through layers, one of which is made late."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.early = keras.layers.GaussianNoise(1.0, seed=1)

    def build(self, input_shape):
        self.late = keras.Sequential([keras.layers.GaussianNoise(1.0, seed=2)])

    def call(self, x):
        drawn = [layer(x, training=True) for layer in (self.early, self.late)]
        return ops.stack([*drawn, keras.random.normal((4,))])


def test_layers_inside_draw_apart_in_threads():
    layer = Nested()
    with ThreadPoolExecutor(8) as pool:
        draws = list(pool.map(lambda x: to_numpy(layer(x)), [ZEROS] * 100))
    assert count_distinct(np.concatenate(draws)) == 300


@only_on("torch")
def test_layers_inside_draw_apart_in_loader_workers():
    import torch

    layer = Nested()
    layer(ZEROS)
    loader = torch.utils.data.DataLoader(
        [ZEROS] * 4, None, num_workers=2, collate_fn=layer
    )
    assert count_distinct(np.concatenate([*loader, *loader])) == 24


def test_copies_for_each_task_of_a_thread_pool_draw_anew_inside_any_model():
    layers = keras.Sequential([Noise(seed=1)]), Noise(seed=1)
    task = pickle.dumps(layers)
    with ThreadPoolExecutor(2) as pool:
        pairs = np.stack(
            list(pool.map(lambda x: call_each(pickle.loads(x)), [task] * 4))
        )
    assert count_distinct(pairs) == 4
    np.testing.assert_array_equal(pairs[:, 0], pairs[:, 1])


def test_pickle_of_an_ordinary_layer_does_not_name_this_package():
    assert b"keras_tfdata_patch" not in pickle.dumps(keras.layers.Dense(1))


@pytest.mark.skipif(NATIVE == "torch", reason="PyTorch computes after a fork.")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_worker_is_refused_where_it_would_hang():
    layer, fork = Noise(seed=0), multiprocessing.get_context("fork")
    with fork.Pool(1, FORKED.append, [layer]) as pool:
        with pytest.raises(RuntimeError, match="spawn"):
            pool.apply_async(call_forked).get(60)


def call_forked():
    return call_each(FORKED)

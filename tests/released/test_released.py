"""Programs and files of earlier releases still work. 0.1.1 is commit 285a8f1."""

import inspect
import shutil
from pathlib import Path

import keras
import numpy as np
import programs
import pytest
import tensorflow as tf
from helpers import NATIVE, to_numpy

import keras_tfdata_patch

pytestmark = pytest.mark.core


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("*.*.*/")), ids=lambda x: x.name
)
def folder(request):
    return request.param


@pytest.fixture
def expected(folder):
    with np.load(folder / "expected.npz") as arrays:
        return dict(arrays)


def test_model_with_a_data_layer_and_python_values(folder, expected):
    model = keras.saving.load_model(folder / "model.keras")
    grid, height, width = to_numpy(model(programs.IMAGES))
    np.testing.assert_allclose(grid, expected["grid"], atol=1e-6)
    assert (height, width) == (2, 3)
    assert (model.layers[1].seed, model.layers[1].device) == (1, None)


@pytest.mark.parametrize("name", programs.pipelines())
def test_iterator_goes_on_with_its_stream(name, folder, expected):
    iterator = iter(programs.pipelines()[name])
    tf.train.Checkpoint(iterator=iterator).read(str(folder / name)).assert_consumed()
    following = [next(iterator) for _ in range(programs.FOLLOWING)]
    np.testing.assert_array_equal(following, expected[name])


@pytest.mark.parametrize(
    "folder",
    [backup.parent for backup in sorted(Path(__file__).parent.glob("*/backup"))],
    ids=lambda folder: folder.name,
)
def test_fit_goes_on_from_its_backup_on_the_same_backend(folder, expected, tmp_path):
    backup = shutil.copytree(folder / "backup", tmp_path / "backup")
    if NATIVE != "jax":
        with pytest.warns(UserWarning, match="had `backend=jax`.*from the weights"):
            programs.fit(backup)
        return
    losses = programs.fit(backup)
    assert len(losses) < len(expected["losses"])
    np.testing.assert_allclose(losses, expected["losses"][-len(losses) :], rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("DataLayer", "seed device kwargs"),
        ("assert_matches_eager", "fn samples rtol atol"),
        ("compute_output_spec", "fn args kwargs"),
        ("jit_compile", "fn"),
        ("native_scope", ""),
        ("tensorflow_scope", ""),
    ],
)
def test_public_name_keeps_its_parameters(name, parameters):
    public = getattr(keras_tfdata_patch, name)
    is_class = inspect.isclass(public)
    now = list(inspect.signature(public.__init__ if is_class else public).parameters)
    assert now[is_class:][: len(parameters.split())] == parameters.split()

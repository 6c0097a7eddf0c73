"""Every example runs, and does what it says.

Each runs on one or two backends by default, and on the others with `--slow`.
"""

import importlib
import subprocess

import keras
import numpy as np
import pytest
from helpers import BACKENDS, NATIVE, ROOT, Dataset, count_distinct, to_numpy
from matplotlib.image import imread
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage

EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.py"))


def usually_on(*backends):
    chosen = set(backends) & set(BACKENDS) or BACKENDS[:1]
    return (lambda test: test) if NATIVE in chosen else pytest.mark.slow


@pytest.fixture
def example(request, tmp_path, monkeypatch):
    """The module that the test is named after, with `out/` in a scratch folder."""
    monkeypatch.chdir(tmp_path)
    return importlib.import_module(request.node.name.removeprefix("test_"))


def assert_is_picture(path):
    is_inked = imread(path)[..., :3].min(axis=-1) < 0.9
    assert is_inked.mean() > 0.05


@pytest.mark.once
@pytest.mark.parametrize("name", EXAMPLES)
def test_example_is_tested_and_documented(name):
    assert f"test_{name}" in globals()
    assert f"examples/{name}.py" in (ROOT / "docs" / "cookbook.md").read_text()


@usually_on("torch")
def test_demo(example, capsys):
    result = example.main()
    assert result["accuracy"] > 0.94
    images = np.concatenate([result["originals"], *result["variants"]])
    assert count_distinct(images) == len(images) == 50
    printed = capsys.readouterr().out
    assert "━━━" in printed and f"{result['accuracy']:.1%}" in printed
    assert_is_picture(f"out/demo-{NATIVE}.png")


@usually_on("tensorflow")
def test_segmentation(example):
    assert example.main()["iou"] > 0.85
    assert_is_picture("out/segmentation.png")

    # An image that is its own mask shows any move that the two do not share.
    _, mask = example.load_coins()
    batches = example.make_dataset(mask * 255, mask).as_numpy_iterator()
    images, masks = map(np.concatenate, zip(*batches, strict=True))
    assert masks.dtype == "uint8"
    assert_array_equal(images > 127, masks == 1)
    assert count_distinct(masks) > 0.95 * len(masks)


@usually_on("jax")
def test_volumes(example):
    errors = example.main()
    assert errors["model"] < 0.85 * errors["trilinear"]
    assert_is_picture("out/volumes.png")

    scan, _ = example.load_scans()
    zoom = np.divide((*example.FINE, 1), scan.shape)
    expected = ndimage.zoom(scan, zoom, order=1, mode="nearest", grid_mode=True)
    resized = to_numpy(example.resize(scan, example.FINE))
    assert_allclose(resized, expected, atol=1e-5 * scan.max())
    trimmed = Dataset.from_tensors(scan).repeat(20).map(example.RandomTrim())
    assert len({tuple(volume.shape) for volume in trimmed}) > 15


@usually_on("torch")
def test_signals(example):
    result = example.main()
    distinct = {name: count_distinct(x) for name, x in result["variants"].items()}
    assert distinct == {"tf.data": 64, "Grain": 64, "DataLoader": 64}
    assert result["after"] < 0.5 * result["before"]
    assert_is_picture("out/signals.png")


@usually_on("jax")
def test_distillation(example):
    result = example.main()
    assert result["before"] < 0.12  # A pipeline with a frozen teacher stays here.
    assert result["after"] > 0.85
    assert result["accuracy"] > 0.9


@usually_on("tensorflow")
def test_patch_encoder(example):
    assert example.main()["accuracy"] > 0.8
    _, h, w = example.PatchEmbedding()(keras.Input((48, 64, 1)))
    assert (type(h), h, w) == (int, 12, 16)


@usually_on("jax", "torch")
def test_text_classifier(example):
    result = example.main()
    assert result["accuracy"] > 0.8
    assert_array_equal(result["served"], result["native"])


def test_grain_resume(example):
    assert example.main() == {"exit_code": -9, "steps": 12, "is_exact": True}


@usually_on("jax")
@pytest.mark.filterwarnings("ignore:The workers of the `tf.data` service")
def test_scale_out(example, monkeypatch):
    servers = []

    class RecordedPopen(subprocess.Popen):
        def __init__(self, command, **kwargs):
            super().__init__(command, **kwargs)
            if example.SERVER in command:
                servers.append(self)

    monkeypatch.setattr(subprocess, "Popen", RecordedPopen)
    result = example.main()
    epochs, workers, images_per_pass = 2, 2, 21 * 64
    assert result["distinct"] == result["images"] == epochs * workers * images_per_pass
    assert result["accuracy"] > 0.92
    assert [server.poll() is not None for server in servers] == [True] * (1 + workers)

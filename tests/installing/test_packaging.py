"""The package installs, works outside the checkout, and knows its supported range."""

import configparser
import re
import shutil
import subprocess
import sys
import warnings
import zipfile

import keras
import pytest
import tensorflow as tf
from helpers import ROOT, run_python
from packaging.requirements import Requirement

import keras_tfdata_patch
from keras_tfdata_patch._install import TESTED, warn_if_untested

pytestmark = pytest.mark.once


@pytest.fixture
def source(tmp_path):
    """A copy of what a release is built from, so that the build leaves no trace."""
    copy, package = tmp_path / "source", "keras_tfdata_patch"
    shutil.copytree(ROOT / package, copy / package, ignore=lambda *_: ["__pycache__"])
    for name in ("LICENSE", "README.md", "pyproject.toml", "setup.cfg"):
        shutil.copy(ROOT / name, copy)
    return copy


def assert_installs_and_works(requirement, folder):
    site = folder / "site"
    install = ("-m", "uv", "pip", "install", "--python", sys.executable, "--no-deps")
    run_python(*install, "--target", site, requirement, cwd=folder)
    program = """
        import runpy, keras_tfdata_patch
        print(keras_tfdata_patch.__file__)
        runpy.run_module("keras_tfdata_patch", run_name="__main__")
    """
    output = run_python(program, cwd=folder, PYTHONPATH=str(site)).stdout
    assert output.startswith(str(site))
    assert "ok: pipelines follow weights" in output


def test_wheel(source, tmp_path):
    run_python("-m", "build", "--installer=uv", "--outdir", tmp_path, source)
    (wheel,) = tmp_path.glob(f"*-{keras_tfdata_patch.__version__}-py3-none-any.whl")
    assert "keras_tfdata_patch/py.typed" in zipfile.ZipFile(wheel).namelist()
    assert_installs_and_works(wheel, tmp_path)


@pytest.mark.slow
def test_git_url(source, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"]):
        subprocess.run(["git", *identity, *command], cwd=source, check=True)
    assert_installs_and_works(f"git+{source.as_uri()}", tmp_path)


@pytest.mark.parametrize(
    ("platform", "machine", "build"),
    [
        ("linux", "x86_64", "tensorflow-cpu"),
        ("win32", "AMD64", "tensorflow-cpu"),
        ("linux", "aarch64", "tensorflow"),
        ("darwin", "arm64", "tensorflow"),
    ],
)
def test_only_an_extra_brings_tensorflow(platform, machine, build):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")

    def names(lines):
        system = {"sys_platform": platform, "platform_machine": machine}
        wanted = map(Requirement, lines.strip().splitlines())
        return {r.name for r in wanted if not r.marker or r.marker.evaluate(system)}

    assert names(config["options"]["install_requires"]) == {"keras", "numpy"}
    for backend in ("jax", "torch"):
        extra = names(config["options.extras_require"][backend])
        assert extra == {backend, build, "numpy"}


@pytest.mark.parametrize("name", TESTED)
def test_supported_range_is_the_same_everywhere(name):
    oldest, newest = TESTED[name]

    def found(pattern, path):
        return set(re.findall(pattern, (ROOT / path).read_text(), re.I))

    requirement = rf"{name}(?:-cpu)?[>=]=(\d+\.\d+)"
    assert found(requirement, "setup.cfg") == {oldest}
    assert found(requirement, "tests/versions/oldest.txt") == {oldest}
    assert found(rf"{name} (\d\.\d+) to (\d\.\d+)", "README.md") == {(oldest, newest)}


@pytest.mark.parametrize(
    ("keras_version", "tf_version", "named"),
    [
        (f"{TESTED['Keras'][0]}.0", f"{TESTED['TensorFlow'][0]}.0", None),
        (f"{TESTED['Keras'][1]}.9", f"{TESTED['TensorFlow'][1]}.1rc0", None),
        ("3.100.0.dev1", TESTED["TensorFlow"][1], "Keras 3.100.0.dev1,"),
        (TESTED["Keras"][1], "2.9.0", "with TensorFlow 2.9.0,"),
        ("4.0.0", "3.0.0", "Keras 4.0.0 and TensorFlow 3.0.0,"),
    ],
)
def test_only_untested_releases_warn(keras_version, tf_version, named, monkeypatch):
    monkeypatch.setattr(keras, "__version__", keras_version)
    monkeypatch.setattr(tf, "__version__", tf_version)
    with warnings.catch_warnings(record=True, action="always") as seen:
        warn_if_untested()
    assert [named in str(x.message) for x in seen] == ([True] if named else [])


def test_newer_keras_gets_one_warning_at_the_import():
    program = """
        import importlib, warnings, keras
        keras.__version__ = "4.0.0"
        with warnings.catch_warnings(record=True, action="always") as seen:
            import keras_tfdata_patch
            importlib.reload(keras_tfdata_patch)
        print([(x.filename, "Keras 4.0.0" in str(x.message)) for x in seen])
    """
    assert run_python(program).stdout == "[('<string>', True)]\n"


def test_unsupported_backend_is_not_blamed_on_the_release():
    result = run_python(
        "import keras_tfdata_patch\n", check=False, KERAS_BACKEND="numpy"
    )
    message = result.stderr.splitlines()[-1]
    assert "the 'numpy' backend is not supported. Set `KERAS_BACKEND` to" in message
    assert "install" not in message.lower()

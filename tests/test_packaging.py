"""The package installs, and works outside the checkout."""

import configparser
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, run_python
from packaging.requirements import Requirement

import keras_tfdata_patch

pytestmark = [pytest.mark.once, pytest.mark.process]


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
        assert names(config["options.extras_require"][backend]) == {backend, build}

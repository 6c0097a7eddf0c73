"""A name that moves in Keras or TensorFlow takes down only the part that needs it."""

import shutil

import pages
import pytest
from helpers import ROOT, run_python

from keras_tfdata_patch._install import left_out, stepped_aside
from keras_tfdata_patch._parts import OPTIONAL

PROGRAM = """
import runpy, sys, warnings, keras, numpy as np, pytest, tensorflow as tf
from pkgutil import resolve_name as find
{change}
with warnings.catch_warnings(record=True) as caught:
    import keras_tfdata_patch as package
warned = [str(x.message) for x in caught if "keras_tfdata_patch" in str(x.message)]

def run(fn, x):
    return tf.data.Dataset.from_tensors(x).map(fn).get_single_element()

image = np.zeros((4, 4, 1), "float32")
assert run(lambda x: keras.layers.RandomFlip()(keras.ops.abs(x) + 2), image)[0, 0] == 2
{use}
"""
_TF = "tensorflow.python"
#: For each part, a name to take away, and what then holds.
CHANGES = {
    "_reinstall": ("keras.config.set_backend", ""),
    "_ragged": (
        "tf.raw_ops.RaggedTensorToVariant",
        """with pytest.raises(RuntimeError, match="ragged batch.*ToVariant"):
            run(keras.ops.softmax, tf.ragged.constant([[1.0], [2, 3]]))""",
    ),
    "_autograph": (
        f"find('{_TF}.autograph.operators.control_flow')._tf_while_stmt",
        "",
    ),
    "_fixes": (
        "keras.layers.Normalization",
        """with pytest.raises(RuntimeError, match="cannot move.*Normalization"):
            sample = dict(images=image, segmentation_masks=image)
            run(keras.layers.RandomFlip(), sample)""",
    ),
    "_outputs": (
        "keras.Operation.symbolic_call",
        """with pytest.raises(RuntimeError, match="symbolic_call"):
            package.compute_output_spec(abs, keras.Input((1,)))""",
    ),
    "_optimizer": (
        "find('tensorflow.compiler.tf2xla.ops.gen_xla_ops').xla_optimization_barrier",
        "assert run(package.jit_compile(lambda x: x + 1), 1) == 2",
    ),
    "_resume": ("keras.callbacks.BackupAndRestore._save_model", ""),
    "_graph_only": ("keras.layers.HashedCrossing", ""),
    "_export": (
        f"find('{_TF}.saved_model.save')._AugmentedGraphView",
        """with pytest.raises(RuntimeError, match="exported wrongly.*GraphView"):
            ids = keras.Input((), dtype="int64")
            keras.Model(ids, ids + 1).export("unwritten")""",
    ),
    "_loaders": (
        "find('keras.src.backend.common.symbolic_scope').in_symbolic_scope",
        """with pytest.raises(RuntimeError, match="DataLayer.*in_symbolic_scope"):
            type("Mine", (package.DataLayer,), {})()""",
    ),
    "_explain": (f"find('{_TF}.ops.gen_dataset_ops').interleave_dataset", ""),
    "_testing": ("", ""),
}


def run_after(change, use):
    return run_python(PROGRAM.format(change=change, use=use), KERAS_BACKEND="jax")


@pytest.mark.core
def test_nothing_steps_aside_on_a_supported_release():
    assert stepped_aside == left_out == {}


@pytest.mark.once
@pytest.mark.parametrize("part", [part.module for part in OPTIONAL])
def test_part_steps_aside_alone(part):
    name, use = CHANGES[part]
    # It uses no private name, so it is made to fail in another way.
    change = f"sys.modules['keras_tfdata_patch.{part}'] = None"
    check = f"""
{use}
(warning,) = warned
assert "`{part}`" in warning
with pytest.raises(SystemExit):
    runpy.run_module("keras_tfdata_patch", run_name="__main__")
"""
    status = run_after(change if part == "_testing" else f"del {name}", check).stdout
    assert f"\n{part}: The part" in status and status.count(": The part") == 1


@pytest.mark.once
def test_code_that_keras_has_changed_runs_and_takes_no_other_fix_with_it():
    change = """
def transform_images(self, images, transformation=None, training=True):
    return images[..., : self.height, : self.width, :] + 1000

keras.layers.CenterCrop.transform_images = transform_images
find("keras.src.backend.tensorflow.ops.numpy").isin = lambda *_, **__: tf.constant(7)
del find("keras.src.backend.tensorflow.ops.numpy").roll
"""
    use = """
(warning,) = warned
assert all(f"`{x}`" in warning for x in ("CenterCrop", "isin", "roll"))
assert run(keras.layers.CenterCrop(2, 2), image)[0, 0] == 1000
assert run(keras.layers.RandomCrop(8, 8), image).shape == (8, 8, 1)
assert run(lambda x: keras.ops.vstack([x, x]), [1, 2]).shape == (2, 2)
"""
    run_after(change, use)


def test_readme_runs_on_the_core_alone(tmp_path):
    optional = [name for x in OPTIONAL for name in (x.module, f"{x.module}.py")]
    copy = tmp_path / "keras_tfdata_patch"
    shutil.copytree(ROOT / copy.name, copy, ignore=shutil.ignore_patterns(*optional))
    example = pages.code_of((ROOT / "README.md").read_text())
    result = run_python(f"{example}\nprint(keras_tfdata_patch.__file__)", cwd=tmp_path)
    assert result.stdout.splitlines() == ["(16, 32, 32, 3)", str(copy / "__init__.py")]

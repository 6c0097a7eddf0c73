"""Importing the package, and what changes a process for good."""

import re

import keras
import pytest
from helpers import NATIVE, all_patches, run_python

pytestmark = pytest.mark.once

WORKS = """
import keras, tensorflow as tf
def check(keras):
    noisy = lambda x: keras.layers.Dense(1)(x[None, None]) + keras.random.normal(())
    dataset = tf.data.Dataset.from_tensors(1.0).repeat(2).map(noisy)
    assert len({x.item() for x in dataset.repeat(2).as_numpy_iterator()}) == 4
check(keras)
"""


def test_import_is_silent_and_idempotent_and_starts_no_runtime():
    result = run_python(
        """
import contextlib, importlib, io, sys, warnings
import keras, tensorflow as tf
from keras.backend import backend
from tensorflow.python.eager import context

output = io.StringIO()
with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
    with warnings.catch_warnings(action="error"):
        import keras_tfdata_patch
assert output.getvalue() == ""

# These are what takes a GPU.
assert not context.context()._initialized
assert "jax" not in sys.modules or not sys.modules["jax"]._src.xla_bridge._backends
assert "torch" not in sys.modules or not sys.modules["torch"].cuda.is_initialized()

call = keras.Layer.__call__
importlib.reload(keras_tfdata_patch)
for name in [name for name in sys.modules if name.startswith("keras_tfdata_patch")]:
    del sys.modules[name]
import keras_tfdata_patch
assert keras.Layer.__call__ is call
with keras_tfdata_patch.tensorflow_scope():
    print(backend())
keras.backend.clear_session()
"""
        + WORKS
    )
    assert result.stdout == "tensorflow\n"


@pytest.mark.once
def test_tensorflow_may_be_imported_first():
    program = "import tensorflow, keras_tfdata_patch" + WORKS + "print('done')"
    assert run_python(program).stdout == "done\n"


@pytest.mark.core
@pytest.mark.once
def test_set_backend_patches_the_new_keras():
    program = f"""
import keras_tfdata_patch
{WORKS}
keras.config.set_backend("tensorflow")
keras.config.set_backend("jax")
import keras
check(keras)
with keras_tfdata_patch.tensorflow_scope():
    print(keras.config.backend())
print(keras.config.backend())
"""
    assert run_python(program).stdout.split() == ["tensorflow", "jax"]


def test_debug_mode():
    program = f"""
import keras_tfdata_patch, tensorflow as tf
tf.data.experimental.enable_debug_mode()
{WORKS}
def eager(x):
    print(tf.executing_eagerly())
    return keras.layers.Rescaling(2)(keras.ops.sqrt(x))
print(float(next(iter(tf.data.Dataset.from_tensors(9.0).map(eager)))))
"""
    assert run_python(program).stdout.split()[-2:] == ["True", "6.0"]


@pytest.mark.once
@pytest.mark.parametrize(
    ("damage", "missing"),
    [
        ("sys.modules['tensorflow'] = None; import keras", "import of `tensorflow`"),
        ("import keras; del keras.Layer._maybe_build", "Layer._maybe_build"),
    ],
    ids=["no_tensorflow", "other_keras"],
)
def test_refusal_names_the_cause_and_leaves_keras_alone(damage, missing):
    program = f"""
import sys
{damage}
classes = keras.Layer, keras.Variable, keras.Model
before = [dict(vars(c)) for c in classes], keras.config.set_backend.__code__
try:
    import keras_tfdata_patch
except ImportError as error:
    print(error)
assert before == ([dict(vars(c)) for c in classes], keras.config.set_backend.__code__)
"""
    message = run_python(program, KERAS_BACKEND="jax").stdout
    assert missing in message
    assert f"Keras (version: {keras.__version__}) with TensorFlow (version" in message


def test_status_command():
    output = run_python("-m", "keras_tfdata_patch").stdout
    assert f"keras {keras.__version__}\n" in output
    assert f"backend: {NATIVE}\n" in output
    for patch in all_patches():
        line = rf" {re.escape(patch.name)}\b.*: {re.escape(patch.reason)}"
        assert bool(re.search(line, output)) == patch.needed
    assert output.count("  ok: ") == 5


@pytest.mark.once
def test_status_command_fails_when_a_patch_is_undone():
    program = """
import runpy, keras, keras_tfdata_patch
keras_tfdata_patch._weights.mirrors.Mirror.write = lambda *_: None
runpy.run_module("keras_tfdata_patch", run_name="__main__")
"""
    result = run_python(program, check=False, KERAS_BACKEND="jax")
    assert result.returncode == 1
    assert "FAILED: pipelines follow weights" in result.stdout

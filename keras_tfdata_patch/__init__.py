"""Runs Keras ops, layers and models inside `tf.data`, on any backend.

Importing this package installs the patch.

Example:

>>> dataset = tf.data.Dataset.range(3).map(lambda x: keras.ops.cast(x, "float32"))
>>> [float(x) for x in dataset]
[0.0, 1.0, 2.0]
"""

from keras_tfdata_patch import _install

__version__ = "0.3.0"

with _install.explaining_failure():
    from keras_tfdata_patch._core.scopes import native_scope, tensorflow_scope
    from keras_tfdata_patch._datasets.epochs import set_epoch
    from keras_tfdata_patch._explain import explain
    from keras_tfdata_patch._loaders.data_layer import DataLayer
    from keras_tfdata_patch._optimizer.jit import jit_compile
    from keras_tfdata_patch._testing import assert_matches_eager
    from keras_tfdata_patch._values.output_specs import compute_output_spec
    from keras_tfdata_patch._weights.mirrors import refresh_weights

    _install.install()

__all__ = [
    "DataLayer",
    "assert_matches_eager",
    "compute_output_spec",
    "explain",
    "jit_compile",
    "native_scope",
    "refresh_weights",
    "set_epoch",
    "tensorflow_scope",
]

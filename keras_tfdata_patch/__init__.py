"""Runs Keras ops, layers and models inside `tf.data`, on any backend.

Importing this package installs the patch.

Example:

>>> dataset = tf.data.Dataset.range(3).map(lambda x: keras.ops.cast(x, "float32"))
>>> [float(x) for x in dataset]
[0.0, 1.0, 2.0]
"""

from keras_tfdata_patch import _install

__version__ = "0.1.0"

with _install.explaining_failure():
    from keras_tfdata_patch._scope import native_scope, tensorflow_scope

    _install.install()

__all__ = [
    "native_scope",
    "tensorflow_scope",
]

"""Runs Keras ops, layers and models inside `tf.data`, on any backend.

Importing this package installs the patch.

Example:

>>> dataset = tf.data.Dataset.range(3).map(lambda x: keras.ops.cast(x, "float32"))
>>> [float(x) for x in dataset]
[0.0, 1.0, 2.0]
"""

import sys
from typing import TYPE_CHECKING

__version__ = "0.4.0"

# If our modules were dropped from `sys.modules`, take them back from Keras: a second
# copy would patch the first one's patches.
sys.modules.update(getattr(sys.modules.get("keras"), "_tfdata_patch_modules", {}))

from keras_tfdata_patch._install import explaining_failure, install  # noqa: E402

with explaining_failure():
    from keras_tfdata_patch._datasets.epochs import set_epoch
    from keras_tfdata_patch._dispatch.scopes import native_scope, tensorflow_scope
    from keras_tfdata_patch._weights.mirrors import refresh_weights

    globals().update(install())
del explaining_failure, install

if TYPE_CHECKING:  # `install` gives these, or stand-ins that raise.
    from keras_tfdata_patch._explain import explain
    from keras_tfdata_patch._loaders import DataLayer, Transform
    from keras_tfdata_patch._optimizer import jit_compile
    from keras_tfdata_patch._outputs import compute_output_spec
    from keras_tfdata_patch._testing import assert_matches_eager

__all__ = [
    "DataLayer",
    "Transform",
    "assert_matches_eager",
    "compute_output_spec",
    "explain",
    "jit_compile",
    "native_scope",
    "refresh_weights",
    "set_epoch",
    "tensorflow_scope",
]

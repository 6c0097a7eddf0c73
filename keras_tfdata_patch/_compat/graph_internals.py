"""The private parts of TensorFlow that the optimiser needs."""

from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl.api import autograph_artifact, tf_convert
from tensorflow.python.framework.tensor_util import try_evaluate_constant

from keras_tfdata_patch._compat.attributes import require_attributes

__all__ = ["ag_ctx", "autograph_artifact", "tf_convert", "try_evaluate_constant"]

require_attributes(
    {
        "tensorflow:Graph": "_create_op_internal",
        "tensorflow:Operation": "_is_stateful _update_input",
        "tensorflow.python.data.ops.batch_op:_BatchDataset": "_batch_size",
    }
)

"""Takes ragged batches through Keras's ops and layers."""

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._dispatch import hooks
from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._ragged import layers, ops

require_attributes(
    {"tensorflow:raw_ops": "RaggedTensorFromVariant RaggedTensorToVariant"}
)

PATCHES = (
    Patch(
        *hooks.IS_BEYOND_NATIVE,
        ops.is_ragged_size,
        reason="A draw that is given the shape of a ragged batch must be ragged.",
    ),
    Patch(
        *hooks.CALL_OP,
        ops.call_op,
        reason="Most ops refuse a ragged batch, and some mix its rows.",
    ),
    Patch(
        *hooks.CALL_LAYER,
        layers.call_layer,
        reason="Most of Keras's layers refuse a ragged batch.",
    ),
)

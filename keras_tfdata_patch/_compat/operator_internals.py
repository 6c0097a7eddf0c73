"""The private parts of TensorFlow that operators and indexing need."""

from tensorflow.python.framework import ops

from keras_tfdata_patch._compat.attributes import require_attributes

require_attributes(
    {
        ops.__name__: (
            "_numpy_style_slicing is_auto_dtype_conversion_enabled "
            "is_numpy_style_type_promotion"
        )
    }
)


def slices_like_numpy() -> bool:
    """Whether `tf.experimental.numpy.experimental_enable_numpy_behavior` is on."""
    return bool(ops._numpy_style_slicing)


def promotes_by_itself() -> bool:
    """Whether that switch has given the operators rules of promotion."""
    return bool(
        ops.is_numpy_style_type_promotion() or ops.is_auto_dtype_conversion_enabled()
    )

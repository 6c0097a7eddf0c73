"""The private parts of Keras and TensorFlow that loaders need."""

from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._patching import resolve

in_symbolic_scope = resolve("keras.src.backend.common.symbolic_scope:in_symbolic_scope")
#: Unlike `tf.nest`, it takes a list for one tensor, as `tf.data` does.
nest = resolve("tensorflow.python.data.util.nest")
NoneTensorSpec = resolve("tensorflow.python.framework.none_tensor:NoneTensorSpec")
execute = resolve("tensorflow.python.eager.execute:execute")
eager_context = resolve("tensorflow.python.eager.context:context")
require_attributes(
    {
        "keras:Layer": "_check_super_called",
        "keras:Layer.get_config": "_is_default",
        "tensorflow.python.framework.ops:EagerTensor": "_numpy",
    }
)

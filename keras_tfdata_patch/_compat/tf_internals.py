"""The private parts of TensorFlow that the core needs."""

from tensorflow.core.framework.dataset_metadata_pb2 import Metadata
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.function.trace_type import from_value as type_of
from tensorflow.python.autograph.core.config_lib import DoNotConvert
from tensorflow.python.data.ops import debug_mode
from tensorflow.python.data.ops.dataset_ops import UnaryDataset
from tensorflow.python.data.ops.dataset_ops import _VariantDataset as VariantDataset
from tensorflow.python.data.ops.structured_function import (
    StructuredFunctionWrapper as Wrapper,
)
from tensorflow.python.data.util import structure
from tensorflow.python.eager.context import context, global_seed
from tensorflow.python.eager.polymorphic_function.concrete_function import (
    ConcreteFunction,
)
from tensorflow.python.framework import ops
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops.control_flow_v2_func_graphs import (
    CondBranchFuncGraph,
    ControlFlowFuncGraph,
)
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.save_context import in_save_context

from keras_tfdata_patch._compat.attributes import require_attributes

_DATA = "tensorflow.python.data.ops"
WRAPPER = f"{_DATA}.structured_function:StructuredFunctionWrapper"
ITERATORS = (
    f"{_DATA}.iterator_ops:OwnedIterator",
    f"{_DATA}.multi_device_iterator_ops:OwnedMultiDeviceIterator",
)
ITERATOR_SPECS = (
    "tensorflow.data:IteratorSpec",
    f"{_DATA}.multi_device_iterator_ops:MultiDeviceIteratorSpec",
)

require_attributes(
    {
        "tensorflow:Graph": "_device_function_stack _functions _variable_creator_stack",
        "tensorflow.python.framework.func_graph:FuncGraph": (
            "_weak_variables function_captures outer_graph structured_input_signature"
        ),
        "tensorflow.core.function.capture.capture_container:FunctionCaptures": (
            "add_or_replace by_ref_external by_ref_internal by_val_internal"
        ),
        f"{ConcreteFunction.__module__}:ConcreteFunction": (
            "_attrs _call_flat from_func_graph"
        ),
        "tensorflow.python.eager.polymorphic_function.atomic_function:"
        "AtomicFunction": "cached_definition",
        f"{_DATA}.dataset_ops:UnaryDataset": "_input_dataset _variant_tensor",
        f"{_DATA}.group_by_window_op:_GroupByWindowDataset": (
            "_key_func _reduce_func _window_size_func"
        ),
        WRAPPER: "_func _function _input_structure",
        ITERATORS[0]: "_iterator_resource",
        ITERATORS[1]: "_multi_device_iterator_resource",
        "tensorflow.python.eager.context:Context": "_rng",
        ops.__name__: (
            "_numpy_style_slicing is_auto_dtype_conversion_enabled "
            "is_numpy_style_type_promotion"
        ),
        f"{_DATA}.debug_mode": "DEBUG_MODE",
        "tensorflow.python.data.util.structure": (
            "from_compatible_tensor_list to_tensor_list"
        ),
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


def last_seeding() -> object:
    """Returns an object that each call of `tf.random.set_seed` replaces."""
    return context()._rng

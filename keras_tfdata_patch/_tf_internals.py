"""The private parts of TensorFlow that we use. No other module imports them."""

from tensorflow.core.framework.dataset_metadata_pb2 import Metadata
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.core.config_lib import DoNotConvert
from tensorflow.python.autograph.impl.api import autograph_artifact
from tensorflow.python.data.ops import debug_mode
from tensorflow.python.data.ops.dataset_ops import UnaryDataset
from tensorflow.python.data.ops.dataset_ops import _VariantDataset as VariantDataset
from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
from tensorflow.python.data.util import structure
from tensorflow.python.eager.polymorphic_function.concrete_function import (
    ConcreteFunction,
)
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.control_flow_v2_func_graphs import (
    CondBranchFuncGraph,
    ControlFlowFuncGraph,
)
from tensorflow.python.ops.numpy_ops.np_array_ops import _getitem as numpy_getitem
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.save_context import in_save_context

__all__ = [
    "ConcreteFunction",
    "CondBranchFuncGraph",
    "ControlFlowFuncGraph",
    "DoNotConvert",
    "GraphDef",
    "Metadata",
    "ResourceVariable",
    "StructuredFunctionWrapper",
    "UnaryDataset",
    "VariantDataset",
    "ag_ctx",
    "autograph_artifact",
    "debug_mode",
    "in_save_context",
    "numpy_getitem",
    "structure",
    "try_evaluate_constant",
]

"""The private parts of TensorFlow that the optimiser needs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops.gen_xla_ops import (
    xla_optimization_barrier as optimization_barrier,
)
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl.api import autograph_artifact, tf_convert
from tensorflow.python.data.ops import debug_mode
from tensorflow.python.eager.context import context as eager_context
from tensorflow.python.framework.tensor_util import try_evaluate_constant
from tensorflow.python.ops.cond_v2 import get_func_graphs as branch_graphs

from keras_tfdata_patch._compat.attributes import require_attributes

require_attributes(
    {
        "tensorflow:Graph": "_create_op_internal _get_function",
        "tensorflow:Operation": "_is_stateful _update_input",
        "tensorflow.python.data.ops.batch_op:_BatchDataset": "_batch_size _inputs",
        "tensorflow.python.eager.context:Context": (
            "ensure_initialized get_compiler_ir"
        ),
        "tensorflow.python.eager.polymorphic_function.atomic_function:"
        "AtomicFunction": "cached_definition graph",
    }
)


def add_op(
    op_type: str, inputs: Sequence[tf.Tensor], attrs: dict[str, AttrValue]
) -> list[tf.Tensor]:
    """Adds an op to the current graph, and returns its outputs."""
    graph = tf.compat.v1.get_default_graph()
    return list(graph._create_op_internal(op_type, list(inputs), attrs=attrs).outputs)


def attributes(op: tf.Operation) -> dict[str, AttrValue]:
    """Those that say what the op computes, without TensorFlow's notes on it."""
    return {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}


def names_a_function(attrs: dict[str, AttrValue]) -> bool:
    return any(attr.HasField("func") or attr.list.func for attr in attrs.values())


def is_stateful(op: tf.Operation) -> bool:
    return op._is_stateful


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    op._update_input(position, tensor)


def _callee(op: tf.Operation) -> Any:
    graph, name = op.graph, op.get_attr("f").name
    while (function := graph._get_function(name)) is None and graph.building_function:
        graph = graph.outer_graph
    return function


def is_inlined(op: tf.Operation) -> bool:
    """Whether `op` calls a function whose body TensorFlow will put in its place."""
    if op.type not in ("PartitionedCall", "StatefulPartitionedCall"):
        return False
    function = _callee(op)
    marks = {} if function is None else function.cached_definition.attr
    return not any(x in marks and marks[x].b for x in ("_XlaMustCompile", "_noinline"))


def inlined_graph(op: tf.Operation) -> tf.Graph | None:
    function = _callee(op) if is_inlined(op) else None
    return None if function is None else function.graph


def batch_size_before(dataset: tf.data.Dataset | None) -> int | None:
    """The size given to the nearest `batch` on the way to `dataset`."""
    level = [] if dataset is None else [dataset]
    while level:
        for each in level:
            if (size := getattr(each, "_batch_size", None)) is not None:
                size = tf.get_static_value(size)
                return None if size is None else int(size)
        level = list({id(x): x for each in level for x in each._inputs()}.values())
    return None


def lower_to_hlo(function: Any, specs: Sequence[tf.TensorSpec]) -> None:
    """Raises if XLA cannot take a concrete function on the CPU.

    `experimental_get_compiler_ir` would draw a random number to find a device.
    """
    context = eager_context()
    context.ensure_initialized()
    with tf.init_scope(), tf.device("CPU:0"):
        cpu = tf.constant(0).device  # On a worker of a cluster, it is not "localhost".
    context.get_compiler_ir(
        device_name=cpu,
        platform_name=None,
        function_name=function.name,
        flat_args=list(specs),
        captured_inputs=[],
        stage="hlo_serialized",
    )

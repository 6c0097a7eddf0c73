"""Splits a model into a front that only a graph can run, and the rest."""

import dataclasses
from typing import Any

import keras

from keras_tfdata_patch._aliases import Layer, Model, Nest
from keras_tfdata_patch._graph_only.internals import HAS_SPARSE_TENSORS
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function

#: They are TensorFlow's tables and hashes on every backend.
_GRAPH_ONLY = (
    keras.layers.HashedCrossing,
    keras.layers.Hashing,
    keras.layers.IntegerLookup,
    keras.layers.StringLookup,
    keras.layers.TextVectorization,
)


@dataclasses.dataclass(frozen=True)
class Split:
    """Two models that share the layers of one. Keras does not look into this class."""

    front: Model
    back: Model
    #: The outputs of the whole model. A `Sequential` gets new ones if it is changed.
    outputs: list[Any]


def has_graph_only_layer(layer: Layer) -> bool:
    return any(isinstance(x, _GRAPH_ONLY) for x in layer._flatten_layers())


def needs_split(model: Model, inputs: list[Any]) -> bool:
    """Whether the backend would refuse `inputs`, or cut them before a lookup."""
    dtypes = {keras.backend.standardize_dtype(x.dtype) for x in inputs}
    cuts_ids = native.truncates_64_bits and not dtypes.isdisjoint({"int64", "uint64"})
    return "string" in dtypes or (cuts_ids and has_graph_only_layer(model))


def _is_beyond_native(tensor: keras.KerasTensor) -> bool:
    lacks_sparse = tensor.sparse and not HAS_SPARSE_TENSORS
    return bool(tensor.dtype == "string" or tensor.ragged or lacks_sparse)


def _inlined(operation: Any) -> Function:
    """Returns `operation`, or for a model that may have to be split, its layers."""
    graph = getattr(operation, "_functional", operation)

    def call(inputs: Nest, *args: Any, **kwargs: Any) -> Nest:
        is_split = any(map(_is_beyond_native, keras.tree.flatten(inputs)))
        if not (is_split or has_graph_only_layer(operation)):
            return operation(inputs, *args, **kwargs)
        if isinstance(operation, keras.Sequential):
            for layer in operation.layers:
                inputs = _inlined(layer)(inputs)
            return inputs
        outputs = graph._run_through_graph(inputs, _inlined)
        return (
            outputs[0] if isinstance(outputs, list) and len(outputs) == 1 else outputs
        )

    is_graph = isinstance(operation, keras.Sequential) or isinstance(
        graph, keras.Function
    )
    return call if is_graph and isinstance(operation, keras.Layer) else operation


def _copy(output: Any) -> Any:
    is_tensor = isinstance(output, keras.KerasTensor)
    return keras.layers.Identity()(output) if is_tensor else output


def split(model: Model) -> Split:
    """Returns the split of a Functional or Sequential model, which keeps it."""
    known: Split | None = model.__dict__.get("_tfdata_split")
    if known and known.outputs is model.outputs:
        return known
    inputs = getattr(model, "_functional", model)._inputs_struct
    # The back needs a layer, even if the front gives the model's outputs.
    outputs = keras.tree.map_structure(_copy, _inlined(model)(inputs))
    levels = keras.Function(inputs, outputs)._nodes_by_depth
    nodes = [node for depth in sorted(levels) for node in levels[depth]]
    in_front = {id(x) for x in keras.tree.flatten(inputs)}
    needed: set[int] = set()
    between: dict[int, keras.KerasTensor] = {}
    for node in nodes:  # From the outputs to the inputs.
        if (
            isinstance(node.operation, _GRAPH_ONLY)
            or any(map(_is_beyond_native, node.input_tensors))
            or not needed.isdisjoint(map(id, node.outputs))
        ):
            needed.update(map(id, node.input_tensors))
            in_front.update(map(id, node.outputs))
        else:
            between |= {id(x): x for x in node.input_tensors}
    between |= {id(x): x for x in keras.tree.flatten(outputs)}
    cut = [tensor for key, tensor in between.items() if key in in_front]
    front, back = keras.Model(inputs, cut), keras.Model(cut, outputs)
    # The whole model checks no shape there, and Keras infers some with the wrong rank.
    back.input_spec, back._adjust_input_rank = None, list
    model.__dict__["_tfdata_split"] = known = Split(front, back, model.outputs)
    return known

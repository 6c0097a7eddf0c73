"""Asks TensorFlow for the shapes of a node's outputs, and for small constants."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import internals
from keras_tfdata_patch._optimizer.ir import Array, Attributes, Node, Value

_LARGEST_CONSTANT = 2**12
#: TensorFlow looks through these for the sizes that are known in a shape.
_MOVE_SIZES = ("Cast", "ConcatV2", "Identity", "Pack", "Shape", "StridedSlice")


def fingerprint(attrs: Attributes) -> Hashable:
    return tuple(
        (name, attrs[name].SerializeToString(deterministic=True))
        for name in sorted(attrs)
    )


def kind(value: Value) -> Hashable:
    return value.dtype.name, None if value.shape.rank is None else tuple(value.shape)


def describe(value: Value) -> Hashable:
    """Returns a key that is equal for two values of which the same is known."""
    if value.constant is not None:
        return kind(value), value.constant.tobytes()
    return kind(value), None if value.stand_in is None else value.stand_in.name


def _is_small(value: Value) -> bool:
    is_number = value.dtype.is_numeric or value.dtype.is_bool
    return is_number and value.size is not None and value.size <= _LARGEST_CONSTANT


class Inference:
    """Remembers its answers, because augmentations repeat themselves."""

    def __init__(self) -> None:
        self._scratch = tf.Graph()
        self._inputs: dict[Hashable, Tensor] = {}
        self._answers: dict[Hashable, list[Value]] = {}

    def outputs(
        self, node: Node, known: Callable[[Value], Value] = lambda value: value
    ) -> list[Value]:
        """What follows from the inputs of `node`. Raises `ValueError` if they clash."""
        if node.branches:
            sides = zip(*(map(known, b.outputs) for b in node.branches), strict=True)
            return list(map(_any_of, sides))
        inputs = list(map(known, node.inputs))
        key = node.type, fingerprint(node.attrs), *map(describe, inputs)
        if key not in self._answers:
            with self._scratch.as_default():
                tensors = [self._stand_in(value) for value in inputs]
                results = internals.add_op(node.type, tensors, node.attrs)
            is_known = all(value.constant is not None for value in inputs)
            self._answers[key] = [self._answer(x, is_known) for x in results]
        return [dataclasses.replace(value) for value in self._answers[key]]

    def refine(self, node: Node) -> None:
        """Adds to what is known of the outputs of `node`, making them if need be."""
        if node.outputs and not self._may_learn(node):
            return
        answers = self.outputs(node)
        node.outputs = node.outputs or answers
        for value, answer in zip(node.outputs, answers, strict=True):
            value.shape, value.node = value.shape.merge_with(answer.shape), node
            value.constant, value.stand_in = answer.constant, answer.stand_in

    @staticmethod
    def _may_learn(node: Node) -> bool:
        if any(value.size is None for value in node.outputs):
            return True
        return all(x.constant is None and _is_small(x) for x in node.outputs) and (
            node.type in ("Rank", "Shape", "Size")
            or all(value.constant is not None for value in node.inputs)
        )

    def _stand_in(self, value: Value) -> Tensor:
        if value.stand_in is not None:
            return value.stand_in
        key = describe(value)
        if key not in self._inputs:
            self._inputs[key] = (
                tf.raw_ops.Placeholder(dtype=value.dtype, shape=value.shape)
                if value.constant is None
                else tf.constant(value.constant, value.dtype)
            )
        return self._inputs[key]

    @staticmethod
    def _answer(tensor: Tensor, inputs_are_known: bool) -> Value:
        value = Value(tensor.dtype, tensor.shape)
        constant: Array | None = None
        if _is_small(value) and tensor.op.type in ("Const", "Rank", "Shape", "Size"):
            constant = tf.get_static_value(tensor)
        elif _is_small(value) and inputs_are_known:
            constant = internals.try_evaluate_constant(tensor)
        if constant is not None:
            value.constant = np.asarray(constant, value.dtype.as_numpy_dtype)
        elif tensor.op.type in _MOVE_SIZES and _is_small(value):
            value.stand_in = tensor if value.dtype.is_integer else None
        return value


def _any_of(values: Sequence[Value]) -> Value:
    shapes = (value.shape for value in values)
    shape = functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)
    return Value(values[0].dtype, shape)

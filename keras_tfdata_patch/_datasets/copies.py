"""Follows weights through the stages that work from a copy of them.

A snapshot is named after the weights that it was made with, and the workers of the
service have those that they were sent. So after a change, a new iterator takes
another snapshot, or sends the dataset again. One that is running raises.
"""

import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._datasets.stages import Stage
from keras_tfdata_patch._native import host_copies
from keras_tfdata_patch._weights import captures
from keras_tfdata_patch._weights.following import Dependency
from keras_tfdata_patch._weights.mirrors import AttributeMirror, Mirror

_WRITES = re.compile(r"Assign\w*VariableOp|Resource(Scatter|Strided)\w+|Rng\w+")


def own_variables(stage: Stage) -> list[Any]:
    """The TensorFlow variables that the functions of `stage` read without a mirror."""
    captured = {id(x) for x in stage.tensors if captures.origin_of(x) is None}
    return [
        variable
        for function in stage.functions
        for reference in function.graph._weak_variables
        if (variable := reference()) is not None and id(variable.handle) in captured
    ]


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (tf.is_tensor(old) and host_copies.are_same(old, new))


class _Copied(Dependency):
    """All that the functions of a dataset read, as it was when it was last copied."""

    name = "weights that were sent to another device with the dataset"
    waits_for_epoch = True

    def __init__(self, stage: Stage) -> None:
        self.parts = stage.contents.dependencies
        # A variable that the pipeline writes is its own state, and no weight.
        self.variables = [
            variable
            for each in stage.upstream()
            if (variables := own_variables(each))
            if not any(_WRITES.fullmatch(node.op) for node in each.own_nodes())
            for variable in variables
        ]
        for part in self.parts:
            part.refresh()
        self.value, self.replacements = self._values(), {}

    def _copy(self, changed: str) -> dict[int, Tensor]:
        """Returns what a new iterator takes in place of each input, by its `id`."""
        return {}

    def _values(self) -> list[Any]:
        with tf.init_scope():
            return [x.value for x in self.parts] + [x.value() for x in self.variables]

    def refresh(self) -> None:
        values = self._values()
        rows = zip([*self.parts, *self.variables], self.value, values, strict=True)
        for dependency, old, new in rows:
            if not _is_same(old, new):
                with tf.init_scope():
                    self.replacements, self.value = self._copy(dependency.name), values
                return
        self.value[:] = values  # So that equal values are compared only once.


class _Snapshot(_Copied):
    name = "a `snapshot` of what its weights made"

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self.replacements = self._copy()

    def _copy(self, changed: str = "") -> dict[int, Tensor]:
        """Inputs that never change, since other threads go on writing the files."""
        replacements = {}
        dependencies = [*self.parts, *self.variables]
        for dependency, value in zip(dependencies, self._values(), strict=True):
            if isinstance(dependency, AttributeMirror):
                replacements[id(dependency.input.packed)] = captures.as_input(
                    value, None
                )
            elif isinstance(dependency, Mirror | tf.Variable):
                replacements[id(dependency.handle)] = captures.new_variable(
                    value
                ).handle
        return replacements


class _Sent(_Copied):
    name = "the weights that the workers of the service were sent"

    def __init__(self, stage: Stage, send: Callable[[], Tensor], key: int) -> None:
        super().__init__(stage)
        self._send, self._key = send, key
        #: Other readers know the dataset or the job by a name.
        self.is_named = False

    def _copy(self, changed: str) -> dict[int, Tensor]:
        if self.is_named:
            raise RuntimeError(
                f"'{changed}' has changed since this dataset was sent to the `tf.data` "
                "service, and with a `job_name` or a `dataset_id` it cannot be sent "
                "again. Call `distribute` with a new name, or read the weights in a "
                "`map` after it."
            )
        return {self._key: self._send()}


def send(stage: Stage, register: Callable[[], Any], is_named: bool) -> Any:
    """Registers a dataset with the service, and again when its weights have changed."""
    dataset_id = register()
    if tf.is_tensor(dataset_id) and tf.executing_eagerly():
        sent = _Sent(stage, register, id(dataset_id))
        if sent.parts or sent.variables:
            sent.is_named = is_named
            captures.set_origin(dataset_id, sent)
    return dataset_id


def note(stage: Stage) -> None:
    """Takes a stage that has just been recorded."""
    kinds = {"snapshot_dataset_v2": _Snapshot, "dataset_to_graph_v2": _Copied}
    if stage.name in kinds and stage.inputs:
        copied = kinds[stage.name](stage.inputs[0])
        if any(value is not None for value in copied.value):
            stage.leaves.append(copied)
            stage.varies = stage.is_ours = True
    for leaf in stage.leaves:
        if isinstance(leaf, _Sent) and "job_name" in stage.arguments:
            leaf.is_named |= bool(stage.arguments["job_name"] != "")

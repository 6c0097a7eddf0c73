"""A hash of a pipeline, by which a snapshot is found again.

TensorFlow's own gives other numbers from call to call once a pipeline has several
functions, and the optimiser makes many of one.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor

#: Attributes that hold counters of the process.
_NAMES = ("container", "debug_name", "metadata", "shared_name")
#: As for TensorFlow, a snapshot serves whatever the seed of a shuffle.
_SEEDS = slice(2, 4)


def fingerprint(variant: Tensor) -> int:
    serialized = tf.raw_ops.DatasetToGraphV2(
        input_dataset=variant,
        external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
    )
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    digest = _Hasher(graph).of_nodes(graph.node, [], [])
    return int.from_bytes(digest[:8], "little")


class _Hasher:
    """Takes places for the names of ops, and hashes for the names of functions."""

    def __init__(self, graph: Any) -> None:
        self._functions = {f.signature.name: f for f in graph.library.function}
        self._digests: dict[str, bytes] = {}

    def of_nodes(
        self, nodes: Sequence[Any], arguments: list[str], results: list[str]
    ) -> bytes:
        places = {x: n for n, x in enumerate(arguments + [x.name for x in nodes])}
        seeds = {x for n in nodes if "Shuffle" in n.op for x in n.input[_SEEDS]}

        def place(tensor: str) -> tuple[bool, int, str]:
            name, _, output = tensor.removeprefix("^").partition(":")
            return tensor.startswith("^"), places[name], output

        digest = hashlib.blake2b(repr([*map(place, results)]).encode())
        for node in nodes:
            inputs = [*map(place, node.input)]
            inputs = [x for x in inputs if not x[0]] + sorted(x for x in inputs if x[0])
            digest.update(repr((node.op, inputs)).encode())
            if node.name not in seeds:
                for name in sorted(node.attr):
                    if name not in _NAMES and not name.startswith("_"):
                        digest.update(
                            name.encode() + self._of_attribute(node.attr[name])
                        )
        return digest.digest()

    def _of_attribute(self, value: Any) -> bytes:
        if value.tensor.dtype == tf.resource:
            return b""
        functions = [value.func] if value.HasField("func") else value.list.func
        return b"".join(self._of_function(f.name) for f in functions) or (
            value.SerializeToString(deterministic=True)
        )

    def _of_function(self, name: str) -> bytes:
        if name not in self._digests:
            function = self._functions[name]
            self._digests[name] = self.of_nodes(
                function.node_def,
                [argument.name for argument in function.signature.input_arg],
                [function.ret[result.name] for result in function.signature.output_arg],
            )
        return self._digests[name]

"""Reads and sets the position of a stream's random source.

TensorFlow has no op for either. But the checkpoint of any iterator over the
source holds the position, and restoring the checkpoint sets it.
"""

import functools
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat.dataset_internals import OptionsProto, TensorProto
from keras_tfdata_patch._core.aliases import Tensor
from keras_tfdata_patch._datasets import streams

_KEY = b"epoch_num_random_samples"
#: How far each pass over a stream moves the position.
PER_PASS = 2
# The tag that makes the bytes of one encoded variant a `TensorProto.variant_val`.
_VARIANT_FIELD = b"\x7a"


def parts_of(state: Tensor) -> list[Any]:
    """The records in an iterator's checkpoint. Each `metadata` names its values."""
    tensors = (tf.io.serialize_tensor(part).numpy() for part in tf.unstack(state))
    contents = (TensorProto.FromString(tensor).tensor_content for tensor in tensors)
    return [TensorProto.FromString(_VARIANT_FIELD + x).variant_val[0] for x in contents]


def _find(parts: list[Any]) -> tuple[Any, list[int], int]:
    """The record with the position, its values, and the position's place in them."""
    (part,) = (part for part in parts if _KEY in part.metadata)
    _, *names = part.metadata.split(b"@@")
    values = tf.raw_ops.UncompressElement(
        compressed=tf.io.parse_tensor(part.tensors[0].SerializeToString(), tf.variant),
        output_types=[tf.int64] * len(names),
        output_shapes=[[]] * len(names),
    )
    place = next((i for i, name in enumerate(names) if _KEY in name), 0)
    return part, list(map(int, values)), place


def _iterator_over(source: Tensor) -> Tensor:
    options = OptionsProto(
        autotune_options={"enabled": False},
        optimization_options={"apply_default_optimizations": False},
    )
    plain = tf.raw_ops.OptionsDataset(
        input_dataset=source,
        serialized_options=options.SerializeToString(),
        **streams.INT64_SCALARS,
    )
    iterator = tf.raw_ops.AnonymousIteratorV3(**streams.INT64_SCALARS)
    tf.raw_ops.MakeIterator(dataset=plain, iterator=iterator)
    return iterator


def _saved(iterator: Tensor) -> list[Any]:
    return parts_of(tf.raw_ops.SerializeIterator(resource_handle=iterator))


@functools.cache
def _template() -> tuple[list[Any], Any, list[int], int]:
    parts = _saved(_iterator_over(streams.random_source(0)))
    part, values, place = _find(parts)
    return [other for other in parts if other is not part], part, values, place


@functools.lru_cache(maxsize=8)
def _state_at(position: int) -> Tensor:
    others, part, values, place = _template()
    state = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=others)
    state.variant_val.add(
        type_name=part.type_name,
        metadata=part.metadata,
        tensors=[
            tf.make_tensor_proto(position if i == place else value, tf.int64)
            for i, value in enumerate(values)
        ],
    )
    state.tensor_shape.dim.add(size=len(state.variant_val))
    return tf.io.parse_tensor(state.SerializeToString(), tf.variant)


class Position:
    """How many numbers one random source has used to seed its passes."""

    def __init__(self, source: Tensor) -> None:
        self._iterator = _iterator_over(source)

    def get(self) -> int:
        _, values, place = _find(_saved(self._iterator))
        return values[place]

    def set(self, position: int) -> None:
        """It takes time in proportion to `position`."""
        tf.raw_ops.DeserializeIterator(
            resource_handle=self._iterator, serialized=_state_at(position)
        )

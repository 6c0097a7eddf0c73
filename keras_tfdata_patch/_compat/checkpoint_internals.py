"""What an iterator's checkpoint holds inside, which TensorFlow does not document.

Each function raises `UnknownInternalsError` if it finds anything else.
"""

import re
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.tensor_pb2 import TensorProto

from keras_tfdata_patch._compat.dataset_internals import UnknownInternalsError

#: How far each pass over a random source, or a shuffle, moves its position.
PER_PASS = 2
_POSITION = b"epoch_num_random_samples"
_RECORD_TYPE = "tensorflow::Iterator"
_SEPARATOR = b"@@"
# The tag that makes the bytes of one encoded variant a `TensorProto.variant_val`.
_VARIANT_FIELD = b"\x7a"


def _records(state: tf.Tensor) -> list[Any]:
    """Each `metadata` holds the name of a stage's iterator, then of its values."""
    records = []
    for variant in tf.unstack(state):
        encoded = TensorProto.FromString(tf.io.serialize_tensor(variant).numpy())
        found = TensorProto.FromString(_VARIANT_FIELD + encoded.tensor_content)
        if [record.type_name for record in found.variant_val] != [_RECORD_TYPE]:
            raise UnknownInternalsError("the records of an iterator's checkpoint")
        records += found.variant_val
    return records


def _names(record: Any) -> list[bytes]:
    return record.metadata.split(_SEPARATOR)[1:]


def _integers(record: Any) -> list[int]:
    count = len(_names(record))
    try:
        values = tf.raw_ops.UncompressElement(
            compressed=tf.io.parse_tensor(
                record.tensors[0].SerializeToString(), tf.variant
            ),
            output_types=[tf.int64] * count,
            output_shapes=[[]] * count,
        )
    except tf.errors.OpError as error:
        raise UnknownInternalsError("the values in a checkpoint") from error
    return list(map(int, values))


class SourceState:
    """The checkpoint of an iterator over `RandomDatasetV2`."""

    def __init__(self, state: tf.Tensor) -> None:
        records = _records(state)
        found = [record for record in records if _POSITION in record.metadata]
        names = _names(found[0]) if len(found) == 1 else []
        places = [i for i, name in enumerate(names) if name.endswith(_POSITION)]
        if len(places) != 1 or len(found[0].tensors) != 1:
            raise UnknownInternalsError("the checkpoint of `Dataset.random`")
        (self._record,), (self._place,) = found, places
        self._others = [record for record in records if record is not self._record]
        self._values = _integers(self._record)
        self.position = self._values[self._place]

    def moved_to(self, position: int) -> tf.Tensor:
        values = list(self._values)
        values[self._place] = position
        state = TensorProto(dtype=tf.variant.as_datatype_enum, variant_val=self._others)
        state.variant_val.add(
            type_name=_RECORD_TYPE,
            metadata=self._record.metadata,
            tensors=[tf.make_tensor_proto(value, tf.int64) for value in values],
        )
        state.tensor_shape.dim.add(size=len(state.variant_val))
        return tf.io.parse_tensor(state.SerializeToString(), tf.variant)


def has_lost_an_input(state: tf.Tensor) -> bool:
    """Whether a `DirectedInterleave` goes on after one of its inputs has ended."""
    for record in _records(state):
        if record.metadata.partition(_SEPARATOR)[0].endswith(b"DirectedInterleave"):
            selector, *inputs = _names(record)
            if not selector.endswith(b"selector_input_impl_empty") or not all(
                b"data_input_impl_empty" in name for name in inputs
            ):
                raise UnknownInternalsError("the checkpoint of `sample_from_datasets`")
            has_ended, *inputs_have_ended = _integers(record)
            if any(inputs_have_ended) and not has_ended:
                return True
    return False


def passes_of_repeats(state: tf.Tensor) -> set[int]:
    """Returns the pass that each outermost `repeat` is in, if its input has state."""
    names = b" ".join(record.metadata for record in _records(state))
    # The iterator of a stage is named after all those that read it.
    if b"Iterator::" not in names or re.search(rb"(?:Forever|Finite)Repeat::", names):
        raise UnknownInternalsError("the names of iterators in a checkpoint")
    return set(map(int, re.findall(rb"Iterator::[\w:]*?Repeat\[(\d+)\]", names)))

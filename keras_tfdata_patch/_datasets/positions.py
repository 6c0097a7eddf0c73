"""Reads and sets the position of a random source.

TensorFlow has no op for either. But the checkpoint of any iterator over the
source holds the position, and restoring the checkpoint sets it.
"""

import functools

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._compat.checkpoint_internals import PER_PASS, SourceState
from keras_tfdata_patch._compat.dataset_internals import UnknownInternalsError
from keras_tfdata_patch._datasets import streams


def _iterator_over(source: Tensor) -> Tensor:
    plain = streams.with_options(
        source,
        autotune_options={"enabled": False},
        optimization_options={"apply_default_optimizations": False},
    )
    iterator = tf.raw_ops.AnonymousIteratorV3(**streams.INT64_SCALARS)
    tf.raw_ops.MakeIterator(dataset=plain, iterator=iterator)
    return iterator


def _state_of(iterator: Tensor) -> SourceState:
    return SourceState(tf.raw_ops.SerializeIterator(resource_handle=iterator))


@functools.cache
def _template() -> SourceState:
    source = streams.random_source(0)
    template = _state_of(iterator := _iterator_over(source))
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator, serialized=template.moved_to(5 * PER_PASS)
    )
    after_one_more = _state_of(_iterator_over(source)).position
    if (template.position, after_one_more) != (PER_PASS, 6 * PER_PASS):
        raise UnknownInternalsError("how `Dataset.random` seeds its passes")
    return template


@functools.lru_cache(maxsize=8)
def _state_at(position: int) -> Tensor:
    return _template().moved_to(position)


class Position:
    """How many numbers one random source has used to seed its passes."""

    def __init__(self, source: Tensor) -> None:
        self._iterator = _iterator_over(source)

    def get(self) -> int:
        return _state_of(self._iterator).position

    def set(self, position: int) -> None:
        """Moves the source to `position`, which takes time in proportion to that."""
        tf.raw_ops.DeserializeIterator(
            resource_handle=self._iterator, serialized=_state_at(position)
        )

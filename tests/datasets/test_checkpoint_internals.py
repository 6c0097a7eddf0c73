"""What we assume of TensorFlow's checkpoints and rewrites is checked in use."""

import pytest
import tensorflow as tf
from helpers import Dataset

from keras_tfdata_patch._compat import checkpoint_internals, dataset_internals
from keras_tfdata_patch._compat.dataset_internals import UnknownInternalsError
from keras_tfdata_patch._datasets import streams

pytestmark = [pytest.mark.core, pytest.mark.once]


def state_after(dataset, count):
    options = tf.data.Options()
    options.experimental_optimization.inject_prefetch = False  # It would read ahead.
    iterator = iter(dataset.with_options(options))
    for _ in range(count):
        next(iterator)
    return iterator._serialize_to_tensors()["_STATE"]


def test_state_without_a_position_is_refused():
    with pytest.raises(UnknownInternalsError, match=r"`Dataset\.random`"):
        checkpoint_internals.SourceState(state_after(Dataset.range(3), 1))


def test_records_of_another_type_are_refused():
    records = tf.stack([tf.raw_ops.OptionalFromValue(components=[1])])
    with pytest.raises(UnknownInternalsError, match="records"):
        checkpoint_internals.passes_of_repeats(records)


def test_pass_of_a_repeat_is_read_from_the_names():
    state = state_after(Dataset.range(3).repeat(), 7)
    assert checkpoint_internals.passes_of_repeats(state) == {2}


def test_stream_that_does_not_pass_for_a_reader_is_refused():
    streams.require_sharding_by_file()
    unlike = Dataset.range(2).flat_map(Dataset.range)
    with pytest.raises(UnknownInternalsError, match="shards a dataset by file"):
        dataset_internals.require_sharding_by_file(unlike._variant_tensor)

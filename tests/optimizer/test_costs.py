"""The optimiser steps aside where it costs more than it gains, in time or memory."""

import io

import numpy as np
import PIL.Image
import pytest
import tensorflow as tf
from comparing import arrays_of, assert_same_bits, compare, traced
from helpers import Dataset, graph_of
from keras import layers, ops

from keras_tfdata_patch._optimizer import xla_functions
from keras_tfdata_patch._optimizer.passes.checked_shapes import COST

pytestmark = pytest.mark.once


@pytest.mark.parametrize(("side", "pays"), [(48, False), (192, True)])
def test_rescaling_is_compiled_only_if_that_pays_for_the_check(side, pays):
    images = Dataset.from_tensors(np.zeros((16, side, side, 3), "uint8"))
    summary = traced(lambda: layers.Rescaling(0.5, 1), images, cost=COST).summary
    assert (bool(summary.compiled), bool(summary.skipped)) == (pays, not pays)


def test_what_does_not_depend_on_the_element_is_computed_once():
    clips = Dataset.range(600, 900, 100).map(
        lambda n: tf.sin(tf.range(n, dtype="float32"))
    )
    summary = compare(lambda: layers.MelSpectrogram(128, 64), clips, atol=1e-3)
    assert "fold_constants" in summary.fired
    nodes = graph_of(
        traced(lambda: layers.MelSpectrogram(128, 64), clips)
    ).get_operations()
    assert "Split" not in {node.type for node in nodes}  # It makes the mel bands.


def test_large_kernels_use_up_the_room_sooner_and_no_bit_changes(monkeypatch):
    def run(layer, size):
        image = np.random.default_rng(size).integers(0, 256, (2, size, 400, 3), "uint8")
        return arrays_of(Dataset.from_tensors(image).map(layer))[0]

    def compiled_in_30_megabytes(layer):
        expected = run(layer, 309)
        with monkeypatch.context() as patch:
            patch.setattr(xla_functions, "_compiled", {})
            patch.setattr(xla_functions, "MOST_MEGABYTES", 30)
            *_, last = (run(layer, size) for size in range(304, 310))
            assert_same_bits(last, expected)
            return len(xla_functions._compiled)

    monkeypatch.setattr(xla_functions, "MOST_MEGABYTES", 10**9)
    assert compiled_in_30_megabytes(layers.Rescaling(0.5, 1)) == 6
    assert compiled_in_30_megabytes(layers.RandomRotation((0.1, 0.1))) < 6


@pytest.mark.parametrize("how", ["off", "default"])
def test_decoded_image_of_another_rank_gets_the_error_of_the_plain_ops(how):
    file = io.BytesIO()
    PIL.Image.new("RGB", (300, 300)).save(file, "WEBP")
    flip, light = layers.RandomFlip(), layers.RandomBrightness(0.2)

    def load(data):
        return ops.image.resize(light(flip(tf.io.decode_jpeg(data, 3))) / 255, (9, 9))

    dataset = traced(lambda: load, Dataset.from_tensors(file.getvalue()), how)
    # Older releases of TensorFlow do not know the format at all.
    message = r"must be 4-dimensional|Unknown image file"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        next(iter(dataset))

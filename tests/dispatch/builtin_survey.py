"""Maps every built-in preprocessing layer over dtypes and unknown shapes.

This module never imports the package. As a script it stores what plain Keras gives.
"""

import contextlib
import dataclasses
import itertools
import pickle
import sys

import keras  # noqa: F401  # Before TensorFlow, for PyTorch's sake.
import numpy as np
import tensorflow as tf
from keras import layers

NUMBERS = "bool uint8 int8 int16 uint16 int32 int64 float16 float32 float64".split()
FORMS = ("static", "unknown_sizes", "unknown_rank", "ragged", "sparse")
IDS = np.array([[0, 1, 3, 3], [2, 2, 0, 1]])
IMAGES = np.random.default_rng(0).integers(0, 256, (2, 8, 10, 3))
IMAGES[1] //= 2  # So that statistics of the batch differ from those of an image.
SIGNALS = np.random.default_rng(0).integers(0, 100, (2, 64))


@dataclasses.dataclass
class Subject:
    name: str
    arguments: dict
    values: np.ndarray
    dtypes: tuple = tuple(NUMBERS)
    forms: tuple = FORMS

    @property
    def id(self):
        return "-".join([self.name, self.arguments.get("output_mode", "")]).strip("-")

    def make(self):
        layer = getattr(layers, self.name)(**self.arguments)
        for part in layer._flatten_layers():
            if isinstance(part, layers.Equalization):
                part.bins = 4  # It unrolls a loop over them.
        return layer

    def inputs(self, x):
        return (x, x) if self.name == "HashedCrossing" else x

    def array(self, dtype):
        return self.values.astype("S" if dtype == "string" else dtype)


def _subjects():
    text = ("string", *NUMBERS)
    for mode in ("int", "one_hot", "multi_hot", "count"):
        options = {"output_mode": mode}
        if mode != "int":
            yield Subject("CategoryEncoding", {"num_tokens": 4, **options}, IDS)
        yield Subject("Discretization", {"bin_boundaries": [0.5, 2], **options}, IDS)
        yield Subject("Hashing", {"num_bins": 5, **options}, IDS, text)
        yield Subject("IntegerLookup", {"vocabulary": [3, 1], **options}, IDS)
        words = {"vocabulary": ["3", "1"], **options}
        yield Subject("StringLookup", words, IDS, ("string",))
        if mode != "one_hot":
            yield Subject("TextVectorization", words, IDS[:, :1], ("string",))
    yield Subject("HashedCrossing", {"num_bins": 5}, IDS[:, :1], text)
    yield Subject("Rescaling", {"scale": 0.5, "offset": 1}, IDS)
    yield Subject("Normalization", {"axis": None, "mean": 1, "variance": 4}, IDS)
    yield Subject("Pipeline", {"layers": [layers.Rescaling(0.5)]}, IDS)
    frames = {"fft_length": 16, "sequence_stride": 8, "num_mel_bins": 4}
    yield Subject("MelSpectrogram", frames, SIGNALS)
    frames = {"frame_length": 16, "frame_step": 8}
    yield Subject("STFTSpectrogram", frames, SIGNALS[..., None], forms=FORMS[:3])

    images = {
        "CenterCrop RandomCrop Resizing": {"height": 4, "width": 6},
        "AugMix": {"num_chains": 1, "chain_depth": 1},
        "RandAugment": {"num_ops": 1},
        "ContrastLimitedAdaptiveHistogramEqualization": {"tile_grid_size": (2, 2)},
        "MaxNumBoundingBoxes": {"max_number": 2},
        "RandomColorJitter": {"brightness_factor": 0.2},
        "RandomPosterization": {"factor": 3},
        "RandomTranslation RandomZoom": {"height_factor": 0.2, "width_factor": 0.2},
        """RandomBrightness RandomColorDegeneration RandomContrast RandomHue
        RandomRotation RandomSaturation RandomSharpness""": {"factor": 0.3},
        """AutoContrast CutMix Equalization MixUp Mosaic RandomElasticTransform
        RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert
        RandomPerspective RandomShear Solarization""": {},
    }
    for names, arguments in images.items():
        for name in names.split():
            yield Subject(name, arguments, IMAGES, ("uint8", "float64"), FORMS[:4])


SUBJECTS = [subject for subject in _subjects() if hasattr(layers, subject.name)]


def _elements(array, form):
    if form == "ragged":
        rank = min(array.ndim - 1, 2)
        return tf.data.Dataset.from_tensors(
            tf.RaggedTensor.from_tensor(array, ragged_rank=rank)
        )
    if form == "sparse":
        return tf.data.Dataset.from_tensors(tf.sparse.from_dense(array))
    shape = {"static": array.shape, "unknown_sizes": [None] * array.ndim}.get(form)
    return tf.data.Dataset.from_tensors(array).map(
        lambda x: tf.compat.v1.placeholder_with_default(x, shape)
    )


def _as_array(x):
    if isinstance(x, tf.SparseTensor):
        x = tf.sparse.to_dense(x)
    return (x.to_tensor() if isinstance(x, tf.RaggedTensor) else x).numpy()


def mapped(subject, dtype, form):
    """What a new, unbuilt layer gives in a map."""
    layer = subject.make()
    outputs = _elements(subject.array(dtype), form).map(
        lambda x: layer(subject.inputs(x))
    )
    return _as_array(outputs.get_single_element())


def outcomes():
    """The result of each call that has one."""
    results = {}
    for subject in SUBJECTS:
        for dtype, form in itertools.product(subject.dtypes, subject.forms):
            with contextlib.suppress(Exception):
                results[subject.id, dtype, form] = mapped(subject, dtype, form)
    return results


if __name__ == "__main__":
    results = outcomes()
    assert "keras_tfdata_patch" not in sys.modules
    with open(sys.argv[1], "wb") as file:
        pickle.dump(results, file)

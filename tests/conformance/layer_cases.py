"""A call of each layer class."""

import copy
import functools
import tempfile

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

from .cases import (
    IDS,
    IMAGES,
    LAYERS,
    SEQUENCES,
    VOLUMES,
    Case,
    X,
    Y,
    floats,
    ints,
    with_few_bins,
)

LAYER_CASES = []
#: The cases that draw. The sweep compares their values with the draws pinned.
DRAWING_CASES = []


def layer(names, samples, *args, draws=False, make=None, call=(), variant="", **kwargs):
    """Adds `Layer(*args, **kwargs)(*samples, **call)` for each of the names."""
    samples = samples if isinstance(samples, list) else [samples]
    call = dict(call, training=True) if draws else dict(call)
    for name in (f"layers.{name}" for name in names.split()):
        build = make or functools.partial(construct, LAYERS[name], args, kwargs)
        LAYER_CASES.append(Case(name, build, tuple(samples), variant, call))
        if draws:
            DRAWING_CASES.append(LAYER_CASES[-1])


def construct(cls, args, kwargs):
    return with_few_bins(cls(*copy.deepcopy(args), **kwargs))


class Scale(layers.Layer):
    def build(self, shape):
        self.scale = self.add_weight(shape=shape[-1:], initializer="ones")

    def call(self, x):
        return x * self.scale


class Twice(layers.Wrapper):
    def call(self, x):
        return self.layer(self.layer(x))


def after_masking(cls, *args):
    return keras.Sequential([layers.Masking(), cls(*args)])


def saved_model_layer():
    module = tf.Module()
    module.serve = tf.function(tf.sin, input_signature=[tf.TensorSpec([None, 4])])
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(module, folder)
        return layers.TFSMLayer(folder)


def torch_layer():
    if keras.config.backend() != "torch":
        raise NotImplementedError("It needs the PyTorch backend.")
    import torch

    return layers.TorchModuleWrapper(torch.nn.Linear(4, 2))


def flax_layer():
    import flax

    return layers.FlaxLayer(flax.linen.Dense(2))


def jax_layer():
    import jax

    return layers.JaxLayer(lambda inputs: jax.numpy.sin(inputs))


PIXELS = np.round(IMAGES * 255)
WORDS = np.array([["a", "b"], ["c", "zebra"], ["b", "b"]])
SIGNALS = floats(2, 32)
PADDED = SEQUENCES * np.array([1, 1, 1, 0], "float32")[:, None]
STATE = floats(3, 3)
ANNOTATIONS = {
    "labels": {"labels": np.eye(2, dtype="int32")},
    "masks": {"segmentation_masks": ints(2, 8, 8, 1, high=200, dtype="uint8")},
    "boxes": {
        "bounding_boxes": {
            "boxes": floats(2, 2, 4, low=0, high=3) + np.float32([0, 0, 4, 4]),
            "labels": np.int32([[1, 257], [3, 2**24 + 1]]),
        }
    },
}

for rank, x in enumerate((SEQUENCES, IMAGES, VOLUMES), start=1):
    layer(f"Conv{rank}D Conv{rank}DTranspose", x, 2, 3, strides=2, padding="same")
    layer(f"AveragePooling{rank}D MaxPooling{rank}D", x, 2)
    layer(f"AdaptiveAveragePooling{rank}D AdaptiveMaxPooling{rank}D", x, 2)
    layer(f"GlobalAveragePooling{rank}D GlobalMaxPooling{rank}D", x)
    layer(f"UpSampling{rank}D ZeroPadding{rank}D", x)
    layer(f"Cropping{rank}D", x, 1)
    layer(f"SpatialDropout{rank}D", x, 0.5, draws=True)
    layer(f"ConvLSTM{rank}D", np.stack([x, -x], axis=1), 2, 2)
    if rank < 3:
        layer(f"DepthwiseConv{rank}D", x, 3)
        layer(f"SeparableConv{rank}D", x, 2, 3)

layer("ELU LeakyReLU PReLU ReLU Softmax Identity ActivityRegularization", X)
layer("Activation", X, "gelu")
layer("Lambda", X, ops.square)
layer("Dense TernaryDense RepeatVector", X, 3)
layer("EinsumDense", X, "ab,bc->ac", 3, bias_axes="c")
layer("Embedding ReversibleEmbedding", IDS, 4, 3)
layer("Masking Flatten", PADDED)
layer("Permute", SEQUENCES, (2, 1))
layer("Reshape", SEQUENCES, (-1, 2))
layer("Add Average Concatenate Maximum Minimum Multiply Subtract", (X, Y))
layer("Dot", (X, Y), 1)
layer("BatchNormalization LayerNormalization RMSNormalization UnitNormalization", X)
layer("GroupNormalization", X, 2)
layer("SpectralNormalization", X, layers.Dense(3))
layer("AlphaDropout Dropout GaussianDropout GaussianNoise", X, 0.5, draws=True)
layer("AdditiveAttention Attention", (SEQUENCES, PADDED))
layer("MultiHeadAttention", [SEQUENCES, PADDED], 2, 2, call={"use_causal_mask": True})
layer("GroupedQueryAttention", [SEQUENCES, PADDED], 2, 2, 1)
layer("GRU LSTM SimpleRNN", SEQUENCES, 3, return_sequences=True, return_state=True)
layer("GRUCell SimpleRNNCell", [X, (STATE,)], 3)
layer("LSTMCell", [X, (STATE, -STATE)], 3)
layer("StackedRNNCells", [X, (STATE, -STATE)], [layers.GRUCell(3), layers.GRUCell(3)])
layer("RNN", SEQUENCES, layers.GRUCell(3))
layer("Bidirectional", SEQUENCES, layers.LSTM(3))
layer("TimeDistributed", SEQUENCES, layers.Dense(3))

# Classes that are not called as they stand.
layer("Layer", X, make=Scale)
layer("Wrapper", X, make=lambda: Twice(Scale()))
layer("InputLayer", X, make=lambda: keras.Sequential([layers.InputLayer([4]), Scale()]))
layer("TFSMLayer", X, make=saved_model_layer)
layer("TorchModuleWrapper", X, make=torch_layer)
layer("JaxLayer", X, make=jax_layer)
layer("FlaxLayer", X, make=flax_layer)

# Preprocessing.
layer("CategoryEncoding", IDS, 5)
layer("Discretization", X, [-1.0, 0.0, 1.0])
layer("Hashing", WORDS, 7)
layer("HashedCrossing", (IDS[:, 0], IDS[:, 1]), 7)
layer("IntegerLookup", IDS, vocabulary=[3, 1])
layer("StringLookup", WORDS, vocabulary=["a", "b", "c"])
layer("TextVectorization", np.array(["A b!", "c d a"]), vocabulary=["a", "b", "c"])
layer("Normalization", X, mean=[0.0, 1.0, 2.0, 3.0], variance=[1.0, 2.0, 3.0, 4.0])
layer("Rescaling", X, 0.5, 1.0)
layer("MelSpectrogram", SIGNALS, 16, 8, num_mel_bins=4)
layer("STFTSpectrogram", SIGNALS[..., None], "magnitude", 8, 4)
layer("Pipeline", PIXELS, [layers.Rescaling(0.5), layers.CenterCrop(4, 6)])

#: The arguments of each image layer that does not draw, and of each that does.
FIXED_IMAGE_LAYERS = {
    "AutoContrast": {},
    "CenterCrop": {"height": 4, "width": 6},
    "ContrastLimitedAdaptiveHistogramEqualization": {"tile_grid_size": (2, 2)},
    "Equalization": {},
    "MaxNumBoundingBoxes": {"max_number": 3},
    "Resizing": {"height": 4, "width": 6},
}
RANDOM_IMAGE_LAYERS = {
    "AugMix": {"num_chains": 1, "chain_depth": 1},
    "CutMix": {},
    "MixUp": {},
    "Mosaic": {},
    "RandAugment": {"num_ops": 1},
    "RandomBrightness": {"factor": 0.5},
    "RandomColorDegeneration": {"factor": (0.1, 0.5)},
    "RandomColorJitter": {
        f"{name}_factor": (0.1, 0.3)
        for name in ("brightness", "contrast", "saturation", "hue")
    },
    "RandomContrast": {"factor": (0.5, 0.5)},
    "RandomCrop": {"height": 4, "width": 6},
    "RandomElasticTransform": {},
    "RandomErasing": {"factor": (1.0, 1.0)},
    "RandomFlip": {},
    "RandomGaussianBlur": {"factor": (1.0, 1.0), "sigma": (0.5, 1.0)},
    "RandomGrayscale": {},
    "RandomHue": {"factor": 0.5},
    "RandomInvert": {"factor": (0.5, 0.5)},
    "RandomPerspective": {"factor": (1.0, 1.0), "scale": 0.5},
    "RandomPosterization": {"factor": (2, 6)},
    "RandomRotation": {"factor": 0.2},
    "RandomSaturation": {"factor": (0.1, 0.5)},
    "RandomSharpness": {"factor": 0.5},
    "RandomShear": {"x_factor": 0.3, "y_factor": 0.3},
    "RandomTranslation": {"height_factor": 0.3, "width_factor": 0.3},
    "RandomZoom": {"height_factor": 0.3, "width_factor": 0.3},
    "Solarization": {"addition_factor": 0.2, "threshold_factor": 0.5},
}
for name, arguments in (FIXED_IMAGE_LAYERS | RANDOM_IMAGE_LAYERS).items():
    layer(name, PIXELS, draws=name in RANDOM_IMAGE_LAYERS, **arguments)

# Variants, which run in `make test-all` only.
for name, arguments in RANDOM_IMAGE_LAYERS.items():
    layer(name, PIXELS, call={"training": False}, variant="inference", **arguments)
layer("Equalization", PIXELS[:1], variant="single")
layer("UpSampling2D", IMAGES, interpolation="bilinear", variant="bilinear")
for name, arguments in {"GRU": [3], "LSTM": [3], "GlobalAveragePooling1D": []}.items():
    make = functools.partial(after_masking, getattr(layers, name), *arguments)
    layer(name, PADDED, make=make, variant="masked")

#: Each image layer, given a dictionary with one more entry beside the images.
ANNOTATED_CASES = [
    Case(
        f"layers.{name}",
        functools.partial(
            construct,
            getattr(layers, name),
            (),
            {**arguments, "bounding_box_format": "xyxy"},
        ),
        ({"images": PIXELS, **annotations},),
        variant,
        {"training": True},
    )
    for name, arguments in (FIXED_IMAGE_LAYERS | RANDOM_IMAGE_LAYERS).items()
    for variant, annotations in ANNOTATIONS.items()
]

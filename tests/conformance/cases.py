"""What Keras offers, what a case is, and the inputs that the cases share."""

import dataclasses
import inspect
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

_NAMESPACES = {
    "ops": keras.ops,
    "ops.image": keras.ops.image,
    "ops.linalg": keras.ops.linalg,
    "ops.nn": keras.ops.nn,
    "ops.numpy": keras.ops.numpy,
    "random": keras.random,
    "activations": keras.activations,
}


def _public(namespaces, wanted):
    """Each object under its first name, so that an alias is not counted twice."""
    names = {}
    for prefix, module in namespaces.items():
        for name, value in vars(module).items():
            if not name.startswith("_") and wanted(value):
                if value not in names or name == value.__name__ != _last(names[value]):
                    names[value] = f"{prefix}.{name}"
    return {name: value for value, name in names.items()}


def _last(name):
    return name.rpartition(".")[2]


FUNCTIONS = _public(_NAMESPACES, inspect.isfunction)
LAYERS = _public(
    {"layers": keras.layers},
    lambda value: inspect.isclass(value) and issubclass(value, keras.Layer),
)


@dataclasses.dataclass(frozen=True)
class Case:
    #: A key of `FUNCTIONS` or `LAYERS`.
    name: str
    #: Makes the function or layer to test, anew for each test.
    make: Callable
    #: Its positional arguments, which come from the dataset.
    samples: tuple
    #: Tells the further cases of one name from the first, whose variant is "".
    variant: str = ""
    #: The keyword arguments of a layer's call.
    call: dict = dataclasses.field(default_factory=dict)

    @property
    def id(self):
        return f"{self.name}:{self.variant}" if self.variant else self.name

    @property
    def draws(self):
        return self.call.get("training") or self.name == "ops.image.elastic_transform"

    def function(self, made=None):
        """What takes the samples, around `made` or else a new function or layer."""
        made = self.make() if made is None else made
        if self.name not in LAYERS:
            return made

        def call(*samples):
            # Layers with several inputs take them as a list.
            samples = [list(x) if isinstance(x, tuple) else x for x in samples]
            return made(*samples, **self.call)

        return call


def as_native(array):
    if array.dtype.kind in "OSU":
        return tf.constant(array)
    return keras.ops.convert_to_tensor(array)


def with_few_bins(layer):
    """`Equalization` unrolls a loop over its bins, which for 256 takes 15 s."""
    for part in layer._flatten_layers():
        if isinstance(part, keras.layers.Equalization):
            part.bins = 4
    return layer


def floats(*shape, low=-2.0, high=2.0, seed=0):
    generator = np.random.default_rng([seed, *shape])
    return generator.uniform(low, high, shape).astype("float32")


def ints(*shape, low=0, high=4, seed=0, dtype="int32"):
    generator = np.random.default_rng([seed, *shape])
    return generator.integers(low, high, shape).astype(dtype)


# JAX compiles each op once for each shape, so few shapes make a fast sweep.
X, Y = floats(3, 4), floats(3, 4, seed=1)
UNIT = floats(3, 4, low=0.1, high=0.9)
M, N = ints(3, 4, low=-9, high=20), ints(3, 4, low=1, high=7, seed=1)
IDS = ints(3, 4)
SEQUENCES = floats(2, 4, 3)
IMAGES = floats(2, 8, 8, 3, low=0.0, high=1.0)
VOLUMES = floats(2, 4, 4, 4, 3)

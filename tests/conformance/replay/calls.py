"""A call in a form that any backend and any Keras release can make again."""

import dataclasses
import functools
import hashlib
import math
import operator
import pickle
from pathlib import Path

import keras
import numpy as np

from ..cases import Case

CACHE = Path(__file__).resolve().parents[3] / "build" / "replay"


@dataclasses.dataclass(frozen=True)
class Call:
    #: Its name under `keras`.
    name: str
    #: The test that made the call, or what is special about its arguments.
    origin: str
    #: Plain Python values, and NumPy arrays for what comes from the dataset.
    args: tuple
    kwargs: dict
    #: A pickled layer, with its weights and its vocabulary.
    layer: bytes | None = None
    #: What `keras.config.image_data_format()` answered.
    data_format: str = "channels_last"
    #: A case of the sweep, which is then what is called.
    case: Case | None = None
    #: It needs more bits than the eager call has, so NumPy gives the answer.
    is_beyond_eager: bool = False

    @functools.cached_property
    def key(self):
        """Tells calls apart in the caches."""
        digest = hashlib.sha256(
            f"{self} {self.data_format} {self.case and self.case.id}".encode()
        )
        for array in self.arrays:
            digest.update(
                str(array).encode() if array.dtype == object else array.tobytes()
            )
        digest.update(self.layer or b"")
        return digest.hexdigest()[:16]

    @property
    def is_layer(self):
        return self.name.startswith("layers.")

    @property
    def public(self):
        """The function or class. Releases differ in which alias comes first."""
        return operator.attrgetter(self.name)(keras)

    @property
    def arrays(self):
        leaves = keras.tree.flatten((self.args, self.kwargs))
        return [leaf for leaf in leaves if isinstance(leaf, np.ndarray)]

    def apply(self, function, tensors):
        """Calls `function` with `tensors` in the places of the arrays."""
        tensors = iter(tensors)
        args, kwargs = keras.tree.map_structure(
            lambda leaf: next(tensors) if isinstance(leaf, np.ndarray) else leaf,
            (self.args, self.kwargs),
        )
        return function(*args, **kwargs)

    def __str__(self):
        args, kwargs = outline((self.args, self.kwargs))
        shown = [*map(str, args), *(f"{key}={x}" for key, x in kwargs.items())]
        return f"{self.name}({', '.join(shown)}) in {self.origin}"


@dataclasses.dataclass(frozen=True)
class Failure:
    """How a call went wrong in a map."""

    #: Whether the sizes were "static" or "unknown".
    mode: str
    raised: bool
    message: str
    #: The largest error as a share of the largest value.
    gap: float = math.inf


def outline(structure):
    """`structure`, with a dtype and a shape for each array."""
    return keras.tree.map_structure(
        lambda x: f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x,
        structure,
    )


def load(name, default=None):
    path = CACHE / f"{name}.pickle"
    return pickle.loads(path.read_bytes()) if path.exists() else default


def store(name, value):
    CACHE.mkdir(parents=True, exist_ok=True)
    draft = CACHE / f"{name}.draft"
    draft.write_bytes(pickle.dumps(value))
    draft.replace(CACHE / f"{name}.pickle")

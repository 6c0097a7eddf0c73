"""Runs the tests that Keras 3.15.1 ships, and keeps the calls that they make.

Only the arguments are kept, so one recording serves every backend. The tests'
own verdicts do not matter.
"""

import contextlib
import dataclasses
import functools
import importlib
import io
import pickle
import re
import sys
import unittest
import warnings
import zlib
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from ..cases import FUNCTIONS, LAYERS
from .calls import Call, outline

SOURCE = Path(keras.__file__).parent / "src"
HAS_TESTS = (SOURCE / "ops" / "numpy_test.py").exists()
#: Keras has thousands of tests that cross each op with each pair of dtypes.
DTYPE_TEST_STRIDE = 8
LARGEST_ARRAY = 200_000
# These take symbolic or sparse inputs, or train for long, or need a server.
_USELESS = re.compile(
    r"ShapeTest|SparseTest|quantiz|lora|int[48]_|float8|gptq|awq|_fit|pickle|saving",
    re.IGNORECASE,
)
_PLAIN = (type(None), bool, int, float, complex, str, slice, type(...), np.generic)


class _NotPortable(Exception):
    """The call has a function, or a symbolic, sparse, ragged or large tensor."""


def _portable(leaf):
    if isinstance(leaf, _PLAIN):
        return leaf
    if isinstance(leaf, tf.Tensor) and not tf.is_symbolic_tensor(leaf):
        leaf = np.array(leaf.numpy())
    elif isinstance(leaf, keras.Variable) or keras.ops.is_tensor(leaf):
        dtype = keras.backend.standardize_dtype(leaf.dtype)
        leaf = keras.ops.convert_to_numpy(leaf).astype(dtype)
    if not isinstance(leaf, np.ndarray) or leaf.size > LARGEST_ARRAY:
        raise _NotPortable
    return leaf.copy()


def _nameless(config):
    return re.sub(r"'(name|shared_object_id)': [^,]*,", "", str(config))


class _Recorder:
    def __init__(self):
        self.calls = {}
        self.test = ""
        self._busy = False

    def wrap(self, function, record):
        """Records the outermost calls. Inner ones are replayed as part of those."""

        @functools.wraps(function)
        def recording(*args, **kwargs):
            if self._busy:
                return function(*args, **kwargs)
            self._busy = True
            try:
                return record(function, args, kwargs)
            finally:
                self._busy = False

        return recording

    def op(self, name, function, args, kwargs):
        # Before the call, since another backend may take what this one refuses.
        with contextlib.suppress(Exception):
            call = self._call(name, args, kwargs)
            values = [x.tobytes() for x in call.arrays]
            self.calls.setdefault(self._key(call, *values), call)
        return function(*args, **kwargs)

    def layer(self, name, function, args, kwargs):
        outputs = function(*args, **kwargs)  # Builds it.
        layer, *inputs = args
        with contextlib.suppress(Exception):
            call = self._call(name, inputs, kwargs)
            key = self._key(call, _nameless(layer.get_config()))
            if key not in self.calls:
                self.calls[key] = dataclasses.replace(call, layer=pickle.dumps(layer))
        return outputs

    def _call(self, name, args, kwargs):
        args, kwargs = keras.tree.map_structure(_portable, (tuple(args), kwargs))
        data_format = keras.config.image_data_format()
        call = Call(name, self.test, args, kwargs, data_format=data_format)
        if not call.arrays:
            raise _NotPortable
        return call

    def _key(self, call, *more):
        arguments = str(outline((call.args, call.kwargs)))
        return call.name, arguments, call.data_format, *more


@contextlib.contextmanager
def _watching_ops(recorder):
    wrappers = {
        id(function): recorder.wrap(function, functools.partial(recorder.op, name))
        for name, function in FUNCTIONS.items()
        if name.startswith("ops.") and name != "ops.convert_to_numpy"
    }
    modules = [m for name, m in sys.modules.items() if name.startswith("keras.src.ops")]
    with contextlib.ExitStack() as stack:
        for module in modules:
            for name, value in list(vars(module).items()):
                if wrapper := wrappers.get(id(value)):
                    stack.enter_context(mock.patch.object(module, name, wrapper))
        yield


@contextlib.contextmanager
def _watching_layers(recorder):
    def watched(name, cls):
        original = cls.__call__
        recording = recorder.wrap(original, functools.partial(recorder.layer, name))

        def call(layer, *args, **kwargs):
            chosen = recording if type(layer) is cls else original
            return chosen(layer, *args, **kwargs)

        return mock.patch.object(cls, "__call__", call)

    with contextlib.ExitStack() as stack:
        for patch in [watched(name, cls) for name, cls in LAYERS.items()]:
            stack.enter_context(patch)
        # Training is slow, and calls the layer with the same arguments again.
        stack.enter_context(mock.patch.object(keras.Model, "fit"))
        yield


def _tests(suite):
    for item in suite:
        yield from _tests(item) if isinstance(item, unittest.TestSuite) else [item]


def _is_wanted(test_id, stride):
    lot = zlib.crc32(test_id.encode())
    if "DtypeTest" in test_id:
        return lot % (DTYPE_TEST_STRIDE * stride**2) == 0
    return lot % stride == 0 and not _USELESS.search(test_id)


def files_with_tests():
    """Their paths under `keras/src`."""
    families = ("core", "einops", "image", "linalg", "math", "nn", "numpy")
    if not HAS_TESTS:
        sys.exit(f"{SOURCE} has no tests. Put Keras 3.15.1 on PYTHONPATH.")
    layers = sorted(SOURCE.glob("layers/*/**/*_test.py"))
    ops = [f"ops/{family}_test.py" for family in families]
    return ops + [str(path.relative_to(SOURCE)) for path in layers]


def _import(file):
    # Some import a `conftest.py` that the wheel lacks, and would find ours.
    sys.modules["conftest"] = mock.Mock(skip_if_backend=lambda *_: lambda test: test)
    try:
        return importlib.import_module(f"keras.src.{file[:-3].replace('/', '.')}")
    finally:
        del sys.modules["conftest"]


def record(file, stride=1):
    """The distinct calls of the tests in one file, or of one in `stride` of them."""
    module, recorder = _import(file), _Recorder()
    watching = _watching_ops if file.startswith("ops/") else _watching_layers
    quiet = contextlib.redirect_stdout(io.StringIO())
    with watching(recorder), quiet, warnings.catch_warnings(action="ignore"):
        for test in _tests(unittest.defaultTestLoader.loadTestsFromModule(module)):
            recorder.test = f"{type(test).__name__}.{test._testMethodName}"
            if _is_wanted(recorder.test, stride):
                keras.utils.set_random_seed(zlib.crc32(recorder.test.encode()) >> 1)
                test.run(unittest.TestResult())
                keras.config.set_image_data_format("channels_last")
                keras.config.set_floatx("float32")
    keras.backend.clear_session()
    return list(recorder.calls.values())

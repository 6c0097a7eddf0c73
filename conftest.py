"""Set-up for the tests and the doctests. `KERAS_BACKEND` selects the backend."""

import os

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("KERAS_TFDATA_PATCH_STRICT", "1")

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import IS_FIRST_BACKEND

import keras_tfdata_patch
from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._optimizer import xla_functions

# It has no doctests, and each adapter imports on its own backend only.
collect_ignore = ["keras_tfdata_patch/_native"]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--slow"):
        return
    unwanted = {"slow"} if IS_FIRST_BACKEND else {"slow", "once"}
    dropped = {i for i in items if any(m.name in unwanted for m in i.iter_markers())}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_report_header():
    return f"keras {keras.__version__} on {keras.config.backend()}"


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(keras=keras, np=np, tf=tf)
    doctest_namespace["keras_tfdata_patch"] = keras_tfdata_patch


@pytest.fixture(autouse=True)
def _room_for_kernels_whatever_earlier_tests_compiled(monkeypatch):
    monkeypatch.setattr(xla_functions, "MOST_MEGABYTES", 10**9)


@pytest.fixture(autouse=True)
def _no_seed_from_an_earlier_test():
    if tf_internals.global_seed() is not None:  # It enters the order of a shuffle.
        tf.random.set_seed(None)

"""What many test files share."""

import functools
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).resolve().parents[1]
NATIVE = keras.config.backend()
Dataset = tf.data.Dataset
#: The backends on which `make` is running these tests, one after the other.
BACKENDS = os.environ.get("BACKENDS", NATIVE).split()
IS_FIRST_BACKEND = NATIVE == BACKENDS[0]


def only_on(*backends):
    """For behaviour that exists on some backends only."""
    return pytest.mark.skipif(NATIVE not in backends, reason=f"concerns {backends}")


foreign_only = only_on("jax", "torch")


def needs(name):
    """For a test of something, such as `ops.isin`, that older Keras releases lack."""
    *path, last = name.split(".")
    is_there = hasattr(functools.reduce(getattr, path, keras), last)
    return pytest.mark.skipif(not is_there, reason=f"This Keras has no `{name}`")


def start_seeded(seed):
    """Seeds Keras as in a new process. 3.12 would keep its global generator."""
    keras.backend.clear_session(free_memory=False)
    keras.utils.set_random_seed(seed)


def to_numpy(structure):
    def convert(leaf):
        if tf.is_tensor(leaf):
            return leaf.numpy()
        return keras.ops.convert_to_numpy(leaf) if keras.ops.is_tensor(leaf) else leaf

    return keras.tree.map_structure(convert, structure)


def mapped(fn, element):
    """What `Dataset.map(fn)` makes of one element."""
    return to_numpy(next(iter(Dataset.from_tensors(element).map(fn))))


def collect(dataset):
    return np.stack(list(dataset.as_numpy_iterator()))


def count_distinct(rows):
    return len(np.unique(rows.reshape(len(rows), -1), axis=0))


def graph_of(mapped_dataset):
    return mapped_dataset._map_func.function.graph


def run_python(*arguments, check=True, cwd=ROOT, python=sys.executable, **env):
    """Runs a new interpreter. One argument with a newline is a program."""
    if "\n" in str(arguments[0]):
        arguments = ("-c", textwrap.dedent(arguments[0]), *arguments[1:])
    result = subprocess.run(
        [python, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env={**os.environ, "PYTHONWARNINGS": "", **env},
        timeout=600,
        check=False,
    )
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def all_patches():
    """Every row of every part, whether or not this backend needs it."""
    from keras_tfdata_patch._install import patches_of
    from keras_tfdata_patch._parts import CORE, OPTIONAL

    names = (*CORE, *(part.module for part in OPTIONAL))
    return [patch for name in names for patch in patches_of(name)]

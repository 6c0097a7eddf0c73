"""`python -m keras_tfdata_patch` shows what is patched, and checks that it works."""

import sys
import traceback

import keras
import numpy as np
import tensorflow as tf

import keras_tfdata_patch
from keras_tfdata_patch._install import left_out, patches_of, stepped_aside, version_of
from keras_tfdata_patch._native import native
from keras_tfdata_patch._parts import CORE, OPTIONAL

_ROWS = np.arange(6, dtype="float32").reshape(2, 3)


def _ops_match_the_native_backend() -> None:
    keras_tfdata_patch.assert_matches_eager(keras.ops.softmax, _ROWS)


def _layers_match_the_native_backend() -> None:
    model = keras.Sequential([keras.layers.Dense(2, activation="tanh")])
    keras_tfdata_patch.assert_matches_eager(model, _ROWS)


def _draws_differ_per_element_and_epoch() -> None:
    dataset = tf.data.Dataset.range(4).map(lambda _: keras.random.normal((2,)))
    draws = [draw.tobytes() for draw in dataset.repeat(2).as_numpy_iterator()]
    np.testing.assert_equal(len(set(draws)), 8)


def _pipelines_follow_weights() -> None:
    weight = keras.Variable(1.0)
    dataset = tf.data.Dataset.from_tensors(3.0).map(lambda x: x * weight)
    weight.assign(2.0)
    np.testing.assert_equal(float(next(iter(dataset))), 6.0)


def _layers_return_python_values() -> None:
    layer = keras.layers.Lambda(lambda x: (x, keras.ops.shape(x)[1]))
    np.testing.assert_equal(layer(keras.Input((3,)))[1], 3)


_CHECKS = (
    _ops_match_the_native_backend,
    _layers_match_the_native_backend,
    _draws_differ_per_element_and_epoch,
    _pipelines_follow_weights,
    _layers_return_python_values,
)


def _print_status() -> None:
    modules = ("keras_tfdata_patch", "keras", "tensorflow", native.name)
    for module in dict.fromkeys(modules):
        print(module, version_of(module))
    print(f"backend: {native.name}\n")
    print("Parts, and their patches (* in place only while TensorFlow traces):")
    for part in (*CORE, *(part.module for part in OPTIONAL)):
        print(f"\n{part}: {stepped_aside.get(part, 'installed')}")
        if part in stepped_aside:
            continue
        for patch in (row for row in patches_of(part) if row.needed):
            others = len(patch.targets) - 1
            name = f"{patch.name} and {others} more" if others else patch.name
            print(f"{'*' if patch.while_tracing else ' '} {name}: {patch.reason}")
    for name, cause in left_out.items():
        print(f"\n{name} runs as Keras wrote it: {cause}.")


def _main() -> int:
    _print_status()
    print("\nSelf-check:")
    failures = 0
    for check in _CHECKS:
        name = check.__name__.replace("_", " ").strip()
        try:
            check()
        except Exception:
            failures += 1
            print(f"  FAILED: {name}\n{traceback.format_exc()}")
        else:
            print(f"  ok: {name}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(_main())

"""Makes the sweep's calls in a Keras that this package has not touched.

`python -m tests.conformance.plain` prints those of them that `exceptions.py`
says Keras cannot make, but that it can.
"""

import contextlib
import sys

import keras
import tensorflow as tf

from . import exceptions
from .cases import as_native
from .layer_cases import ANNOTATED_CASES, LAYER_CASES
from .op_cases import OP_CASES

OP_MODES = ["call-unknown", "node-unknown", "call-static", "node-static"]
LAYER_MODES = ["unbuilt-unknown", "unbuilt-static", *OP_MODES]
ANNOTATED_MODES = ["unbuilt-unknown"]


def as_node(function, samples, static):
    """`function` as a Functional model."""

    def placeholder(sample):
        shape = sample.shape if static or not sample.ndim else (None, *sample.shape[1:])
        dtype = "string" if sample.dtype.kind == "U" else sample.dtype.name
        return keras.Input(batch_shape=shape, dtype=dtype)

    inputs = keras.tree.map_structure(placeholder, samples)
    model = keras.Model(keras.tree.flatten(inputs), function(*inputs))

    def call(*samples):
        # Outside a pipeline, only a TensorFlow model takes strings.
        if tf.executing_eagerly() and model.inputs[0].dtype == "string":
            return function(*samples)
        return model(keras.tree.flatten(samples))

    return call


def works(case, mode):
    assert "keras_tfdata_patch" not in sys.modules
    with contextlib.suppress(Exception):
        function = case.function()
        if mode.startswith("node"):
            function = as_node(function, case.samples, mode.endswith("static"))
        convert = keras.Variable if mode == "variables" else as_native
        function(*keras.tree.map_structure(convert, case.samples))
        return True
    return False


def main():
    # This one works, which shows that `works` does not fail for a reason of its own.
    assert all(works(OP_CASES[0], mode) for mode in OP_MODES)
    for cases, modes in (
        (OP_CASES, [*OP_MODES, "variables"]),
        (LAYER_CASES, LAYER_MODES),
        (ANNOTATED_CASES, ANNOTATED_MODES),
    ):
        for case in cases:
            for mode in modes:
                if exceptions.is_not_in_keras(case, mode) and works(case, mode):
                    print(f"{case.id}-{mode}")


if __name__ == "__main__":
    main()

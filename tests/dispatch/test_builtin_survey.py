"""What a built-in preprocessing layer gave without the import, it gives with it."""

import pickle

import builtin_survey as survey
import keras
import numpy as np
import pytest
from helpers import run_python, to_numpy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plain_keras(tmp_path_factory):
    path = tmp_path_factory.mktemp("survey") / "outcomes.pickle"
    run_python(survey.__file__, path)
    return pickle.loads(path.read_bytes())


def test_every_preprocessing_layer_is_surveyed():
    exported = {
        name
        for name, value in vars(keras.layers).items()
        if ".preprocessing." in getattr(value, "__module__", "")
    }
    assert exported == {subject.name for subject in survey.SUBJECTS}


def agree(subject, actual, expected):
    if actual.shape != expected.shape:
        return False
    if hasattr(subject.make(), "generator"):
        return True  # A pipeline has a stream of its own.
    return np.allclose(actual, expected, rtol=1e-6, atol=1e-5)


def fault_of(subject, dtype, form, before):
    try:
        after = survey.mapped(subject, dtype, form)
    except Exception as error:
        return f"raises {error}"
    if after.dtype != before.dtype:
        return f"gives {after.dtype} for {before.dtype}"
    if agree(subject, after, before):
        return None
    # Where the two disagree, the model's answer wins.
    layer, inputs = subject.make(), subject.inputs(subject.array(dtype))
    if subject.name == "Equalization":  # Keras takes one histogram for a batch.
        eager = np.stack([to_numpy(layer(image)) for image in inputs])
    else:
        eager = to_numpy(layer(inputs))
    return None if agree(subject, after, eager) else f"gives {after} for {before}"


@pytest.mark.parametrize("subject", survey.SUBJECTS, ids=lambda subject: subject.id)
def test_what_worked_still_does(subject, plain_keras):
    faults = {
        (dtype, form): fault_of(subject, dtype, form, before)
        for (name, dtype, form), before in plain_keras.items()
        if name == subject.id
    }
    assert {call: fault for call, fault in faults.items() if fault} == {}


def test_plain_keras_answered_most_layers(plain_keras):
    assert len({name for name, *_ in plain_keras}) > 0.9 * len(survey.SUBJECTS)

"""A text classifier that is trained on any backend, and served with its tokeniser.

It learns which package of Python's standard library a docstring is from. The
export takes raw strings and gives the package's name, in a process that has
nothing but TensorFlow.

Data: the docstrings of the Python that runs this (Python Software Foundation).
"""

import ast
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import keras
import numpy as np
from keras import layers, ops

import keras_tfdata_patch  # noqa: F401

PACKAGES = ["asyncio", "email", "logging", "unittest"]
SERVER = """
import json, sys
sys.modules["keras"] = None  # To show that it is not needed.
import tensorflow as tf

served = tf.saved_model.load(sys.argv[1])
names = served.serve(json.load(sys.stdin))
print(json.dumps([name.decode() for name in names.numpy()]))
"""


def load_docstrings():
    """Each distinct docstring and the index of its package, shuffled."""
    library, labels = Path(sysconfig.get_path("stdlib")), {}
    for label, package in enumerate(PACKAGES):
        for file in sorted((library / package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ClassDef | ast.FunctionDef):
                    if text := ast.get_docstring(node):
                        labels[text] = label
    order = np.random.default_rng(0).permutation(len(labels))
    return np.array(list(labels), object)[order], np.array([*labels.values()])[order]


def serve(path, texts):
    command = [sys.executable, "-c", SERVER, str(path)]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(texts).encode())
    )


def main():
    keras.utils.set_random_seed(0)
    texts, labels = load_docstrings()
    split = len(texts) * 4 // 5

    tokenize = layers.TextVectorization(max_tokens=4000, output_sequence_length=48)
    tokenize.adapt(texts[:split])
    model = keras.Sequential(
        [
            keras.Input((), dtype="string", name="text"),
            tokenize,
            layers.Embedding(tokenize.vocabulary_size(), 32),
            layers.GlobalMaxPooling1D(),
            layers.Dense(len(PACKAGES), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")

    # The tokeniser runs in `tf.data`, and the rest of the model natively.
    model.fit(texts[:split], labels[:split], batch_size=64, epochs=6, verbose=2)

    # The export goes from strings to strings.
    name = layers.StringLookup(vocabulary=PACKAGES, num_oov_indices=0, invert=True)
    text = keras.Input((), dtype="string", name="text")
    whole = keras.Model(text, name(ops.argmax(model(text), axis=-1)))
    path = Path("out/text_classifier")
    whole.export(path, format="tf_saved_model", verbose=False)

    served = serve(path, texts[split:].tolist())
    native = model.predict(texts[split:], verbose=0).argmax(axis=-1)
    accuracy = np.mean(np.take(PACKAGES, labels[split:]) == served)
    print(f"Accuracy of {path} on held-out docstrings: {accuracy:.1%}")
    return {"accuracy": accuracy, "served": served, "native": np.take(PACKAGES, native)}


if __name__ == "__main__":
    main()

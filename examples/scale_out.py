r"""Runs a Keras pipeline on the workers of the `tf.data` service.

The pipeline is a plain TensorFlow graph, so the workers need TensorFlow only:
no Keras backend, and not this package. Run with no argument, this starts a
dispatcher and two workers on localhost, and stops them at the end.

The service has no authentication, so run it on a network that you trust. For real
hosts, use one version of TensorFlow everywhere. On the host named `dispatcher`:

    python -c "import tensorflow as tf; s = tf.data.experimental.service; \
      s.DispatchServer(s.DispatcherConfig(port=5050)).join()"

On each worker:

    python -c "import tensorflow as tf; s = tf.data.experimental.service; \
      s.WorkerServer(s.WorkerConfig('dispatcher:5050', '$(hostname):%port%')).join()"

On the host that trains:

    python examples/scale_out.py grpc://dispatcher:5050

Data: the UCI handwritten digits (E. Alpaydin and C. Kaynak), from scikit-learn.
"""

import contextlib
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_tfdata_patch  # noqa: F401

service = tf.data.experimental.service

# A server lives until its input closes, so it ends even if this process is killed.
SERVER = """
import sys
sys.modules["keras"] = None  # TensorFlow would import it, and has no need to.
import tensorflow as tf

service = tf.data.experimental.service
if sys.argv[1] == "dispatcher":
    server = service.DispatchServer()
    print(server.target, flush=True)
else:
    server = service.WorkerServer(service.WorkerConfig(input(), "localhost:%port%"))
    print("ready", flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def local_service(num_workers=2):
    """Starts a dispatcher and its workers, and yields the dispatcher's address."""
    with contextlib.ExitStack() as stack:

        def start(role):
            command = [sys.executable, "-c", SERVER, role]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
            stack.callback(process.kill)
            return process

        def wait_for(process):
            if not (line := process.stdout.readline().strip()):
                raise RuntimeError("A server did not start. Its error is above.")
            return line

        dispatcher = start("dispatcher")
        workers = [start("worker") for _ in range(num_workers)]
        target = wait_for(dispatcher)
        for worker in workers:
            print(target.removeprefix("grpc://"), file=worker.stdin, flush=True)
            wait_for(worker)
        yield target


def make_dataset(images, labels, target):
    augment = keras.Sequential(
        [layers.RandomRotation(0.03, fill_mode="constant"), layers.GaussianNoise(0.05)]
    )

    def prepare(images, labels):
        return augment(images[..., None], training=True), labels

    return (
        tf.data.Dataset.from_tensor_slices((images, labels))
        .shuffle(len(images))
        .batch(64, drop_remainder=True)
        .map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
        # All above runs on the workers. Each goes through all the data.
        .apply(service.distribute(service.ShardingPolicy.OFF, target))
        .prefetch(tf.data.AUTOTUNE)
    )


def main(target=None):
    keras.utils.set_random_seed(0)
    digits = load_digits()
    x_train, x_test, y_train, y_test = train_test_split(
        (digits.images / 16).astype("float32"), digits.target, random_state=0
    )
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1)),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.005),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )

    with contextlib.nullcontext(target) if target else local_service() as target:
        dataset = make_dataset(x_train, y_train, target)
        images = np.concatenate([x for _ in range(2) for x, _ in dataset])
        model.fit(
            dataset.repeat(), steps_per_epoch=50, epochs=3, shuffle=False, verbose=2
        )

    distinct = len(np.unique(images, axis=0))
    _, accuracy = model.evaluate(x_test[..., None], y_test, len(x_test), verbose=0)
    print(f"Two epochs from the workers: {distinct} distinct images of {len(images)}")
    print(f"Test accuracy: {accuracy:.1%}")
    return {"images": len(images), "distinct": distinct, "accuracy": accuracy}


if __name__ == "__main__":
    main(*sys.argv[1:2])

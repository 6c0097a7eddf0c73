"""Distillation from a teacher that runs in the pipeline and changes as it does.

One digit in ten keeps its label. The teacher, an exponential moving average of
the student, computes targets for the rest. The pipeline is traced once, and
follows the teacher's weights from then on.

Data: the UCI handwritten digits (E. Alpaydin and C. Kaynak), from scikit-learn.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import keras_tfdata_patch  # noqa: F401

UNLABELLED = -1


class UpdateTeacher(keras.callbacks.Callback):
    def __init__(self, teacher, momentum=0.9):
        super().__init__()
        self.teacher, self.momentum = teacher, momentum

    def on_train_batch_end(self, batch, logs=None):
        for average, weight in zip(
            self.teacher.weights, self.model.weights, strict=True
        ):
            average.assign(self.momentum * average + (1 - self.momentum) * weight)


def make_model():
    return keras.Sequential(
        [
            keras.Input((64,)),
            layers.Dense(128, activation="relu"),
            layers.Dense(10, activation="softmax"),
        ]
    )


def make_dataset(images, labels, teacher):
    noise = layers.GaussianNoise(0.3)

    def add_targets(images, labels):
        guesses = teacher(images)
        is_labelled = labels != UNLABELLED
        targets = ops.where(is_labelled, labels, ops.argmax(guesses, axis=-1))
        # A guess counts once the teacher is sure, and for less than a label, or
        # early mistakes would outvote the labels and confirm themselves.
        is_sure = ops.max(guesses, axis=-1) > 0.8
        weights = ops.where(is_labelled, 1.0, 0.1 * is_sure)
        return noise(images, training=True), targets, weights

    return (
        tf.data.Dataset.from_tensor_slices((images, labels))
        .shuffle(len(images))
        .batch(128, drop_remainder=True)
        .map(add_targets, num_parallel_calls=tf.data.AUTOTUNE)
        .prefetch(2)  # The targets are a few steps older than the teacher.
    )


def share_with_target(dataset):
    return np.mean([weights > 0 for _, _, weights in dataset.as_numpy_iterator()])


def main():
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(
        (images / 16).astype("float32"), labels, random_state=0
    )
    y_train[len(y_train) // 10 :] = UNLABELLED

    student, teacher = make_model(), make_model()
    teacher.set_weights(student.get_weights())
    dataset = make_dataset(x_train, y_train, teacher)

    before = share_with_target(dataset)
    student.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy")
    student.fit(
        dataset.repeat(10),
        epochs=3,
        shuffle=False,
        callbacks=[UpdateTeacher(teacher)],
        verbose=2,
    )
    after = share_with_target(dataset)

    guesses = ops.convert_to_numpy(teacher(x_test)).argmax(axis=-1)
    accuracy = np.mean(guesses == y_test)
    print(f"Digits with a target: {before:.0%} before training, {after:.0%} after")
    print(f"Test accuracy of the teacher: {accuracy:.1%}")
    return {"before": before, "after": after, "accuracy": accuracy}


if __name__ == "__main__":
    main()

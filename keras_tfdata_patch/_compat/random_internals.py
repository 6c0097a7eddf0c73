"""The private parts of TensorFlow's and Keras's random state."""

from tensorflow.python.eager import context

from keras_tfdata_patch._compat.attributes import require_attributes

require_attributes(
    {f"{context.__name__}:Context": "_rng", "keras:Layer": "_seed_generators"}
)


def last_seeding() -> object:
    """Returns an object that each call of `tf.random.set_seed` replaces."""
    return context.context()._rng

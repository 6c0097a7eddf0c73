"""TensorFlow as the native backend."""

from keras_tfdata_patch._native.base import Adapter


class _TensorFlow(Adapter):
    is_foreign = False
    steps_read_cpu_state = False


ADAPTER = _TensorFlow()

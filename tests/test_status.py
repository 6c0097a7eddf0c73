"""What the status command says of GPUs, with a stand-in for one."""

from unittest import mock

import pytest
import tensorflow as tf
from helpers import NATIVE

from keras_tfdata_patch import __main__ as status

GPU = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")


@pytest.mark.parametrize(
    ("gpus", "growth", "would_fill"),
    [([], "", False), ([GPU], "true", False), ([GPU], "", NATIVE != "tensorflow")],
)
def test_warns_before_tensorflow_takes_a_gpu(gpus, growth, would_fill, capsys):
    with (
        mock.patch.dict("os.environ", TF_FORCE_GPU_ALLOW_GROWTH=growth),
        mock.patch.object(tf.config, "get_visible_devices", return_value=gpus),
        mock.patch.object(tf.config.experimental, "get_memory_growth", lambda _: None),
        mock.patch.object(tf.config, "set_visible_devices") as hide,
    ):
        status._print_gpu_advice()
    assert ("set_visible_devices" in capsys.readouterr().out) == would_fill
    assert hide.called == would_fill  # Its own self-check must not take them.

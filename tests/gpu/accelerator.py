"""Looks at where tensors and memory are."""

import os
import re
import subprocess

import tensorflow as tf

#: Exercises the tests on a CPU, where they show nothing about an accelerator.
IS_DRY_RUN = bool(os.environ.get("DRY_RUN"))


def platform_of(tensor):
    if hasattr(tensor, "devices"):
        return next(iter(tensor.devices())).platform
    name = str(getattr(tensor, "backing_device", tensor.device)).lower()
    return re.search(r"([a-z]+)(:\d+)?$", name)[1]


def megabytes_in_use():
    """On all NVIDIA GPUs, by all processes."""
    if IS_DRY_RUN:
        return 0
    command = "nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits"
    return sum(map(int, subprocess.check_output(command.split()).split()))


def hide_gpus_from_tensorflow():
    tf.config.set_visible_devices([], "GPU")


def let_tensorflow_grow():
    """Without this it takes all memory at once, and its use could not be seen."""
    gpus = tf.config.list_physical_devices("GPU")
    assert gpus or IS_DRY_RUN, "These tests need the GPU build of TensorFlow."
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)


def peak_bytes_of_tensorflow():
    return 0 if IS_DRY_RUN else tf.config.experimental.get_memory_info("GPU:0")["peak"]

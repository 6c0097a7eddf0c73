"""Runs Keras's ops and layers as TensorFlow when they are given graph tensors.

This is what the package is for. Read it in this order:

- `context` says where the current thread is, and `tracing` notices a trace begin.
- `ops` chooses a backend for each op call, and `layers` does so for each layer.
- `scopes` has the blocks that run on one side, or on the CPU.
- `hooks` names the functions by which all other parts join in.
"""

from keras_tfdata_patch._dispatch import compilers, layers, ops, settings, tracing

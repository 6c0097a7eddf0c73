"""Rewrites that may change rounding, and so are for `jit_compile` only.

Most spell out one of TensorFlow's slow kernels in ops that XLA fuses.
"""

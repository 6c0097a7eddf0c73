"""Makes the graphs of pipeline functions faster."""

from keras_tfdata_patch._patching import Patch

#: `jit_compile` is an explicit call, and needs none.
PATCHES: tuple[Patch, ...] = ()

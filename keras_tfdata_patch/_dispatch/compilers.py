"""Keeps traces from disturbing `torch.compile` in other threads.

Before each run, compiled code checks that the functions which it inlined are
still the same. So a patch that comes and goes with the traces of another thread
would make it compile again, or fail while it compiles. From the first call of
`torch.compile` on, such patches stay in place, behind a test of whether the
calling thread traces. A process that never compiles pays nothing.
"""

from typing import Any

from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, installation


def _is_checked(owner: str, attribute: str) -> bool:
    # The checks pass with these two, which would slow every op or layer down.
    is_unnoticed = attribute in ("__class__", "__getattribute__")
    return owner.startswith("keras") and not is_unnoticed


@around("torch", "compile", in_place=True, needed=native.guards_compiled_code)
def keep_patches(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Patches that come and go would fail compiled code's guards in other threads."""
    installation.keep(_is_checked)
    return original(*args, **kwargs)

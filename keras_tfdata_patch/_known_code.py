"""Tells whether a function of Keras is one that our replacement was written against.

A patch that wraps a function gets all of Keras's later changes. One that replaces
it would overrule them in silence. So `known_code.txt` has a fingerprint of each such
function in each supported release, and `make fingerprints` renews that file.
"""

import hashlib
import importlib.resources
import inspect
import re

from keras_tfdata_patch._patching import Function

_FILE = importlib.resources.files(__name__.partition(".")[0]) / "known_code.txt"
_KNOWN = frozenset(_FILE.read_text().splitlines())
#: The line of each function that has been asked about.
seen: set[str] = set()


def replaces(fix: Function) -> bool:
    """Whether `fix` never calls Keras's function, which it says by naming it `_`."""
    return next(iter(inspect.signature(fix).parameters)) == "_"


def is_known(function: Function) -> bool:
    try:
        source = inspect.getsource(function)
    except (OSError, TypeError):  # A frozen program has no source to compare.
        return str(getattr(function, "__module__", "")).startswith("keras.")
    code = re.sub(r'(?s)""".*?"""', "", source)
    lines = [x for x in map(str.strip, code.splitlines()) if x and x[0] != "#"]
    digest = hashlib.blake2b("\n".join(lines).encode(), digest_size=6).hexdigest()
    seen.add(line := f"{function.__qualname__} {digest}")
    return line in _KNOWN

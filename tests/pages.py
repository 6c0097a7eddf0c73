"""Runs the Python blocks of the manual."""

import contextlib
import re
import sys
import types

from helpers import NATIVE

BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)


def is_for_this_backend(block):
    """A block that starts with `# KERAS_BACKEND=jax` runs on that backend only."""
    only = re.match(r"# KERAS_BACKEND=(.*)", block)
    return not only or NATIVE in only[1].split(",")


def code_of(text):
    return "\n".join(filter(is_for_this_backend, BLOCK.findall(text)))


def sections_of(text):
    """The text under each second-level heading. That above the first is under ""."""
    parts = ["", *re.split(r"^## (.*)", text, flags=re.M)]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def run(text, folder):
    """Runs the blocks as one script in `folder`, and returns it as a module."""
    # AutoGraph reads a function's source, and looks up its module.
    script = folder / "page.py"
    script.write_text(code_of(text))
    module = sys.modules["page"] = types.ModuleType("page")
    with contextlib.chdir(folder):
        exec(compile(script.read_text(), script, "exec"), vars(module))
    return module

"""Renews `known_code.txt`, for the folders of Keras releases that it is given.

Run it only after you have read what a new release changed in each function that
the import names in its warning, and have brought our replacement up to date.
"""

import os
import subprocess
import sys
from pathlib import Path

FILE = Path(__file__).parents[1] / "keras_tfdata_patch" / "known_code.txt"
PROGRAM = "import keras_tfdata_patch as p; print(*p._known_code.seen, sep='\\n')"


def lines_of(folder):
    environment = os.environ | {"PYTHONPATH": folder, "KERAS_BACKEND": "jax"}
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM]
    return subprocess.check_output(command, env=environment, text=True).splitlines()


if __name__ == "__main__":
    lines = {line for folder in sys.argv[1:] for line in lines_of(folder)}
    FILE.write_text("".join(f"{line}\n" for line in sorted(lines)))

"""The private names of Keras and of TensorFlow that the core uses.

Each is checked when its module is imported, so a name that has moved stops the
import of the package, and not a training run. An optional part keeps the names that
only it needs in its own `internals.py`. The targets of patches stand in their
declarations, and are checked when those are installed.
"""


class UnsupportedBackendError(Exception):
    """Keras was started with a backend that has no adapter."""

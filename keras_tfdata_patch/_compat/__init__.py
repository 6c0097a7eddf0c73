"""Every private name of Keras and of TensorFlow that the package uses.

Each is checked when its module is imported, so a name that has moved stops the
import of the package, and not a training run. The targets of patches stand in
their rows, and are checked when those are installed.
"""


class UnsupportedBackendError(Exception):
    """Keras was started with a backend that has no adapter."""

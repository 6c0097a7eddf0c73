"""Hides this package's frames from errors, as Keras and TensorFlow hide theirs."""

import os
import traceback
import types

_FOLDER = os.path.dirname(__file__) + os.sep


def hide_own_frames(error: BaseException) -> None:
    """Takes our frames off `error`. A bare `raise` after it adds none.

    The frame that has raised `error` stays. Either framework's
    `disable_traceback_filtering()` shows all of them.
    """
    import keras  # Not before the package has checked that it can.
    import tensorflow as tf

    switches = keras.config, tf.debugging
    if not all(x.is_traceback_filtering_enabled() for x in switches):
        return
    kept = None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if kept is None or not frame.f_code.co_filename.startswith(_FOLDER):
            kept = types.TracebackType(kept, frame, -1, line)
    error.__traceback__ = kept

"""Puts the tables and weights that its functions read into a SavedModel.

TensorFlow looks for them among the attributes of `Trackable` objects. Layers are
such only on the TensorFlow backend, and their seed generators not even there. The
traced functions know better.
"""

from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import tf_internals
from keras_tfdata_patch._export import internals
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._weights import captures, mirrors


def _captured_by(function: Any) -> Iterator[Any]:
    for handle in function.graph.external_captures:
        if not hasattr(handle, "_parent_trackable"):
            continue
        owner = handle._parent_trackable()
        if isinstance(mirror := captures.origin_of(handle), mirrors.Mirror):
            mirror.refresh()  # The trace may be an old one.
        if isinstance(owner, internals.CapturableResource | tf.Variable):
            yield owner


@around(internals.GRAPH_VIEW, "_breadth_first_traversal")
def track_captured(original: Function, view: Any) -> Any:
    """TensorFlow does not find the tables and weights of native layers."""
    original(view)
    # Keras saves a copy of its variable, which is all that a session would restore.
    for children in view._children_cache.values():
        for name, child in children.items():
            if isinstance(child, keras.Variable):
                children[name] = child._value
    objects, paths = original(view)
    tracked = set(map(id, objects))
    missing = {
        id(resource): resource
        for function in objects
        if isinstance(function, tf_internals.ConcreteFunction)
        for resource in _captured_by(function)
        if id(resource) not in tracked
    }
    if not missing:
        return objects, paths
    children = view._children_cache[view.root]
    # Numbered, since a SavedModel that was loaded has such a list already.
    name = f"_captured_resources_{len(children)}"
    children[name] = tf.__internal__.tracking.wrap(list(missing.values()))
    return original(view)

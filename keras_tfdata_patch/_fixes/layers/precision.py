"""Keeps a mixed policy to the images: float16 cannot hold the number 2501.

A sample is a dictionary with `"images"`. Its other entries are its annotations.
"""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

from keras_tfdata_patch._aliases import Layer, Nest, TensorLike
from keras_tfdata_patch._dispatch import hooks, tensors
from keras_tfdata_patch._fixes.layers.methods import StandIn, is_one_of
from keras_tfdata_patch._fixes.registry import note_mend, patches
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._thread_values import ThreadValue

_HALVES = ("float16", "bfloat16")
_BOXES = re.compile(r"(.*_)?(b?box(es)?|keypoints)(_.*)?")
#: They draw positions in the compute dtype, and move boxes or weigh labels by them.
_DRAW_POSITIONS = "CutMix RandomErasing RandomPerspective RandomShear"

_spared: ThreadValue[frozenset[int]] = ThreadValue(frozenset())


def _annotations(value: Nest) -> Iterator[TensorLike]:
    """Finds the annotations of samples, and what is named for boxes or keypoints."""
    if isinstance(value, Mapping):
        named = {key for key in value if _BOXES.fullmatch(str(key))}
        named |= {"labels"} if named else set()
        for key, entry in value.items():
            is_annotation = key != "images" if "images" in value else key in named
            yield from tensors.leaves(entry) if is_annotation else _annotations(entry)
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _annotations(entry)


@around(*hooks.CALL_LAYER)
def _spare_annotations(
    original: Function, call: Function, layer: Layer, args: Any, kwargs: Any
) -> Any:
    """Annotations must not be cast, and only the call shows which those are."""
    names = inspect.signature(layer.call).parameters
    arguments = dict(zip(names, args, strict=False)) | kwargs
    # A parameter named `images` does not make a sample of the other arguments.
    arguments[""] = arguments.pop("images", None), args
    with _spared.set_to(frozenset(map(id, _annotations(arguments)))):
        return original(call, layer, args, kwargs)


@patches("keras:DTypePolicy", "convert_input")
def _convert_input(
    original: Function, policy: Any, x: TensorLike, autocast: bool, dtype: Any
) -> Any:
    """A mixed policy would cast a sample's boxes and labels with its images."""
    if autocast and id(x) in _spared.value:
        autocast = False
        if dtype in _HALVES:
            note_mend(policy.name, "It rounds float boxes and labels.")
    return original(policy, x, autocast, dtype)


def with_exact_annotations(layer: Layer) -> Any:
    """Returns a stand-in for `layer` that computes only pixels in half precision."""
    if layer.compute_dtype not in _HALVES:
        return layer
    names = ["transform_bounding_boxes", "transform_labels"]
    if is_one_of(layer, _DRAW_POSITIONS):
        names.append("get_random_transformation")
    exact = StandIn(layer, compute_dtype="float32")
    return StandIn(layer, **{name: getattr(exact, name) for name in names})

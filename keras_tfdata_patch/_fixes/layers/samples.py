"""Lets image layers take ragged batches, and keep boxes and labels exact.

A sample is a dictionary with `"images"`. Its other entries are its annotations.
A mixed policy is meant for the images only: float16 cannot hold the number 2501.
"""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals, layer_internals
from keras_tfdata_patch._core import context, tensors
from keras_tfdata_patch._core.aliases import Layer, Nest, TensorLike
from keras_tfdata_patch._fixes.common import shape_of
from keras_tfdata_patch._fixes.images import colors, ragged
from keras_tfdata_patch._fixes.layers.stand_in import StandIn
from keras_tfdata_patch._patching import Function, Patch, around

_HALVES = ("float16", "bfloat16")
_PICTURES = ("images", "segmentation_masks")
_FOR_ANNOTATIONS = (
    "transform_bounding_boxes",
    "transform_labels",
    "transform_single_bounding_box",
    "transform_single_label",
)
#: They draw positions in the compute dtype, and move boxes or weigh labels by them.
_DRAW_POSITIONS = ("CutMix", "RandomErasing", "RandomPerspective", "RandomShear")
_MIX_IMAGES = ("CutMix", "MixUp", "Mosaic")

_spared: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "spared", default=frozenset()
)
_in_float32 = contextvars.ContextVar("in_float32", default=False)


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def _is_one_of(layer: Layer, names: tuple[str, ...]) -> bool:
    return isinstance(layer, tuple(getattr(keras.layers, name, ()) for name in names))


def sparing_annotations(
    layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> contextlib.AbstractContextManager[None]:
    """Keeps this one call from casting a sample's annotations to half precision."""
    sample = args[0] if args else kwargs.get("inputs")
    spared: list[Any] = []
    if isinstance(layer, keras_internals.ImageLayer | keras.Sequential):
        if isinstance(sample, dict) and "images" in sample:
            spared = tensors.leaves([v for k, v in sample.items() if k != "images"])
    return _setting(_spared, frozenset(map(id, spared)))


@around
def convert_input(
    original: Function, policy: Any, x: TensorLike, autocast: bool, dtype: Any
) -> Any:
    spared = dtype in _HALVES and id(x) in _spared.get()
    return original(policy, x, autocast, "float32" if spared else dtype)


def compute_dtype(original: property) -> property:
    def get(layer: Layer) -> str:
        dtype: str = original.__get__(layer)
        return "float32" if dtype in _HALVES and _in_float32.get() else dtype

    return property(get)


def _with_exact_annotations(layer: Layer) -> Any:
    names = list(_FOR_ANNOTATIONS)
    if _is_one_of(layer, _DRAW_POSITIONS):
        names.append("get_random_transformation")
    in_float32 = _setting(_in_float32, True)
    return StandIn(layer, **{name: in_float32(getattr(layer, name)) for name in names})


@around
def call(original: Function, layer: Layer, data: Nest, training: Any = True) -> Any:
    if not context.in_non_native_graph():
        return original(layer, data, training)
    is_built_in = type(layer).__module__.startswith("keras.")
    caller = _with_exact_annotations(layer) if layer.compute_dtype in _HALVES else layer
    on_dense = functools.partial(original, caller, training=training)
    with _setting(colors.hues_are_wrapped, is_built_in):
        if isinstance(data, dict):
            return _call_on_sample(on_dense, layer, data)
        sample = _call_on_sample(
            lambda one: {"images": on_dense(one["images"])}, layer, {"images": data}
        )
        return sample["images"]


def _call_on_sample(on_dense: Function, layer: Layer, sample: dict[str, Nest]) -> Any:
    boxes = sample.get("bounding_boxes")
    if isinstance(boxes, dict) and layer_internals.SWAPS_PADDED_SHAPES:
        _pad(boxes)
    if isinstance(boxes, dict) and isinstance(boxes.get("boxes"), tf.Tensor):
        boxes["boxes"] = _with_four_columns(boxes["boxes"])
    pictures = {key: sample[key] for key in _PICTURES if key in sample}
    if not any(map(ragged.is_ragged, pictures.values())):
        return on_dense(sample)
    if sample["images"].shape.rank != 4:
        return on_dense(sample | tf.nest.map_structure(ragged.dense, pictures))
    if _is_one_of(layer, _MIX_IMAGES):
        return _call_on_equal_sizes(on_dense, layer, sample)
    if _has_one_histogram(layer, sample["images"]):
        return _call_on_all_pixels(on_dense, sample)
    batch = pictures | {key: sample[key] for key in sample.keys() & {"labels"}}
    if boxes is not None:
        boxes = layer_internals.densify_boxes(boxes, is_batched=True)
        batch["bounding_boxes"] = {key: boxes[key] for key in ("boxes", "labels")}
    outputs = ragged.map_images(on_dense, batch)
    if boxes is not None:
        outputs["bounding_boxes"] = boxes | outputs["bounding_boxes"]
    return sample | outputs


def _has_one_histogram(layer: Layer, images: TensorLike) -> bool:
    """Whether plain Keras takes this ragged batch, and equalizes it as a whole."""
    return (
        isinstance(layer, keras.layers.Equalization)
        and layer.data_format == "channels_last"
        and ragged.is_ragged(images)
        and images.shape[-1] is not None
    )


def _call_on_all_pixels(on_dense: Function, sample: dict[str, Nest]) -> Any:
    images = sample["images"]
    row = tf.reshape(images.flat_values, [1, 1, -1, images.shape[-1]])
    outputs = on_dense(sample | {"images": row})
    values = tf.reshape(outputs["images"], shape_of(images.flat_values))
    return outputs | {"images": images.with_flat_values(values)}


def _call_on_equal_sizes(
    on_dense: Function, layer: Layer, sample: dict[str, Nest]
) -> Any:
    message = (
        f"Layer '{layer.name}' mixes the images of a batch, so they must have one "
        "size. Put `Resizing`, `RandomCrop` or `CenterCrop` before it."
    )
    pictures = {x: sample[x] for x in _PICTURES if ragged.is_ragged(sample.get(x))}
    outputs = on_dense(
        sample | {key: ragged.unpadded(x, message) for key, x in pictures.items()}
    )
    for key, x in pictures.items():
        outputs[key] = tf.RaggedTensor.from_tensor(
            outputs[key], ragged_rank=x.ragged_rank, row_splits_dtype=x.row_splits.dtype
        )
    return outputs


def _pad(boxes: dict[str, Nest]) -> None:
    corners: Any = boxes.get("boxes")
    labels: Any = boxes.get("labels")
    if ragged.is_ragged(corners) and ragged.is_ragged(labels):
        boxes["boxes"] = corners.to_tensor(shape=[*corners.shape[:-1], 4])
        boxes["labels"] = labels.to_tensor(-1)


def _with_four_columns(boxes: TensorLike) -> TensorLike:
    """Keras checks the number of columns with a Python `if`."""
    if boxes.shape.rank and boxes.shape[-1] is None:
        return tf.ensure_shape(boxes, [*boxes.shape[:-1], 4])
    return boxes


_IMAGE_LAYER = (
    f"{layer_internals.IMAGE_LAYERS}.base_image_preprocessing_layer"
    ":BaseImagePreprocessingLayer"
)
PATCHES = (
    Patch(
        _IMAGE_LAYER,
        "call",
        call,
        reason="It refuses ragged images, and rounds boxes and labels as it does them.",
        while_tracing=True,
    ),
    Patch(
        _IMAGE_LAYER,
        "compute_dtype",
        compute_dtype,
        reason="Layers would move boxes and mix labels in half precision.",
        while_tracing=True,
    ),
    Patch(
        "keras:DTypePolicy",
        "convert_input",
        convert_input,
        reason="A mixed policy would cast a sample's boxes and labels with its images.",
        while_tracing=True,
    ),
)

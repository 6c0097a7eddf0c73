"""Graph versions of the helpers in `keras.utils` that are written in NumPy."""

from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import DType, Tensor, TensorLike
from keras_tfdata_patch._fixes import python_calls
from keras_tfdata_patch._fixes.registry import on_graph_tensors, patches
from keras_tfdata_patch._graph_helpers import after_check, as_tensor
from keras_tfdata_patch._graph_helpers import ragged_rows as rows
from keras_tfdata_patch._patching import Function


def _fixes_helper(fix: Function) -> Function:
    """Registers `fix` for the function in `keras.utils` that has its name."""
    name = fix.__name__.lstrip("_")
    return patches("keras.utils", name, in_place=True)(on_graph_tensors(fix))


@_fixes_helper
def _pad_sequences(
    _: Function,
    sequences: Any,
    maxlen: Any,
    dtype: Any,
    padding: str,
    truncating: str,
    value: Any,
) -> Tensor:
    """Keras loops over the rows in Python."""
    for name, side in {"padding": padding, "truncating": truncating}.items():
        if side not in ("pre", "post"):
            raise ValueError(f'`{name}` must be "pre" or "post". Received: {side!r}')
    batch = _as_rows(sequences)
    dtype = tf.string if np.dtype(dtype).kind in "OSU" else tf.as_dtype(np.dtype(dtype))
    if len({batch.dtype == tf.string, dtype == tf.string, _is_text(value)}) > 1:
        raise ValueError(
            "To pad strings, pass `dtype=object` and a string as `value`. Received: "
            f"sequences of {batch.dtype.name}, dtype={dtype.name}, value={value!r}"
        )
    starts, limits = batch.row_starts(), batch.row_limits()
    width = (
        tf.reduce_max(tf.pad(limits - starts, [[0, 1]])) if maxlen is None else maxlen
    )
    width = tf.cast(width, starts.dtype)
    lengths = tf.minimum(limits - starts, width)
    starts = limits - lengths if truncating == "pre" else starts
    steps = (
        tf.range(width)
        - (width - lengths if padding == "pre" else 0 * lengths)[:, None]
    )
    is_kept = (steps >= 0) & (steps < lengths[:, None])
    values = batch.values
    if rows.is_ragged(values):
        values = rows.unpadded(
            values, "The steps of all sequences must have one shape."
        )
    # The padding is one more step, in front, so that one gather does it all.
    filler = tf.fill([1, *tf.unstack(tf.shape(values))[1:]], _as_dtype(value, dtype))
    values = tf.concat([filler, _as_dtype(values, dtype)], 0)
    padded = tf.gather(values, tf.where(is_kept, starts[:, None] + steps + 1, 0))
    static = tf.get_static_value(width)
    return tf.ensure_shape(padded, [batch.shape[0], static, *batch.shape[2:]])


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or getattr(value, "dtype", None) is tf.string


def _as_rows(sequences: Any) -> Any:
    """A ragged batch from one, from a dense one, or from a list of tensors."""
    if isinstance(sequences, list | tuple):
        dtype = next((x.dtype for x in sequences if tf.is_tensor(x)), None)
        parts = [x if tf.is_tensor(x) else as_tensor(x, dtype) for x in sequences]
        if all(x.shape.rank for x in parts):
            lengths = tf.stack([tf.shape(x, tf.int64)[0] for x in parts])
            return tf.RaggedTensor.from_row_lengths(tf.concat(parts, 0), lengths)
    elif rows.is_ragged(sequences):
        return sequences
    elif (sequences := as_tensor(sequences)).shape.rank not in (0, 1):
        return tf.RaggedTensor.from_tensor(sequences)
    raise ValueError(
        "`sequences` must be a batch of sequences. To pad one, write "
        "`pad_sequences([x], maxlen)[0]`."
    )


def _as_dtype(x: TensorLike, dtype: DType) -> Tensor:
    if not tf.is_tensor(x):
        return tf.constant(
            x if dtype == tf.string else np.array(x, dtype.as_numpy_dtype)
        )
    cast = tf.cast(x, dtype)
    if not (x.dtype.is_integer and dtype.is_integer) or x.dtype == dtype:
        return cast
    message = f"A value does not fit {dtype.name}. Pass `dtype` to `pad_sequences`."
    fits = tf.reduce_all(tf.equal(tf.cast(cast, tf.int64), tf.cast(x, tf.int64)))
    return after_check(tf.Assert(fits, [message]), cast)


@_fixes_helper
def _img_to_array(_: Function, img: Any, data_format: Any, dtype: Any) -> Tensor:
    """Keras converts the image with NumPy."""
    data_format = (data_format or keras.config.image_data_format()).lower()
    if data_format not in ("channels_first", "channels_last"):
        raise ValueError(f"Unknown `data_format`: {data_format!r}")
    image = as_tensor(img, dtype or keras.config.floatx())
    if image.shape.rank not in (2, 3):
        raise ValueError(f"An image must have rank 2 or 3. Received: {image.shape}")
    image = image[..., None] if image.shape.rank == 2 else image
    return image if data_format == "channels_last" else tf.transpose(image, [2, 0, 1])


@_fixes_helper
def _load_img(original: Function, path: Any, **options: Any) -> Tensor:
    """Keras needs a Python string, and returns a Pillow image, which no graph has."""
    channels = {"rgb": [3], "rgba": [4]}.get(options["color_mode"], [])
    dtype = tf.uint8 if channels else tf.int32  # Gray images may have 16 bits.
    pixels = python_calls.run(
        "`load_img`",
        lambda name: np.asarray(original(name, **options), dtype.as_numpy_dtype),
        path,
        dtype,
    )
    return tf.ensure_shape(pixels, [*(options["target_size"] or [None] * 2), *channels])


@_fixes_helper
def _array_to_img(_: Function, **arguments: Any) -> NoReturn:
    """Keras's error would name no way out."""
    raise TypeError(
        "`array_to_img` and `save_img` need an image of Pillow's, which a graph cannot "
        "hold. Call them on what the dataset yields, or write `tf.io.encode_png`."
    )


@_fixes_helper
def _to_categorical(original: Function, x: Any, num_classes: Any) -> Any:
    """For tensors, Keras neither counts the classes nor takes floats."""
    x = as_tensor(x)
    x = x if x.dtype in (tf.int32, tf.int64) else tf.cast(x, tf.int64)
    if num_classes is None:
        num_classes = tf.reduce_max(x) + 1
    if tf.is_tensor(num_classes):
        num_classes = tf.cast(num_classes, tf.int32)
    return original(x, num_classes)

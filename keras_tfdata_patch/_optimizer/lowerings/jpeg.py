"""Decodes only the window of a JPEG that a crop keeps."""

import tensorflow as tf

from keras_tfdata_patch._core.aliases import DType, Tensor
from keras_tfdata_patch._optimizer import ir
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block, Node, Value

# Colours are interpolated from neighbours, which the window's sides would lack.
_MARGIN = 2
_Readers = dict[Value, list[Node | None]]


def decode_windows(block: Block, editor: Editor) -> None:
    """For a decoded image that is only measured, and cropped once."""
    readers, sources = block.readers(), dict[Node, list[Node]]()
    for decode in filter(_is_plain_decode, block.nodes):
        uses = _uses([decode], readers)
        crops = [use for use, _ in uses if use is None or use.type != "Shape"]
        if len(crops) == 1 and crops[0] is not None and _window_masks(crops[0]):
            sources.update((use, path) for use, path in uses if use is not None)
            editor.rewrites["decoded only a JPEG's cropped window"] += 1

    headers: dict[Node, tuple[Value, Value]] = {}

    def rule(node: Node, editor: Editor) -> list[Value] | None:
        if node not in sources:
            return None
        decode, *views = sources[node]
        if decode not in headers:
            headers[decode] = _read_header(decode, editor)
        is_jpeg, shape = headers[decode]
        if node.type == "Shape":
            dtype = node.outputs[0].dtype
            return editor.call(_with_batch_axes, shape, extra=len(views), dtype=dtype)
        whole = editor.copy(Block([decode, *views, node], node.outputs), {})
        is_possible, part = _shortcut(node, decode, is_jpeg, shape, editor)
        choice = ir.conditional(is_possible, part, whole, node.outputs)
        editor.append(choice)
        return choice.outputs

    if sources:
        editor.rewrite(block, rule)


def _is_plain_decode(node: Node) -> bool:
    return (
        node.type == "DecodeJpeg"
        and not node.pinned
        and node.attrs["channels"].i in (1, 3)
        and node.attrs["ratio"].i == 1
        and not node.attrs["try_recover_truncated"].b
    )


def _uses(path: list[Node], readers: _Readers) -> list[tuple[Node | None, list[Node]]]:
    """Each reader with the nodes before it. Keras's layers first add a batch axis."""
    uses: list[tuple[Node | None, list[Node]]] = []
    for reader in readers[path[-1].outputs[0]]:
        if reader is None or reader.pinned:
            uses.append((None, path))
        elif reader.type == "ExpandDims" and reader.inputs[1].constant == 0:
            uses += _uses([*path, reader], readers)
        else:
            uses.append((reader, path))
    return uses


def _window_masks(crop: Node) -> tuple[int, int] | None:
    """Which starts and ends are left open, if `crop` takes plain ranges."""
    if crop.type not in ("Slice", "StridedSlice") or crop.inputs[1].size is None:
        return None
    if crop.type == "Slice":
        return 0, 0
    strides, attrs = crop.inputs[3].constant, crop.attrs
    if strides is None or (strides != 1).any() or attrs["new_axis_mask"].i:
        return None
    dots = attrs["ellipsis_mask"].i
    one_axis = strides.size == crop.inputs[0].shape.rank
    if attrs["shrink_axis_mask"].i or (dots and not one_axis):
        return None
    return attrs["begin_mask"].i | dots, attrs["end_mask"].i | dots


def _read_header(decode: Node, editor: Editor) -> tuple[Value, Value]:
    """Whether the file is a JPEG, and the shape of its image."""
    (contents,), channels = decode.inputs, decode.attrs["channels"].i
    # `DecodeJpeg` also takes PNG and GIF, and the other two ops do not.
    (is_jpeg,) = editor.call(tf.io.is_jpeg, contents)
    header = editor.trace(_shape, contents, channels=channels)
    whole = editor.copy(Block([decode], decode.outputs), {})
    measure = editor.trace(tf.shape, *whole.outputs)
    other = Block(whole.nodes + measure.nodes, measure.outputs)
    choice = ir.conditional(is_jpeg, header, other, header.outputs)
    editor.append(choice)
    return is_jpeg, choice.outputs[0]


def _shortcut(
    crop: Node, decode: Node, is_jpeg: Value, shape: Value, editor: Editor
) -> tuple[Value, Block]:
    """Whether the window can be decoded alone, and what then gives the crop."""
    is_possible, start, stop = editor.call(
        _window,
        is_jpeg,
        shape,
        *crop.inputs[1:3],
        extra=crop.inputs[0].shape.rank - 3,
        masks=_window_masks(crop),
        is_strided=crop.type == "StridedSlice",
    )
    return is_possible, editor.trace(
        _decode,
        *decode.inputs,
        shape,
        start,
        stop,
        channels=decode.attrs["channels"].i,
        fancy_upscaling=decode.attrs["fancy_upscaling"].b,
        dct_method=decode.attrs["dct_method"].s,
    )


def _shape(contents: Tensor, channels: int) -> Tensor:
    height, width, _ = tf.unstack(tf.io.extract_jpeg_shape(contents), 3)
    return tf.stack([height, width, channels])


def _with_batch_axes(shape: Tensor, extra: int, dtype: DType) -> Tensor:
    shape = tf.concat([[1] * extra, shape], 0) if extra else shape
    return tf.cast(shape, dtype)


def _window(
    is_jpeg: Tensor,
    shape: Tensor,
    start: Tensor,
    stop: Tensor,
    extra: int,
    masks: tuple[int, int],
    is_strided: bool,
) -> list[Tensor]:
    shape = _with_batch_axes(shape, extra, start.dtype)
    if is_strided:
        given = start.shape[0]
        start, stop = (tf.pad(x, [[0, extra + 3 - given]]) for x in (start, stop))
        start, stop = (
            tf.where(
                [axis >= given or bool(mask >> axis & 1) for axis in range(extra + 3)],
                default,
                tf.clip_by_value(tf.where(x < 0, x + shape, x), 0, shape),
            )
            for x, mask, default in zip(
                (start, stop), masks, (shape * 0, shape), strict=True
            )
        )
    else:
        stop = tf.where(stop == -1, shape, start + stop)  # It was a size.
    is_inside = tf.reduce_all((start >= 0) & (start < stop) & (stop <= shape))
    return [is_jpeg & is_inside, tf.cast(start, tf.int32), tf.cast(stop, tf.int32)]


def _decode(
    contents: Tensor, shape: Tensor, start: Tensor, stop: Tensor, **settings: object
) -> Tensor:
    *extra, top, left, first = tf.unstack(start)
    *_, bottom, right, last = tf.unstack(stop)
    wide_left = tf.maximum(left - _MARGIN, 0)
    wide_right = tf.minimum(right + _MARGIN, shape[1])
    window = tf.stack([top, wide_left, bottom - top, wide_right - wide_left])
    image = tf.io.decode_and_crop_jpeg(contents, window, **settings)
    image = image[:, left - wide_left : right - wide_left, first:last]
    return image[(None,) * len(extra)] if extra else image

"""Takes a batch through a long chain a few samples at a time.

What the chain writes on the way then stays in the cache, where a whole batch of
floats would be mapped from the system anew. And a `where` that picks by sample
becomes one on a scalar, which computes only the side that it picks.
"""

import functools
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import ir, writing, xla_ops
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.ir import Block, Node, Value, dtype_attr
from keras_tfdata_patch._optimizer.rules import filters
from keras_tfdata_patch._optimizer.rules.channels import index_of

_FEWEST_VALUES = 2**20
# Conversions and blurs. With fewer, a whole batch at once is faster.
FEWEST_STEPS = 3
_REDUCTIONS = ("Max", "Mean", "Min", "Sum")
_RESHAPES = ("ExpandDims", "Reshape", "Squeeze")
_HSV = ("HSVToRGB", "RGBToHSV")


def cut(block: Block, editor: Editor, speed_up: Callable[[Block], None]) -> None:
    """Has `speed_up` change the body of each loop over samples."""
    for branch in block.usual_branches():
        cut(branch, editor, speed_up)
    values = (x for node in block.nodes for x in node.outputs if x.shape.rank)
    largest = max(values, key=lambda x: (x.size or 0, x.shape.rank), default=None)
    if largest is None or (size := largest.size or 0) < _FEWEST_VALUES:
        return
    most = size // ir.PIECE
    steps = max(n for n in range(1, most + 1) if largest.shape[0] % n == 0)
    if steps == 1:
        return
    members: dict[Node | None, list[int]] = {}
    for node in block.nodes:
        follows = {n for n, x in enumerate(node.inputs) if x.node in members}
        positions = _cut_inputs(node, steps) if follows or node.is_large else []
        if positions and follows.issubset(positions):  # Else it needs a whole result.
            members[node] = positions

    def replace(run: Block) -> Block | None:
        # Other ops fuse into few loops, and joining the results would cost more.
        if sum(x.type in _HSV or filters.is_small(x) for x in run.nodes) < FEWEST_STEPS:
            editor.decline("samples", "it writes too little on the way")
            return None
        editor.fire("samples", run.nodes[-1])
        return _loop(run, members, steps, editor, speed_up)

    ir.group(block, members.__contains__, replace)


def _cut_inputs(node: Node, steps: int) -> list[int]:
    """The positions of the inputs to cut, if `node` gives its results part by part."""
    values = (*node.inputs, *node.outputs)
    if node.trusted or not all(x.size for x in values):
        return []
    positions = _row_inputs(node)
    parts = (*node.outputs, *(node.inputs[position] for position in positions))
    divides = all(x.shape.rank and x.shape[0] % steps == 0 for x in parts)
    return positions if divides else []


def _row_inputs(node: Node) -> list[int]:
    inputs, shape = node.inputs, node.outputs[0].shape
    if node.type in xla_ops.BROADCASTING:
        ends = (x.shape.rank == shape.rank and x.shape[:1] == shape[:1] for x in inputs)
        return np.flatnonzero([*ends]).tolist()
    if node.type in _RESHAPES:
        return [0]
    if not inputs or shape.rank < 2 or inputs[0].shape[:1] != shape[:1]:
        return []
    if node.type == "MatMul":
        return [] if node.attrs["transpose_a"].b else [0]
    if node.type in _HSV or filters.is_small(node):
        return [0]
    if node.type == "StridedSlice":
        first, *_ = index = index_of(node) or (None,)
        has_more_axes = sum(x is not None for x in index) <= inputs[0].shape.rank
        is_whole = first == slice(None, None, 1) or (first is ... and has_more_axes)
        return [0] if is_whole else []
    if node.type in ("Pack", "Unpack"):
        rank = max(shape.rank, inputs[0].shape.rank)
        return [*range(len(inputs))] if node.attrs["axis"].i % rank else []
    if node.type in ("ConcatV2", "ReverseV2", *_REDUCTIONS):
        axes = inputs[-1].constant
        keeps_rows = axes is not None and np.all(axes % inputs[0].shape.rank)
        return [*range(len(inputs) - 1)] if keeps_rows else []
    return []


def _loop(
    run: Block,
    members: dict[Node | None, list[int]],
    steps: int,
    editor: Editor,
    speed_up: Callable[[Block], None],
) -> Block:
    def part_shape(value: Value) -> tf.TensorShape:
        return tf.TensorShape([value.shape[0] // steps, *value.shape[1:]])

    parts: dict[Value, Value] = {}
    with editor.collecting() as nodes:
        for node in run.nodes:
            inputs = list(node.inputs)
            for position in members[node]:
                x = inputs[position]
                inputs[position] = parts.setdefault(x, Value(x.dtype, part_shape(x)))
            new = Node(node.type, inputs, node.attrs)
            if node.type in _RESHAPES:
                shape = np.array(part_shape(node.outputs[0]))
                inputs = [inputs[0], editor.constant(shape, tf.int32)]
                new = Node("Reshape", inputs, {"T": dtype_attr(inputs[0].dtype)})
            editor.inference.refine(new)
            editor.append(new)
            parts.update(zip(node.outputs, new.outputs, strict=True))
    body = Block(nodes, [parts[value] for value in run.outputs])
    speed_up(body)
    given = {part: whole for whole, part in parts.items() if part.node is None}
    free = [x for x in body.free_values() if not x.made_by("Const")]

    def step(inputs: tuple[Tensor, ...], index: Tensor) -> list[Tensor]:
        tensors = dict(zip(free, inputs, strict=True))
        for part in filter(given.__contains__, free):
            start = tf.one_hot(0, part.shape.rank, index * part.shape[0])
            tensors[part] = tf.slice(tensors[part], start, part.shape)
        return writing.write_body(body, tensors)

    def write(*inputs: Tensor) -> list[Tensor]:
        return writing.joined(functools.partial(step, inputs), steps, body.outputs)

    loop = Node("Loop", [given.get(x, x) for x in free], function=write)
    return Block([loop], loop.returning(run.outputs).outputs)

"""Takes images of unknown size through a kernel in pieces of one static size.

XLA compiles again for each shape. But where ops treat each pixel by itself, the
pixels can be put in one long row and cut anywhere. One kernel then serves all
sizes, and what it writes on the way stays in the cache.

Here a tensor's *places* are its axes up to the last of unknown size, and its
*channels* are those after it. So a place of a clip of unknown length is a frame.
"""

import math
from collections.abc import Callable

import tensorflow as tf

from keras_tfdata_patch._aliases import Tensor
from keras_tfdata_patch._optimizer import ir, writing, xla_ops
from keras_tfdata_patch._optimizer.editing import Editor
from keras_tfdata_patch._optimizer.equal_shapes import EqualShapes
from keras_tfdata_patch._optimizer.ir import PIECE, Block, Node, Value

# The loop and the joining of the pieces, in units of one element of a result.
_COST = 2.5
_WITHIN_A_PLACE = (
    *("Bitcast", "ConcatV2", "ExpandDims", "HSVToRGB", "Pack", "PreventGradient"),
    *("RGBToHSV", "Reshape", "Squeeze", "StridedSlice", "Unpack"),
)


def _channels(value: Value) -> tuple[int, ...]:
    sizes = value.shape.as_list()
    return tuple(sizes[len(sizes) - sizes[::-1].index(None) :])


def _cut_inputs(node: Node) -> list[Value]:
    """Returns the inputs of `node` that may differ from place to place."""
    if node.type == "GatherV2":
        return node.inputs[1:2]
    if node.type in ("ExpandDims", "Reshape", "StridedSlice"):
        return node.inputs[:1]
    return node.inputs[:-1] if node.type == "ConcatV2" else node.inputs


class _Finder:
    """Tells which nodes treat each place by itself."""

    def __init__(self, shapes: EqualShapes) -> None:
        self.shapes = shapes

    def places(self, value: Value) -> list[int]:
        """Returns symbols for the sizes of the places, without leading axes of 1."""
        sizes = self.shapes.symbolic(value)[: value.shape.rank - len(_channels(value))]
        return sizes[next(axis for axis, size in enumerate(sizes) if size != 1) :]

    def is_member(self, node: Node) -> bool:
        if node.type not in (*xla_ops.BROADCASTING, *_WITHIN_A_PLACE, "GatherV2"):
            return False
        result, inputs = node.outputs[0], _cut_inputs(node)
        if result.size is not None or not result.may_be_large:
            return False
        if any(x.shape.rank is None for x in inputs):
            return False
        if any(x is result for x, _ in self.shapes.origins(result).values()):
            return False  # Its size is not known until it has been computed.
        if node.type == "BiasAdd":  # It broadcasts only along a last axis.
            return node.attrs["data_format"].s == b"NHWC" and bool(result.shape[-1])
        if node.type in xla_ops.BROADCASTING:
            return True
        if any(
            x.constant is None
            for x in node.inputs[xla_ops.COMPILED_IN.get(node.type, slice(0))]
        ):
            return False
        if node.type == "GatherV2":
            table, _, axis = node.inputs
            is_few = table.size is not None or node.trusted
            if not is_few or axis.constant != 0 or node.attrs["batch_dims"].i:
                return False
        return all(
            x.size is None and self.places(x) == self.places(result) for x in inputs
        )


def cut(block: Block, editor: Editor, speed_up: Callable[[Block], None]) -> None:
    """Has `speed_up` change the body of each loop over pieces."""
    if not block.has_unknown_sizes():
        return
    finder = _Finder(EqualShapes(block, editor.inference))

    def replace(run: Block) -> Block | None:
        loop = _Loop(run, finder, editor)
        if reason := loop.objection():
            editor.decline("pieces", reason)
            return None
        editor.fire("pieces", run.nodes[-1], saves=2)
        speed_up(loop.body)
        return loop.in_place_of_run()

    def visit(block: Block) -> None:
        for branch in block.usual_branches():
            visit(branch)
        ir.group(block, finder.is_member, replace)

    visit(block)


class _Loop:
    """A run, as a body that works on one piece."""

    def __init__(self, run: Block, finder: _Finder, editor: Editor) -> None:
        self._run, self._finder, self._editor = run, finder, editor
        made = [value for node in run.nodes for value in node.outputs]
        self._length = max(PIECE // max(math.prod(_channels(x)) for x in made), 1)
        #: The piece of an outer value, for each number of channel axes and of axes.
        self._pieces: dict[tuple[Value, int, int], Value] = {}
        self.body = run.copy({})
        inside = set(run.nodes)
        for old, node in zip(run.nodes, self.body.nodes, strict=True):
            for value in _cut_inputs(old):
                if value.node not in inside and (piece := self._piece(value, old)):
                    node.inputs = [piece if x is value else x for x in node.inputs]

    def _piece(self, value: Value, reader: Node) -> Value | None:
        like = reader.outputs[0] if reader.type in xla_ops.BROADCASTING else value
        count = len(_channels(like))
        rank = max(value.shape.rank, count)
        sizes = [1] * (rank - value.shape.rank) + value.shape.as_list()
        places, channels = sizes[: rank - count], sizes[rank - count :]
        if all(size == 1 for size in places):
            return None
        shape = [1] * (like.shape.rank - count - 1) + [self._length, *channels]
        key = value, count, len(shape)
        return self._pieces.setdefault(key, Value(value.dtype, tf.TensorShape(shape)))

    def objection(self) -> str | None:
        places = (self._finder.places(node.outputs[0]) for node in self._run.nodes)
        if len(set(map(tuple, places))) > 1:
            return "its tensors may differ in size"
        if not all(piece.size for piece in self._pieces.values()):
            return "the number of channels of an operand is unknown"
        self.body = self._editor.copy(self.body, {})
        spread = [x for (y, *_), x in self._pieces.items() if self._is_spread(y)]
        extra: float = sum(x.size or 0 for x in spread)
        extra += _COST * sum(x.size or 0 for x in self.body.outputs)
        if sum(map(xla_ops.cost_without_xla, self.body.nodes)) < extra:
            return "it is too little work to pay for the loop"
        return None

    def _is_spread(self, value: Value) -> bool:
        """Whether it has to be broadcast to all places."""
        like = self._run.outputs[0]
        return value.size is not None or self._finder.places(
            value
        ) != self._finder.places(like)

    def in_place_of_run(self) -> Block:
        like, shapes = self._run.outputs[0], self._finder.shapes
        with self._editor.collecting() as nodes:
            shape = _measure(like, shapes, self._editor)
        rank = len(self._finder.places(like))
        end = like.shape.rank - len(_channels(like))
        pieces = set(self._pieces.values())
        whole = [
            x
            for x in self.body.free_values()
            if x not in pieces and not x.made_by("Const")
        ]
        cut = [value for value, *_ in self._pieces]

        def is_large(shape: Tensor) -> list[Tensor]:
            return [tf.reduce_prod(shape[:end]) >= self._length]

        def write(shape: Tensor, *inputs: Tensor) -> list[Tensor]:
            given = dict(zip(whole, inputs, strict=False))
            return self._write(shape[end - rank : end], given, inputs[len(whole) :])

        check = Node("Check", [shape], function=is_large)
        check.returning([Value(tf.bool, tf.TensorShape([]))])
        loop = Node("Loop", [shape, *whole, *cut], function=write)
        fast = Block([loop], loop.returning(self._run.outputs).outputs)
        choice = ir.fast_or_plain(check, fast, self._run)
        return Block(nodes + choice.nodes, choice.outputs)

    def _write(
        self, places: Tensor, whole: dict[Value, Tensor], inputs: tuple[Tensor, ...]
    ) -> list[Tensor]:
        length, count = self._length, tf.reduce_prod(places)
        rows = {}
        for ((_, axes, _), piece), x in zip(self._pieces.items(), inputs, strict=True):
            channels = piece.shape[piece.shape.rank - axes :].as_list()
            ones = [1] * max(x.shape.rank - axes - places.shape[0], 0)
            shape = tf.concat(
                [tf.constant(ones, tf.int32), places, tf.constant(channels, tf.int32)],
                0,
            )
            rows[piece] = tf.reshape(tf.broadcast_to(x, shape), [-1])

        def step(index: Tensor) -> list[Tensor]:
            # The last piece reaches back into the one before it.
            start = tf.minimum(index * length, count - length)
            tensors = dict(whole)
            for piece, row in rows.items():
                size = piece.shape.num_elements()
                part = tf.slice(row, [start * (size // length)], [size])
                tensors[piece] = tf.reshape(part, piece.shape)
            results = writing.write_body(self.body, tensors)
            skipped = index * length - start
            return [tf.reshape(x, (length, -1))[skipped:] for x in results]

        steps = (count + length - 1) // length
        results = writing.joined(step, steps, self.body.outputs)
        return [
            tf.reshape(x, _shape_like(value, places))
            for x, value in zip(results, self._run.outputs, strict=True)
        ]


def _shape_like(value: Value, places: Tensor) -> Tensor:
    channels = _channels(value)
    ones = [1] * (value.shape.rank - len(channels) - places.shape[0])
    return tf.stack([*ones, *tf.unstack(places), *channels])


def _measure(x: Value, shapes: EqualShapes, editor: Editor) -> Value:
    """The shape of `x`, which need not be computed for it."""
    origins = shapes.origins(x)
    tensors = list(dict.fromkeys(tensor for tensor, _ in origins.values()))
    sizes = tuple(
        (tensors.index(origins[axis][0]), origins[axis][1]) if size is None else size
        for axis, size in enumerate(x.shape)
    )
    return editor.call(_sizes, *tensors, sizes=sizes)[0]


def _sizes(*tensors: Tensor, sizes: tuple[int | tuple[int, int], ...]) -> Tensor:
    """Each size is a number, or says which axis of which tensor has it."""
    shapes = [tf.shape(tensor) for tensor in tensors]
    return tf.stack([n if isinstance(n, int) else shapes[n[0]][n[1]] for n in sizes])

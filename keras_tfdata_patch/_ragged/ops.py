"""Chooses how each op takes a ragged batch: on its values, or row by row.

An op that would mix rows is left to TensorFlow, which has a few such ops for
ragged tensors. The others are refused.
"""

import dataclasses
import functools
import inspect
import math
from typing import Any, NoReturn

import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Nest, TensorLike
from keras_tfdata_patch._compat.attributes import require_attributes
from keras_tfdata_patch._dispatch import context, errors, hooks, tensors
from keras_tfdata_patch._graph_helpers import as_tensor, shape_of
from keras_tfdata_patch._graph_helpers import ragged_images as images
from keras_tfdata_patch._graph_helpers import ragged_rows as rows
from keras_tfdata_patch._patching import Function, around

require_attributes(
    {"tensorflow:raw_ops": "RaggedTensorFromVariant RaggedTensorToVariant"}
)


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Each value of the result depends on one value of each operand.
_POINTWISE = _names("""
    abs absolute add angle arccos arccosh arcsin arcsinh arctan arctan2 arctanh
    binary_crossentropy bitwise_and bitwise_invert bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor cbrt ceil celu clip conj conjugate copy
    copysign cos cosh deg2rad divide divide_no_nan elu empty_like equal erf erfc erfinv
    exp exp2 expm1 fabs float_power floor floor_divide fmax fmin fmod full_like gammainc
    gcd gelu greater greater_equal hard_shrink hard_sigmoid hard_silu hard_tanh
    heaviside hypot i0 imag isclose isfinite isinf isnan isneginf isposinf isreal lcm
    ldexp leaky_relu left_shift less less_equal lgamma log log10 log1p log2 log_sigmoid
    logaddexp logaddexp2 logical_and logical_not logical_or logical_xor maximum minimum
    mod multiply nan_to_num negative nextafter not_equal ones_like power rad2deg real
    reciprocal relu relu6 right_shift round rsqrt select selu sigmoid sign signbit silu
    sin sinc sinh soft_shrink softplus softsign sparse_plus sparse_sigmoid sqrt square
    squareplus stop_gradient subtract tan tanh tanh_shrink threshold true_divide trunc
    where zeros_like
""")
#: They look each value of this argument up, and their other arguments are tables.
_LOOKUPS = {
    "digitize": "x",
    "isin": "x1",
    "one_hot": "x",
    "searchsorted": "values",
    "take": "indices",
}
#: They have no `axis`, and work on the last one, or the last two.
_ON_LAST_AXIS = _names("extract_sequences fft irfft rfft stft top_k")
_ON_LAST_TWO_AXES = _names("cdist fft2 ifft2 matmul tril triu")
#: They have no `axis`, and take the first one for the batch.
_BATCHED = _names("""
    adaptive_average_pool adaptive_max_pool average_pool categorical conv
    conv_transpose depthwise_conv dot_product_attention fliplr hsplit hstack istft
    max_pool separable_conv
""")
#: TensorFlow has fast versions of these for ragged tensors, along any axis.
_TENSORFLOWS = _names("all any concatenate max mean min prod sum")
#: Whatever their `axis`, their result depends on all steps of a row.
_SEE_ALL_STEPS = _names("multi_hot unique")
#: Arguments that all rows share, whatever their rank.
_SHARED = _names("depthwise_kernel kernel pad_width pointwise_kernel")
#: They fail on an empty row, so they are not given one.
_NEED_A_STEP = (
    _ON_LAST_AXIS
    | _BATCHED
    | _names("""
        argmax argmin median nanargmax nanargmin nanmedian nanpercentile nanquantile
        percentile quantile
    """)
)
_AXES = _names("axis axes axis1 axis2 source destination")
_SHAPES = ("shape", "newshape")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class RaggedSize:
    """What `ops.shape` has for a ragged axis, so that a draw can take its shape."""

    batch: TensorLike
    axis: int

    def __repr__(self) -> str:
        return "ragged"

    def refuse(self, *_: Any) -> NoReturn:
        raise errors.for_ragged_batch(
            f"Axis {self.axis} of a ragged batch has no one size to compute with."
        )

    __index__ = __array__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = refuse


@dataclasses.dataclass(frozen=True)
class _Call:
    op: Function
    bound: inspect.BoundArguments

    @property
    def given(self) -> dict[str, Any]:
        return self.bound.arguments

    def __call__(self, changes: dict[str, Any]) -> Any:
        bound = inspect.BoundArguments(self.bound.signature, self.given | changes)
        return self.op(*bound.args, **bound.kwargs)


@around(*hooks.IS_BEYOND_NATIVE)
def is_ragged_size(original: Function, value: Any) -> bool:
    """A draw that is given the shape of a ragged batch must be ragged."""
    return isinstance(value, RaggedSize) or original(value)


@around(*hooks.CALL_OP)
def call_op(original: Function, op: Function, args: Any, kwargs: Any) -> Any:
    """Most ops refuse a ragged batch, and some mix its rows."""
    if op.__name__ in images.OPS:
        op = functools.update_wrapper(functools.partial(images.image_by_image, op), op)
    leaves = tensors.leaves((args, kwargs))
    is_ragged = any(isinstance(x, tf.RaggedTensor | RaggedSize) for x in leaves)
    if not (is_ragged and context.in_non_native_graph()):
        return original(op, args, kwargs)
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    name, call = op.__name__, _Call(op, bound)
    if any(isinstance(x, RaggedSize) for x in leaves):
        return _with_ragged_shape(name, call)
    if name == "shape":
        sizes = enumerate(call({}))
        (batch,) = rows.ragged_in(leaves)
        return tuple(RaggedSize(batch, i) if n is None else n for i, n in sizes)
    if name in ("map", "vectorized_map"):
        return _map(*call.given.values())
    if name == "einsum":
        return _einsum(op, *args, **kwargs)
    if any(map(callable, leaves)):
        return call({})  # A branch or a loop, whose errors are its own.
    try:
        return _route(name, call)
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise errors.for_ragged_batch(
            f"`{name}` cannot take a ragged batch with these arguments. Most ops take "
            "one if they keep its rows apart, as with an `axis` other than 0.",
            error,
        ) from error


def _route(name: str, call: _Call) -> Any:
    given = call.given
    batches = rows.ragged_in(given)
    batch = max(batches, key=_rank)
    if _is_pointwise(name, given):
        return _pointwise(call, given)
    if len(batches) == 1 and (key := _looked_up(name, given)):
        return rows.map_values(call, {key: batch})
    if name == "reshape":
        return _reshape(call, batch, given["newshape"])
    if name == "dropout" and _is_batch_size(given["noise_shape"][0], batch):
        one = {"noise_shape": (1, *given["noise_shape"][1:])}
        return rows.map_rows(lambda x: call(one | {"inputs": x}), batch).joined()
    axes = _axes(name, given, _rank(batch))
    if name in _TENSORFLOWS or (name == "take" and rows.is_ragged(given["indices"])):
        return call({})
    if axes and 0 not in axes:
        return _along(axes, name, call, batch)
    outer = set(range(batch.ragged_rank + 1))
    over_all_steps = axes >= outer or given.get("axis", ()) is None
    if "keepdims" in given and len(batches) == 1 and over_all_steps:
        values = batch.flat_values[(None,) * batch.ragged_rank]
        return call(tensors.map_leaves(lambda x: values if x is batch else x, given))
    return call({})


def _along(axes: set[int], name: str, call: _Call, batch: TensorLike) -> Any:
    operands = _with_a_row_each(name, call.given, _rank(batch))
    given = [x for x in tensors.leaves(operands) if tf.is_tensor(x)]
    if min(axes) > batch.ragged_rank and name not in _SEE_ALL_STEPS:
        if all(_is_like(x, batch) for x in given):
            return rows.map_values(call, operands)
    return rows.joined(rows.map_rows(call, operands, _for_empty(name, call.given)))


def _for_empty(name: str, given: dict[str, Any]) -> float | None:
    """The result for an empty row, unless the op has one of its own."""
    if name == "multi_hot":
        return 0  # It would take the maximum of nothing.
    reflects = name == "pad" and given["mode"] != "constant"
    return math.nan if name in _NEED_A_STEP or reflects else None


def _is_pointwise(name: str, given: dict[str, Any]) -> bool:
    if name == "dropout":
        return given["noise_shape"] is None
    return name in _POINTWISE and not (name == "where" and given["x1"] is None)


def _looked_up(name: str, given: dict[str, Any]) -> str | None:
    """The argument of a lookup whose values are ragged."""
    if name == "take" and given["axis"] not in (None, 0, -_rank(given["x"])):
        return None
    if name == "one_hot" and given["axis"] != -1:
        return None
    key = _LOOKUPS.get(name, "")
    return key if rows.is_ragged(given.get(key)) else None


def _rank(value: TensorLike) -> int:
    return len(value.shape) if hasattr(value, "shape") else np.ndim(value)


def _pointwise(call: Function, operands: Nest) -> Any:
    """Broadcasts what varies along a ragged axis, and calls on the values."""
    first = max(rows.ragged_in(operands), key=_rank)
    inner = first.shape.rank - first.ragged_rank - 1

    def is_spread(x: TensorLike) -> bool:
        return rows.is_ragged(x) or (hasattr(x, "shape") and _rank(x) > inner)

    if any(is_spread(x) and not _is_like(x, first) for x in tensors.leaves(operands)):
        shapes = [
            tf.shape(as_tensor(x), first.row_splits.dtype)
            for x in filter(is_spread, tensors.leaves(operands))
        ]
        shape = functools.reduce(tf.broadcast_dynamic_shape, shapes)
        operands = tensors.map_leaves(
            lambda x: tf.broadcast_to(as_tensor(x), shape) if is_spread(x) else x,
            operands,
        )
    return rows.map_values(call, operands, check=False)  # It keeps every step.


def _is_like(x: TensorLike, batch: TensorLike) -> bool:
    return (
        rows.is_ragged(x)
        and (x.shape.rank, x.ragged_rank) == (batch.shape.rank, batch.ragged_rank)
        and x.shape[1 : x.ragged_rank + 1] == batch.shape[1 : x.ragged_rank + 1]
    )


def _axes(name: str, given: dict[str, Any], rank: int) -> set[int]:
    """The axes that an op works along. The set is empty for all, or for unknown."""
    if name in _ON_LAST_AXIS or _multiplies_by_matrix(name, given):
        return {rank - 1}
    if name in _ON_LAST_TWO_AXES:
        return {rank - 2, rank - 1}
    if name in _BATCHED:
        return set(range(1, rank))
    if name == "pad" and len(given["pad_width"]) == rank:
        return _changed(given["pad_width"], [0] * rank)
    if name == "tile" and len(counts := tensors.leaves(given["repeats"])) <= rank:
        return _changed([1] * (rank - len(counts)) + counts, [1] * rank)
    if name == "transpose" and given["axes"] is not None:
        return _changed([axis % rank for axis in given["axes"]], range(rank))
    axes = tensors.leaves([given[key] for key in given.keys() & _AXES])
    if name == "tensordot" or not all(isinstance(x, int | np.integer) for x in axes):
        return set()
    adds_axis = name in ("expand_dims", "one_hot", "stack")
    return {axis % (rank + adds_axis) for axis in axes}


def _multiplies_by_matrix(name: str, given: dict[str, Any]) -> bool:
    if name in ("dot", "matmul") or (name == "tensordot" and given["axes"] == 1):
        return not rows.is_ragged(given["x2"]) and _rank(given["x2"]) <= 2
    return False


def _changed(settings: Any, neutral: Any) -> set[int]:
    """Returns the axes that a setting changes, or any but 0 if it changes none."""
    return {
        axis
        for axis, (setting, same) in enumerate(zip(settings, neutral, strict=True))
        if any(tf.is_tensor(x) or np.any(x != same) for x in tensors.leaves(setting))
    } or {1}


def _with_a_row_each(name: str, given: dict[str, Any], rank: int) -> dict[str, Any]:
    """The arguments that have the batch's first axis."""

    def has_rows(x: TensorLike) -> bool:
        return rows.is_ragged(x) or (hasattr(x, "shape") and _rank(x) == rank)

    shared = set(_SHARED)
    if name == "take":
        shared.add("indices")
    if _multiplies_by_matrix(name, given):
        shared.add("x2")
    return {
        key: tensors.map_leaves(as_tensor, value)
        for key, value in given.items()
        if key not in shared and any(map(has_rows, tensors.leaves(value)))
    }


def _with_ragged_shape(name: str, call: _Call) -> Any:
    """Runs a draw, a constructor or a reshape that is given a ragged batch's shape."""
    key = next((key for key in _SHAPES if key in call.given), "")
    shape = tensors.leaves(call.given.get(key, ()))
    size, *_ = (x for x in tensors.leaves(call.given) if isinstance(x, RaggedSize))
    batch, start = size.batch, size.batch.ragged_rank + 1
    expected = batch.shape.as_list()[:start]
    if len(shape) < start or not all(map(_is_size, shape, expected, range(start))):
        size.refuse()

    def on_values(given: dict[str, Any]) -> Any:
        return call(given | {key: (*shape_of(given[key])[:start], *shape[start:])})

    steps = [tf.shape(batch.flat_values)[0], *[1] * (len(shape) - start)]
    operands = call.given | {key: batch.with_flat_values(tf.zeros(steps, tf.bool))}
    route = rows.map_values if name == "reshape" else _pointwise
    with _checking_batch_size(shape[0], batch):
        return route(on_values, operands)


def _is_batch_size(size: Any, batch: TensorLike) -> bool:
    return size is None or tf.is_tensor(size) or size == batch.shape[0]


def _is_size(size: Any, expected: int | None, axis: int) -> bool:
    if isinstance(size, RaggedSize):
        return size.axis == axis
    if axis == 0 and tf.is_tensor(size):
        return True
    return isinstance(size, int) and size == expected


def _reshape(call: _Call, batch: TensorLike, shape: Any) -> Any:
    """TensorFlow would make `(batch_size, -1)` of all values, across the rows."""
    count, *sizes = tf.unstack(shape) if tf.is_tensor(shape) else tensors.leaves(shape)
    if not (sizes and _is_batch_size(count, batch)):
        return call({})
    shaped = {"newshape": (1, *sizes)}
    with _checking_batch_size(count, batch):
        return rows.map_rows(lambda x: call(shaped | {"x": x}), batch, 0).joined()


def _checking_batch_size(size: Any, batch: TensorLike) -> Any:
    message = "A shape for a ragged batch must begin with the size of that batch."
    is_equal = tf.equal(batch.nrows(tf.int64), tf.cast(size, tf.int64))
    return tf.control_dependencies([tf.Assert(is_equal, [message])])


def _einsum(op: Function, subscripts: str, *operands: Any, **kwargs: Any) -> Any:
    inputs, _, output = subscripts.replace(" ", "").partition("->")
    terms = list(zip(inputs.split(","), map(as_tensor, operands), strict=True))
    batched = {i: x for i, (term, x) in enumerate(terms) if term[:1] == output[:1]}
    is_first = all(output[:1] not in term.lstrip(".")[1:] for term, _ in terms)
    if not is_first or len(rows.ragged_in(batched)) < len(rows.ragged_in(operands)):
        raise errors.for_ragged_batch(
            "`einsum` takes a ragged batch only if its axis comes first in the "
            f"operands that have it, and in the result. Received: '{subscripts}'"
        )

    def on_row(row: dict[int, Any]) -> Any:
        return op(
            subscripts, *(row.get(i, x) for i, x in enumerate(operands)), **kwargs
        )

    return rows.map_rows(on_row, batched).joined()


def _map(fn: Function, batch: Nest) -> Any:
    def on_row(row: Nest) -> Any:
        outputs = fn(tensors.map_leaves(lambda x: x[0], row))
        return tensors.map_leaves(lambda y: as_tensor(y)[None], outputs)

    return rows.joined(rows.map_rows(on_row, tensors.map_leaves(as_tensor, batch)))

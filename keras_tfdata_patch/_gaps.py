"""Faults in Keras's TensorFlow backend, closed for graph tensors only.

Each fix takes Keras's function, and hands over to it whatever it gets right.
Some code ran as TensorFlow without us: all of it on that backend, and Keras's
preprocessing layers on any. A fix that would change a result there is marked
`changes_results`, and is off there.
"""

import functools
import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch import _compat, _scope
from keras_tfdata_patch._patching import Function, around

_fixes: dict[Function, Function] = {}
_changing_fixes: dict[Function, Function] = {}


def closed(function: Function) -> Function:
    """Returns the version of a TensorFlow backend op to use on graph tensors."""
    if _compat.ON_TENSORFLOW or _scope.state.in_keras_data_layer:
        return _fixes.get(function, function)
    return _changing_fixes.get(function) or _fixes.get(function, function)


def _backend_op(module: str, name: str) -> Any:
    """Keras's own function, or `None` if this release has none."""
    if module == "random":
        return vars(_compat.TENSORFLOW_TWINS["keras.src.backend"].random).get(name)
    return vars(_compat.tensorflow_ops(module)).get(name)


def _closes(
    module: str, *names: str, changes_results: bool = False
) -> Callable[[Function], Function]:
    def register(fix: Function) -> Function:
        fixes = _changing_fixes if changes_results else _fixes
        for original in filter(None, (_backend_op(module, name) for name in names)):
            fixes[original] = functools.partial(fix, original)
        return fix

    return register


_tensor = _backend_op("core", "convert_to_tensor")
#: Python integers for the static dimensions, and tensors for the others.
_shape = _backend_op("core", "shape")


def _is_static(*tensors: Any) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in tensors)


def _promoted(*values: Any) -> list[Any]:
    tensors = [_tensor(value) for value in values]
    dtype = keras.backend.result_type(*(tensor.dtype.name for tensor in tensors))
    return [tf.cast(tensor, dtype) for tensor in tensors]


def _int32_vector(values: Any) -> Any:
    if isinstance(values, list | tuple) and values:
        return tf.stack([tf.cast(value, tf.int32) for value in values])
    return tf.cast(values, tf.int32)


def _between(x: Any, start: Any, stop: Any, axis: int) -> Any:
    return x[(*[slice(None)] * (axis % x.shape.rank), slice(start, stop))]


# NumPy functions.


@_closes("numpy", "array_split")
def _array_split(
    original: Function, x: Any, indices_or_sections: int, axis: int = 0
) -> Any:
    """Keras multiplies a list by a tensor, and silently gets one piece."""
    x, count = _tensor(x), indices_or_sections
    if x.shape[axis] is not None:
        return original(x, count, axis)
    sizes = (tf.shape(x)[axis] + tf.range(count - 1, -1, -1)) // count
    return tf.split(x, sizes, axis=axis, num=count)


@_closes("numpy", "split", "vsplit", "hsplit", "dsplit")
def _split(
    original: Function, x: Any, indices_or_sections: Any, *args: Any, **kwargs: Any
) -> Any:
    """Keras subtracts the last index from an unknown size."""
    x = _tensor(x)
    axes = {"vsplit": 0, "hsplit": min(1, x.shape.rank - 1), "dsplit": 2}
    axis = axes.get(original.__name__, args[0] if args else kwargs.get("axis", 0))
    if isinstance(indices_or_sections, int) or x.shape[axis] is not None:
        return original(x, indices_or_sections, *args, **kwargs)
    edges = [None, *tf.unstack(_int32_vector(indices_or_sections)), None]
    return [_between(x, *ends, axis) for ends in itertools.pairwise(edges)]


@_closes("numpy", "gcd", "lcm")
def _gcd_and_lcm(original: Function, x1: Any, x2: Any) -> Any:
    """Keras broadcasts to a static shape."""
    if _is_static(_tensor(x1), _tensor(x2)):
        return original(x1, x2)
    x1, x2 = _promoted(x1, x2)
    if not x1.dtype.is_integer:
        raise TypeError(f"Arguments to `{original.__name__}` must be integers.")
    if not x1.dtype.is_unsigned:
        x1, x2 = tf.abs(x1), tf.abs(x2)
    x1, x2 = x1 + tf.zeros_like(x2), x2 + tf.zeros_like(x1)

    def euclid(a: Any, b: Any) -> Any:
        return tf.where(b == 0, a, b), a % tf.maximum(b, 1)

    divisor, _ = tf.while_loop(lambda a, b: tf.reduce_any(b != 0), euclid, (x1, x2))
    return divisor if original.__name__ == "gcd" else x1 // tf.maximum(divisor, 1) * x2


@_closes("numpy", "isin")
def _isin(
    _: Function, x1: Any, x2: Any, assume_unique: bool = False, invert: bool = False
) -> Any:
    """Keras tests the sizes with a Python `if`, which fails in any graph."""
    x1, x2 = _promoted(x1, x2)
    candidates = tf.unique(tf.reshape(x2, [-1])).y
    found = tf.reduce_any(tf.equal(x1[..., None], candidates), axis=-1)
    return ~found if invert else found


@_closes("numpy", "isfinite", "isinf", "isnan")
def _test_for_special_values(original: Function, x: Any) -> Any:
    """For integers, Keras fills a static shape."""
    if isinstance(x, tf.Tensor) and (x.dtype.is_integer or x.dtype.is_bool):
        x = tf.cast(x, tf.float32)
    return original(x)


@_closes("numpy", "select", changes_results=True)
def _select(
    original: Function, condlist: Any, choicelist: Any, default: Any = 0
) -> Any:
    """Keras promotes by NumPy's rules, which make float64 of integers and floats."""
    choices = [_tensor(choice) for choice in choicelist]
    kind = type(default) if type(default) in (int, float) else _tensor(default).dtype
    dtype = keras.backend.result_type(*(x.dtype for x in choices), kind)
    choices = [tf.cast(choice, dtype) for choice in choices]
    return original(condlist, choices, _tensor(default, dtype))


@_closes("numpy", "sum", "prod", "nansum", "nanprod", "trace", changes_results=True)
def _accumulate(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras accumulates uint8 in uint32, but on PyTorch in int32."""
    if _compat.NATIVE == "torch" and tf.is_tensor(x) and x.dtype == tf.uint8:
        x = tf.cast(x, tf.int32)
    return original(x, *args, **kwargs)


@_closes("numpy", "roll")
def _roll(original: Function, x: Any, shift: Any, axis: Any = None) -> Any:
    """Keras takes only Python integers as the shift along an axis."""
    if axis is None or not any(map(tf.is_tensor, tf.nest.flatten(shift))):
        return original(x, shift, axis)
    shifts, axes = (tf.reshape(_int32_vector(each), [-1]) for each in (shift, axis))
    return tf.roll(_tensor(x), shifts + 0 * axes, axes + 0 * shifts)  # Broadcast.


@_closes("numpy", "digitize")
def _digitize(original: Function, x: Any, bins: Any) -> Any:
    """Keras iterates over the bins, which a graph cannot do with a tensor.

    It also rounds integer bins to float32, unlike other backends.
    """
    if not any(map(tf.is_tensor, tf.nest.flatten(bins))):
        if _compat.ON_TENSORFLOW or np.asarray(bins).dtype.kind != "i":
            return original(x, bins)

    def search(values: Any) -> Any:
        edges, values = _promoted(bins, values)
        found = tf.searchsorted(edges, tf.reshape(values, [-1]), side="right")
        return tf.reshape(found, _shape(values))

    if isinstance(x, tf.SparseTensor | tf.RaggedTensor):
        return x.with_values(_digitize(original, x.values, bins))
    return search(x)


@_closes("numpy", "searchsorted", changes_results=True)
def _searchsorted(
    original: Function, sorted_sequence: Any, values: Any, side: str = "left"
) -> Any:
    """Keras does not promote, and answers in int64 if the length is unknown."""
    return tf.cast(original(*_promoted(sorted_sequence, values), side), tf.int32)


@_closes("numpy", "bartlett")
def _bartlett(_: Function, x: Any) -> Any:
    """Keras tests the length with a Python `if`, which fails in any graph."""
    length = tf.cast(x, tf.float32)
    middle = (length - 1) / 2
    window = 1 - tf.math.divide_no_nan(tf.abs(tf.range(length) - middle), middle)
    return tf.cast(window, keras.config.floatx())


@_closes("numpy", "tri")
def _tri(
    original: Function, N: Any, M: Any = None, k: Any = 0, dtype: Any = None
) -> Any:
    """Keras compares the sizes with a Python `if`."""
    if not any(map(tf.is_tensor, (N, M, k))):
        return original(N, M, k, dtype)
    N, M, k = (tf.cast(n, tf.int32) for n in (N, N if M is None else M, k))
    below = tf.range(M) <= tf.range(N)[:, None] + k
    return tf.cast(below, dtype or keras.config.floatx())


@_closes("numpy", "vectorize")
def _vectorize(
    _: Function, pyfunc: Function, *, excluded: Any = None, signature: str | None = None
) -> Function:
    """Keras's version refuses every argument that has an axis to map over."""

    def vectorized(*args: Any, **kwargs: Any) -> Any:
        mapped = [i for i in range(len(args)) if i not in (excluded or ())]
        tensors = [_tensor(args[i]) for i in mapped]
        core_ranks = [0] * len(mapped)
        if signature is not None:
            groups = re.findall(r"\((.*?)\)", signature.partition("->")[0])
            core_ranks = [len(re.findall(r"\w+", group)) for group in groups]
        ranks = [x.shape.rank - n for x, n in zip(tensors, core_ranks, strict=True)]
        # Broadcasting a value of each loop shape keeps what is known statically.
        loop_shape = _shape(
            sum(tf.zeros(_shape(x)[:n]) for x, n in zip(tensors, ranks, strict=True))
        )

        def as_rows(x: Any, rank: int) -> Any:
            core_shape = _shape(x)[rank:]
            x = tf.broadcast_to(x, loop_shape + core_shape)
            return tf.reshape(x, (math.prod(loop_shape), *core_shape))

        def call(row: Sequence[Any]) -> Any:
            arguments = dict(enumerate(args)) | dict(zip(mapped, row, strict=True))
            return pyfunc(*arguments.values(), **kwargs)

        return tf.nest.map_structure(
            lambda rows: tf.reshape(rows, loop_shape + _shape(rows)[1:]),
            tf.vectorized_map(call, list(map(as_rows, tensors, ranks))),
        )

    return vectorized


@around
def call_view_as_complex(original: Function, operation: Any, x: Any) -> Any:
    """`ViewAsComplex.call` multiplies a float by `1j`, which TensorFlow refuses."""
    if _scope.routing() and tf.is_tensor(x):
        return keras.ops.view_as_complex(x)
    return original(operation, x)


# Linear algebra and neural networks.


@around
def allow_unknown_sizes(original: Function, *matrices: Any) -> None:
    """Keras's shape checks take an unknown size for a wrong one."""
    # TensorFlow's kernels make the same checks when the graph runs.
    if not (_scope.routing() and any(None in tuple(x.shape) for x in matrices)):
        original(*matrices)


@_closes("linalg", "lstsq")
def _lstsq(original: Function, a: Any, b: Any, rcond: Any = None) -> Any:
    """Keras takes the default `rcond` from the static shape."""
    a, b = _tensor(a), _tensor(b)
    if (_is_static(a) and a.shape[0] == b.shape[0]) or a.shape.rank != 2:
        return original(a, b, rcond)
    s, u, v = tf.linalg.svd(a)
    epsilon = np.finfo(s.dtype.as_numpy_dtype).eps
    if rcond is None:
        rcond = epsilon * tf.cast(tf.reduce_max(tf.shape(a)), s.dtype)
    rcond = tf.cast(rcond, s.dtype)
    cutoff = tf.where(rcond < 0, epsilon, rcond) * s[0]
    inverse = tf.where(s >= cutoff, tf.math.reciprocal_no_nan(s), tf.zeros_like(s))
    pseudo_inverse = tf.matmul(v * tf.cast(inverse, a.dtype), u, adjoint_b=True)
    return tf.tensordot(pseudo_inverse, b, axes=1)


@_closes("linalg", "lu_factor", changes_results=True)
def _lu_factor(_: Function, a: Any) -> Any:
    """Keras returns a permutation, where it promises LAPACK's row swaps."""
    lu, wanted = tf.linalg.lu(a)
    size = _shape(wanted)[-1]
    places = tf.range(size)

    def swap(step: Any, rows: Any, pivots: Any) -> Any:
        row = tf.gather(wanted, [step], axis=-1)
        pivot = tf.argmax(rows == row, axis=-1, output_type=tf.int32)[..., None]
        rows = tf.where(places == pivot, tf.gather(rows, [step], axis=-1), rows)
        rows = tf.where(places == step, row, rows)
        pivots = tf.where(places == step, pivot, pivots)
        return step + 1, *(tf.ensure_shape(x, wanted.shape) for x in (rows, pivots))

    start = tf.ensure_shape(tf.zeros_like(wanted) + places, wanted.shape)
    return lu, tf.while_loop(lambda step, *_: step < size, swap, (0, start, start))[2]


@_closes("nn", "batch_normalization", "moments", changes_results=True)
def _in_floats(original: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras computes in the dtype of the input, even if that is an integer."""
    if _tensor(x).dtype.is_integer:
        x = tf.cast(x, keras.config.floatx())
    return original(x, *args, **kwargs)


@_closes("nn", "unfold")
def _unfold(
    original: Function,
    input: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Any:
    """Keras reshapes to a static shape."""
    if _is_static(_tensor(input)):
        return original(input, kernel_size, dilation, padding, stride)
    window, rates, margins, strides = (
        np.broadcast_to(pair, 2).tolist()
        for pair in (kernel_size, dilation, padding, stride)
    )
    images = tf.transpose(input, [0, 2, 3, 1])
    images = tf.pad(images, [[margin] * 2 for margin in (0, *margins, 0)])
    patches = tf.image.extract_patches(
        images, [1, *window, 1], [1, *strides, 1], [1, *rates, 1], "VALID"
    )
    batch, height, width, depth = _shape(patches)
    patches = tf.reshape(
        patches, (batch, height * width, math.prod(window), _shape(images)[-1])
    )
    return tf.reshape(
        tf.transpose(patches, [0, 3, 2, 1]), (batch, depth, height * width)
    )


# Images.

_ORDERS = {"nearest": 0, "bilinear": 1}
_INTO_RANGE: dict[str, Function] = {
    "constant": lambda index, size: tf.clip_by_value(index, 0, size - 1),
    "nearest": lambda index, size: tf.clip_by_value(index, 0, size - 1),
    "wrap": lambda index, size: index % size,
    "mirror": lambda index, size: (
        size - 1 - tf.abs(index % tf.maximum(2 * size - 2, 1) - (size - 1))
    ),
    "reflect": lambda index, size: tf.minimum(
        index % (2 * size), (-1 - index) % (2 * size)
    ),
}


def _interpolate(
    inputs: Any, coordinates: Sequence[Any], order: int, fill_mode: str, fill_value: Any
) -> Any:
    """Samples each of a batch of inputs along the axes that follow the batch axis."""
    dtype = coordinates[0].dtype if coordinates[0].dtype.is_floating else tf.float32
    neighbours = []
    for coordinate in (tf.cast(coordinate, dtype) for coordinate in coordinates):
        if order == 0:
            neighbours.append([(tf.round(coordinate), tf.ones_like(coordinate))])
        else:
            low = tf.floor(coordinate)
            share = coordinate - low
            neighbours.append([(low, 1 - share), (low + 1, share)])
    sizes = _shape(inputs)[1 : 1 + len(coordinates)]
    per_channel = (..., *[None] * (inputs.shape.rank - 1 - len(coordinates)))
    total: Any = 0
    for corner in itertools.product(*neighbours):
        wanted = [tf.cast(index, tf.int32) for index, _ in corner]
        inside = tf.stack(list(map(_INTO_RANGE[fill_mode], wanted, sizes)), axis=-1)
        values = tf.cast(tf.gather_nd(inputs, inside, batch_dims=1), dtype)
        if fill_mode == "constant":
            valid = tf.reduce_all(inside == tf.stack(wanted, axis=-1), axis=-1)
            values = tf.where(valid[per_channel], values, tf.cast(fill_value, dtype))
        weight: Any = math.prod(share for _, share in corner)
        total += values * weight[per_channel]
    return tf.cast(tf.round(total) if inputs.dtype.is_integer else total, inputs.dtype)


@_closes("image", "map_coordinates")
def _map_coordinates(
    original: Function,
    inputs: Any,
    coordinates: Any,
    order: int,
    fill_mode: str = "constant",
    fill_value: Any = 0.0,
) -> Any:
    """Keras takes the bounds from the static shape."""
    inputs, coordinates = _tensor(inputs), _tensor(coordinates)
    rank = inputs.shape.rank
    if coordinates.shape[:1].as_list() == [None]:
        coordinates = tf.ensure_shape(coordinates, [rank, *coordinates.shape[1:]])
    valid = order in (0, 1) and fill_mode in _INTO_RANGE and coordinates.shape.rank > 1
    if _is_static(inputs) or not valid or coordinates.shape[0] != rank:
        return original(inputs, coordinates, order, fill_mode, fill_value)
    per_axis = tf.unstack(coordinates[:, None])
    return _interpolate(inputs[None], per_axis, order, fill_mode, fill_value)[0]


def _as_batch(images: Any, data_format: str | None) -> tuple[Any, Function]:
    """`images` as a channels-last batch, and the function that undoes this."""
    flip = (data_format or keras.config.image_data_format()) == "channels_first"
    single = images.shape.rank == 3

    def restore(batch: Any) -> Any:
        batch = tf.transpose(batch, [0, 3, 1, 2]) if flip else batch
        return tf.ensure_shape(batch[0] if single else batch, images.shape)

    batch = images[None] if single else images
    return tf.transpose(batch, [0, 2, 3, 1]) if flip else batch, restore


def _arguments(function: Function, *args: Any, **kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


@_closes("image", "perspective_transform", changes_results=True)
def _round_integers(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keras rounds blended integers down, where other backends take the nearest."""
    given = _arguments(original, *args, **kwargs)
    images = _tensor(given["images"])
    if not images.dtype.is_integer or given["interpolation"] != "bilinear":
        return original(*args, **kwargs)
    blended = original(**given | {"images": tf.cast(images, tf.float32)})
    return tf.saturate_cast(tf.round(blended), images.dtype)


@_closes("image", "affine_transform", changes_results=True)
def _affine_transform(original: Function, *args: Any, **kwargs: Any) -> Any:
    """With `fill_mode="wrap"`, TensorFlow's kernel does not blend across the seam."""
    given = _arguments(original, *args, **kwargs)
    if given["fill_mode"] != "wrap" or given["interpolation"] not in _ORDERS:
        return _round_integers(original, *args, **kwargs)
    images, transform = _tensor(given["images"]), _tensor(given["transform"])
    if images.shape.rank not in (3, 4) or transform.shape.rank not in (1, 2):
        return original(*args, **kwargs)
    batch, restore = _as_batch(images, given["data_format"])
    count, height, width, _ = _shape(batch)
    transform = tf.broadcast_to(tf.cast(transform, tf.float32), (count, 8))
    a0, a1, a2, b0, b1, b2, c0, c1 = tf.unstack(transform[:, None, None], 8, axis=-1)
    x, y = (tf.cast(tf.range(size), tf.float32) for size in (width, height))
    y = y[:, None]
    depth = c0 * x + c1 * y + 1
    points = [(b0 * x + b1 * y + b2) / depth, (a0 * x + a1 * y + a2) / depth]
    return restore(
        _interpolate(batch, points, _ORDERS[given["interpolation"]], "wrap", 0)
    )


@_closes("image", "elastic_transform")
def _elastic_transform(original: Function, images: Any, *args: Any, **kw: Any) -> Any:
    """Keras takes an unknown batch for a batch of one, and drops the other images.

    It also rounds `sigma` down for the size of its blur, unlike other backends.
    """
    images = _tensor(images)
    given = _arguments(original, images, *args, **kw)
    valid = given["interpolation"] in _ORDERS and given["fill_mode"] in _INTO_RANGE
    works = _compat.ON_TENSORFLOW and _is_static(images)
    if works or not valid or images.shape.rank not in (3, 4):
        return original(images, *args, **kw)

    batch, restore = _as_batch(images, given["data_format"])
    count, height, width, _ = _shape(batch)
    alpha, sigma = (tf.cast(given[name], tf.float32) for name in ("alpha", "sigma"))
    reach = 6 * (tf.floor(sigma) if _compat.ON_TENSORFLOW else sigma)
    size = tf.cast(reach, tf.int32) | 1
    # PyTorch draws the two axes apart. The others use one field for both.
    fields = 2 if _compat.NATIVE == "torch" else 1
    noise = _backend_op("random", "normal")(
        (count, height, width, fields), dtype="float32", seed=given["seed"]
    )
    shifts = alpha * _backend_op("image", "gaussian_blur")(
        noise * sigma, (size, size), (sigma, sigma), "channels_last"
    )
    rows = tf.cast(tf.range(height), tf.float32)[:, None] + shifts[..., -1]
    columns = tf.cast(tf.range(width), tf.float32) + shifts[..., 0]
    order, fill = _ORDERS[given["interpolation"]], given["fill_value"]
    return restore(
        _interpolate(batch, [rows, columns], order, given["fill_mode"], fill)
    )


def without_numpy_conversion(ops: Any) -> Any:
    """`keras.ops` for `MixUp`, which needlessly asks for its draws as arrays."""

    class Ops:
        def __getattr__(self, name: str) -> Any:
            return getattr(ops, name)

        def convert_to_numpy(self, x: Any) -> Any:
            return x if tf.is_symbolic_tensor(x) else ops.convert_to_numpy(x)

    return Ops()


# Loops and slices.


@_closes("core", "fori_loop")
def _fori_loop(
    original: Function, lower: Any, upper: Any, body_fun: Function, init_val: Any
) -> Any:
    """Keras compares an int32 counter with a bound that may be int64."""
    if tf.is_tensor(upper) and _tensor(lower).dtype != upper.dtype:
        lower, upper = _promoted(lower, upper)
    return original(lower, upper, body_fun, init_val)


@around
def call_for_every_step(
    original: Function, layer: Any, inputs: Any, training: Any = None, mask: Any = None
) -> Any:
    """`TimeDistributed.call` takes the batch size for an unknown number of steps."""
    applies = _scope.routing() and (_scope.in_pipeline() or not _compat.ON_TENSORFLOW)
    if not applies or inputs.shape[1] is not None:
        return original(layer, inputs, training, mask)

    def step(index: Any) -> Any:
        step_mask = None if mask is None else mask[:, index, None]
        return original(layer, inputs[:, index, None], training, step_mask)[:, 0]

    model = _outputs_without_running(lambda: step(0))
    outputs = tf.map_fn(
        step,
        tf.range(tf.shape(inputs)[1]),
        fn_output_signature=tf.TensorSpec.from_tensor(model),
    )
    return tf.transpose(outputs, [1, 0, *range(2, outputs.shape.rank)])


@_closes("core", "remat")
def _remat(original: Function, f: Function) -> Function:
    """TensorFlow's version refuses keyword arguments, such as `training`."""
    # A pipeline keeps no activations for a backward pass, so nothing is lost.
    return f if _scope.in_pipeline() else original(f)


def _outputs_without_running(function: Function) -> Any:
    """What `function` returns, good for its structure, shapes and dtypes only."""
    if tf.executing_eagerly():
        return function()
    outputs = []

    def trace() -> Any:
        outputs.append(function())
        return 0

    tf.cond(tf.constant(False), trace, lambda: 0)
    return outputs[0]


@_closes("core", "scan", changes_results=True)
def _scan(
    original: Function,
    f: Function,
    init: Any,
    xs: Any = None,
    length: Any = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> Any:
    """Keras gives the outputs the carry's structure, and drops any beyond it."""
    if not callable(f) or (xs is None and length is None):
        return original(f, init, xs, length, reverse, unroll)

    def each(convert: Function, *structures: Any) -> Any:
        return tf.nest.map_structure(
            lambda x, *rest: None if x is None else convert(x, *rest),
            *structures,
            check_types=False,
        )

    init, xs = each(_tensor, init), each(_tensor, xs)
    count = _shape(tf.nest.flatten(xs)[0])[0] if length is None else length
    static_count = count if isinstance(count, int) else None
    count = tf.cast(count, tf.int32)
    model = _outputs_without_running(
        lambda: each(_tensor, f(init, each(lambda x: x[0], xs))[1])
    )

    def step(done: Any, carry: Any, arrays: Any) -> Any:
        index = count - 1 - done if reverse else done
        carry, y = f(carry, each(lambda x: x[index], xs))
        carry = each(lambda x, new: tf.ensure_shape(new, x.shape), init, carry)
        return done + 1, carry, each(lambda a, y: a.write(index, y), arrays, y)

    arrays = each(
        lambda y: tf.TensorArray(y.dtype, count, element_shape=y.shape), model
    )
    _, carry, arrays = tf.while_loop(
        lambda done, *_: done < count, step, (0, init, arrays)
    )
    return carry, each(
        lambda y, a: tf.ensure_shape(a.stack(), [static_count, *y.shape]), model, arrays
    )


@_closes("core", "associative_scan")
def _associative_scan(
    original: Function, f: Function, elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """For an unknown length Keras nests 48 `cond`s, which take a minute to build."""
    parts = [_tensor(part) for part in tf.nest.flatten(elems)]
    if parts[0].shape[axis] is not None or not _scope.in_pipeline():
        return original(f, elems, reverse, axis)
    length = tf.shape(parts[0])[axis]

    def oriented(parts: Sequence[Any]) -> list[Any]:
        return [tf.reverse(part, [axis]) if reverse else part for part in parts]

    def double(reach: Any, parts: Sequence[Any]) -> Any:
        earlier, later = (
            tf.nest.pack_sequence_as(elems, [_between(x, a, b, axis) for x in parts])
            for a, b in ((None, length - reach), (reach, None))
        )
        return 2 * reach, [
            tf.ensure_shape(
                tf.concat([_between(x, None, reach, axis), y], axis), x.shape
            )
            for x, y in zip(parts, tf.nest.flatten(f(earlier, later)), strict=True)
        ]

    _, parts = tf.while_loop(lambda n, _: n < length, double, (1, oriented(parts)))
    return tf.nest.pack_sequence_as(elems, oriented(parts))


@_closes("core", "slice_update", changes_results=True)
def _slice_update(_: Function, inputs: Any, start_indices: Any, updates: Any) -> Any:
    """Keras's XLA op compiles anew for each shape, and takes a negative start for 0."""
    inputs = _tensor(inputs)
    updates = _tensor(updates, inputs.dtype)
    start, room = _int32_vector(start_indices), tf.shape(inputs) - tf.shape(updates)
    start = tf.clip_by_value(
        tf.where(start < 0, start + tf.shape(inputs), start), 0, room
    )
    margins = tf.stack([start, room - start], axis=1)
    covered = tf.pad(tf.ones_like(updates, tf.bool), margins)
    padded = tf.pad(updates, margins, constant_values=tf.zeros((), inputs.dtype))
    return tf.ensure_shape(tf.where(covered, padded, inputs), inputs.shape)


# Draws.


def _draw_shape(shape: Any) -> Any:
    """TensorFlow cannot pack int32 and int64 sizes into one shape."""
    if isinstance(shape, list | tuple):
        return [tf.cast(n, tf.int32) if tf.is_tensor(n) else n for n in shape]
    return shape


@_closes("random", "beta", "binomial", "gamma", "normal", "truncated_normal", "uniform")
def _float_draw(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Keras refuses a parameter whose dtype is not the one that it draws in."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    dtype = tf.as_dtype(given.get("dtype") or keras.config.floatx())
    if dtype == tf.bfloat16 and original.__name__ in ("beta", "gamma"):
        dtype = tf.float32
    names = given.keys() - {"shape", "dtype", "seed"}
    tensors = [name for name in names if tf.is_tensor(given[name])]
    if original.__name__ == "binomial":
        # Its parameters need only agree with each other.
        wide = any(given[name].dtype == tf.float64 for name in tensors)
        dtype = tf.float64 if wide else tf.float32
    given.update({name: tf.cast(given[name], dtype) for name in tensors})
    return original(**given | {"shape": _draw_shape(given["shape"])})


@_closes("random", "randint")
def _randint(
    original: Function,
    shape: Any,
    minval: Any,
    maxval: Any,
    dtype: Any = "int32",
    seed: Any = None,
) -> Any:
    """Keras needs scalar bounds, of the very dtype that it draws in."""
    shape = _draw_shape(shape)
    working = tf.int32 if tf.as_dtype(dtype) == tf.int32 else tf.int64
    low, high = (_tensor(bound, working) for bound in (minval, maxval))
    if not (low.shape.rank or high.shape.rank):
        return original(shape, low, high, dtype, seed)
    low, high = tf.cast(low, tf.int64), tf.cast(high, tf.int64)
    bits = original(shape, 0, tf.int64.max, "int64", seed)
    return tf.cast(low + bits % tf.maximum(high - low, 1), dtype)


@_closes("random", "dropout")
def _dropout(
    original: Function,
    inputs: Any,
    rate: Any,
    noise_shape: Any = None,
    seed: Any = None,
) -> Any:
    """Keras tests the rate with a Python `if`."""
    if not tf.is_tensor(rate):
        return original(inputs, rate, noise_shape, seed)
    inputs, rate = _tensor(inputs), tf.cast(rate, tf.float32)
    sizes = _shape(inputs)
    if noise_shape is not None:
        sizes = [sizes[axis] if n is None else n for axis, n in enumerate(noise_shape)]
    noise = _backend_op("random", "uniform")(sizes, dtype="float32", seed=seed)
    scaled = inputs * tf.cast(tf.math.reciprocal_no_nan(1 - rate), inputs.dtype)
    return tf.where(noise >= rate, scaled, tf.zeros_like(inputs))

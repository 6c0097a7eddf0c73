"""A call of each public function. Draws have their own table, at the end."""

import functools

import keras
import numpy as np
from keras import ops

from .cases import (
    FUNCTIONS,
    IDS,
    IMAGES,
    SEQUENCES,
    UNIT,
    VOLUMES,
    Case,
    M,
    N,
    X,
    Y,
    floats,
    ints,
)

OP_CASES = []
DRAW_CASES = []
#: The name and the arguments of each first case that only calls an op on arrays.
PLAIN_CALLS = []


class Constant:
    """An array that is closed over, as a kernel is, and not read from the dataset."""

    def __init__(self, array):
        self.array = array


def _bind(function, args, kwargs, *samples, **seed):
    samples = iter(samples)

    def fill(leaf):
        if isinstance(leaf, Constant):
            return ops.convert_to_tensor(leaf.array)
        return next(samples) if isinstance(leaf, np.ndarray) else leaf

    args, kwargs = keras.tree.map_structure(fill, (args, kwargs))
    return function(*args, **kwargs, **seed)


def _add(table, prefix, names, *args, via=None, variant="", **kwargs):
    """Adds `op(*args, **kwargs)`, or `via(op, *args)`, for each of the names.

    The NumPy arrays among the arguments come from the dataset.
    """
    leaves = keras.tree.flatten((args, kwargs))
    samples = tuple(leaf for leaf in leaves if isinstance(leaf, np.ndarray))
    for name in (f"{prefix}.{name}" for name in names.split()):
        function = functools.partial(via, FUNCTIONS[name]) if via else FUNCTIONS[name]
        make = functools.partial(functools.partial, _bind, function, args, kwargs)
        table.append(Case(name, make, samples, variant))
        is_plain = not (via or variant or any(map(callable, leaves)))
        if is_plain and table is OP_CASES and name != "ops.convert_to_numpy":
            PLAIN_CALLS.append((name, args, kwargs))


op = functools.partial(_add, OP_CASES, "ops")
image = functools.partial(_add, OP_CASES, "ops.image")
activation = functools.partial(_add, OP_CASES, "activations")


def rows(x):
    return ops.shape(x)[0]


def unsigned(op, x, **kwargs):
    """The vectors of a decomposition are defined only up to their signs."""
    return tuple(ops.abs(part) for part in op(x, **kwargs))


def by_eigenvalue(op, x):
    values, vectors = (part[0] for part in op(x))
    order = ops.argsort(ops.real(values))
    return ops.take(values, order), ops.take(ops.abs(vectors), order, axis=1)


def partitioned(op, x):
    """Only the pivot's place is defined, and on which side the others lie."""
    order = op(x, 1)
    return order[:, :2], ops.sort(order[:, 2:])


def doubled_gradient(op, x):
    identity = op(lambda x: (x, lambda *args, upstream=None: 2 * _one(args, upstream)))
    return ops.grad(lambda x: ops.sum(identity(x) * x))(x)


def _one(args, upstream):
    return args[0] if upstream is None else upstream


SPECIAL = np.array([[0, np.nan, 1, -2], [np.inf, 3, -1, 2], [5, -np.inf, 0, 4]], "f4")
HOLES = np.where(np.eye(3, 4) == 1, np.nan, X).astype("float32")
HALVES = np.arange(-6, 6, dtype="float32").reshape(3, 4) / 2
MASK, OTHER_MASK = X > 0, Y > 0
VECTOR, OTHER_VECTOR = floats(4), floats(4, seed=1)
SQUARE = floats(3, 3)
DEFINITE = SQUARE @ SQUARE.T + np.eye(3, dtype="float32")
MATRICES = np.stack([DEFINITE, DEFINITE + 1])
COMPLEX = (X + 1j * Y).astype("complex64")
SIGNALS = floats(2, 16)
ROW_IDS = np.array([2, 0, 2], "int32")
POINTS = np.array([[0, 1], [2, 3], [1, 0]], "int32")
HEADS = floats(2, 4, 2, 4)
LOGITS, LENGTHS = floats(2, 4, 3), np.array([4, 3], "int32")
KERNEL = Constant(floats(3, 3, 3, 2))
CORNERS = np.tile(np.array([[0, 0], [0, 7], [7, 0], [7, 7]], "float32"), (2, 1, 1))
AFFINE = np.array([[1, 0.2, 0.7, -0.1, 0.9, 0.4, 0, 0]] * 2, "float32")
BRANCHES = (lambda: ops.ones(4), lambda: -ops.ones(4))

ACTIVATIONS = """celu elu gelu glu hard_shrink hard_sigmoid hard_silu hard_tanh
    leaky_relu log_sigmoid log_softmax relu relu6 selu sigmoid silu soft_shrink softmax
    softplus softsign sparse_plus sparse_sigmoid sparsemax squareplus tanh
    tanh_shrink"""
UNARY = """abs absolute angle arcsinh arctan cbrt ceil copy cos cosh deg2rad erf erfc
    exp exp2 expm1 fabs floor i0 negative rad2deg reciprocal sign signbit sin sinc sinh
    square tan trunc"""
BINARY = """add arctan2 copysign divide divide_no_nan floor_divide fmax fmin fmod
    heaviside hypot logaddexp logaddexp2 maximum minimum mod multiply subtract
    true_divide"""
REDUCTIONS = """max min argmax argmin count_nonzero logsumexp mean median prod ptp
    std sum var average"""
NAN_REDUCTIONS = """nanargmax nanargmin nanmax nanmean nanmedian nanmin nanprod nanstd
    nansum nanvar nancumprod nancumsum"""

# Element by element.
activation(ACTIVATIONS + " exponential linear mish", X)
activation("threshold", X, 0.5, -1.0)
activation("get deserialize", X, via=lambda op, x: op("relu")(x))
activation("serialize", X, via=lambda op, x: keras.activations.get(op(ops.relu))(x))
op(ACTIVATIONS, X)
op(UNARY, X)
op(BINARY, X, Y)
op("arccos arcsin arctanh erfinv lgamma log log10 log1p log2 rsqrt sqrt", UNIT)
op("arccosh", UNIT + 1)
op("float_power power polar", UNIT, Y)
op("gammainc", UNIT, UNIT + 1)
op("nextafter", X, Y, via=lambda op, x, y: op(x, y) - x)
op("ldexp", X, N)
op("round", HALVES)
op("threshold", X, 0.5, -1.0)
op("clip", X, -1.0, 0.5)
op("isfinite isinf isnan isneginf isposinf nan_to_num", SPECIAL)
op("conj conjugate imag isreal real view_as_real", COMPLEX)
op("view_as_complex", floats(3, 2))
op("equal greater greater_equal less less_equal not_equal", IDS, N)
op("allclose isclose", X, np.maximum(X, Y))
op("bitwise_and bitwise_or bitwise_xor gcd lcm isin", M, N)
op("bitwise_left_shift bitwise_right_shift left_shift right_shift", M, N)
op("bitwise_invert bitwise_not", M)
op("logical_and logical_or logical_xor", MASK, OTHER_MASK)
op("logical_not", MASK)
op("where", MASK, X, Y)
op("select", [MASK, OTHER_MASK], [X, Y], 7.0)
op("cast", X, "int32")
op("saturate_cast", X * 200, "uint8")
op("view", X, "int32")

# Along the leading axis, because that is the unknown one.
op(REDUCTIONS + " argsort cumprod cumsum diff flip normalize sort trapezoid", X, axis=0)
op(NAN_REDUCTIONS, HOLES, axis=0)
op("all any", MASK, axis=0)
op("quantile", X, 0.3, axis=0)
op("percentile", X, 30.0, axis=0)
op("nanquantile", HOLES, 0.3, axis=0)
op("nanpercentile", HOLES, 30.0, axis=0)
op("moments", X, [0])
op("array_split", X, 2)
op("split vsplit", X, [1])
op("repeat roll", X, 2, axis=0)
op("take", X, ROW_IDS, axis=0)
op("take_along_axis", X, IDS % 3, axis=0)
op("append", X, Y, axis=0)
op("segment_max segment_min segment_prod segment_sum", X, ROW_IDS // 2, 2)

# Shapes and indices.
op("array convert_to_tensor stop_gradient ones_like zeros_like", X)
op("diag diagonal fliplr flipud ravel rot90 trace transpose tril triu", X)
op("is_tensor ndim shape size dtype convert_to_numpy", X)
op("column_stack concatenate dstack hstack stack vstack", [X, Y])
op("diagflat vander", VECTOR)
op("meshgrid", VECTOR, OTHER_VECTOR)
op("hsplit", X, 2)
op("dsplit", SEQUENCES, 3)
op("unstack expand_dims", X, axis=1)
op("squeeze", X[:, :1], axis=1)
op("moveaxis swapaxes", X, 0, 1)
op("reshape", X, (-1, 2))
op("rearrange", SEQUENCES, "b t c -> b (c t)")
op("broadcast_to", X, (2, 3, 4))
op("tile", X, (2, 2))
op("pad", X, ((1, 2), (0, 1)))
op("get_item", X, 1)
op("slice", X, (1, 1), (2, 2))
op("slice_update", X, (1, 1), floats(2, 2))
op("scatter", POINTS, floats(3), (3, 4))
op("scatter_update", X, POINTS, floats(3))
op("nonzero unique", IDS)
op("bincount", IDS[0])
op("histogram", X.ravel(), 4)
op("digitize", X, Constant(np.sort(VECTOR)))
op("searchsorted", np.sort(VECTOR), OTHER_VECTOR)
op("argpartition", X, via=partitioned)
op("top_k", X, 2)
op("in_top_k", ROW_IDS, X, 2)
op("unravel_index", IDS[0], (2, 2))
op("one_hot multi_hot", IDS, 5)

# Constructors, given something from the element so that they run in the graph.
op("bartlett blackman hamming hanning", np.array(5, "int32"))
op("kaiser", np.array(5, "int32"), 2.0)
op("arange eye identity tri", X, via=lambda op, x: op(rows(x)))
op("ones zeros", X, via=lambda op, x: op(ops.shape(x)))
op("empty", X, via=lambda op, x: ops.zeros_like(op(ops.shape(x))))
op("empty_like", X, via=lambda op, x: ops.zeros_like(op(x)))
op("full", (2, 3), np.array(1.5, "float32"))
op("full_like", X, 1.5)
op("geomspace linspace logspace", UNIT[0], UNIT[1] + 1, 5)

# Linear algebra and signals.
op("cholesky det inv logdet slogdet", MATRICES)
op("cholesky_inverse", np.linalg.cholesky(DEFINITE))
op("eig", MATRICES[:1], via=by_eigenvalue)
op("eigh qr svd", MATRICES, via=unsigned)
op("lu_factor", SQUARE[::-1])
op("matrix_power", MATRICES, 3)
op("corrcoef cov matrix_rank norm pinv", X)
op("lstsq", X.T, VECTOR)
op("solve", MATRICES, floats(2, 3, 4))
op("solve_triangular", np.triu(MATRICES), floats(2, 3, 4))
op("dot matmul", SQUARE, X)
op("cdist inner kron outer tensordot vdot", X, Y)
op("cross", SQUARE, DEFINITE)
op("einsum", "ij,kj->ik", X, Y)
op("correlate", floats(6), VECTOR)
op("fft fft2 ifft2 irfft", (SEQUENCES, -SEQUENCES + 1))
op("rfft", X)
op("extract_sequences", SIGNALS, 4, 2)
op("stft", SIGNALS, 8, 4, 8)
op("istft", (floats(2, 5, 5), floats(2, 5, 5, seed=1)), 8, 4, 8)

# Neural networks.
op("adaptive_average_pool adaptive_max_pool", IMAGES, (3, 3))
op("average_pool max_pool", IMAGES, 3, 2, "same")
op("conv depthwise_conv", IMAGES, KERNEL, 2, "same")
op("conv_transpose", IMAGES, Constant(floats(3, 3, 2, 3)), 2, "same")
op("separable_conv", IMAGES, KERNEL, Constant(floats(1, 1, 6, 2)))
op("batch_normalization", X, Constant(VECTOR), Constant(UNIT[0]), -1)
op("layer_normalization rms_normalization", X, Constant(VECTOR))
op("binary_crossentropy categorical_crossentropy", MASK.astype("float32"), UNIT)
op("sparse_categorical_crossentropy", ROW_IDS, UNIT)
op("ctc_loss", ints(2, 2, low=1, high=3), LOGITS, LENGTHS - 2, LENGTHS)
op("ctc_decode", LOGITS, LENGTHS)
op("dot_product_attention", HEADS, HEADS + 1, -HEADS, is_causal=True)
op("depth_to_space", HEADS, 2)
op("space_to_depth", IMAGES, 2)
op("unfold", HEADS, 2)
op("fold", floats(2, 4, 4), (3, 3), 2)
op("psnr", X, Y, 4.0)

# Functions of functions.
op("cond", X, via=lambda op, x: x * op(ops.sum(x) > 0, *BRANCHES))
op("switch", np.array(1, "int32"), [ops.sin, ops.cos], X)
op("map vectorized_map", ops.cumsum, X)
op("associative_scan", ops.add, X)
op("scan", lambda total, x: (total + x, total * x), Constant(VECTOR), X)
op("fori_loop", 0, 3, lambda i, x: x * 2 + 1, X)
op("while_loop", lambda x: ops.max(x) < 9, lambda x: (x * 2,), (UNIT,))
op("vectorize", X, via=lambda op, x: op(ops.subtract)(x, x[0]))
op("grad", X, via=lambda op, x: op(lambda x: ops.sum(x * x))(x))
op("custom_gradient", X, via=doubled_gradient)
op("jvp", ops.sin, (X,), (Y,))

# Images.
image("hsv_to_rgb rgb_to_grayscale rgb_to_hsv gaussian_blur sobel_edges", IMAGES)
image("resize", IMAGES, (5, 11))
image("affine_transform", IMAGES, AFFINE)
image("perspective_transform", IMAGES, CORNERS, CORNERS + floats(2, 4, 2) / 3)
image("crop_images pad_images", IMAGES, 1, 2, 0, 1)
image("extract_patches", IMAGES, 4)
image("extract_patches_3d", VOLUMES, 2)
image("reconstruct_patches", floats(2, 2, 2, 12), (2, 2), (4, 4))
image("map_coordinates", X, floats(2, 5, low=-1.0, high=4.0), 1)
image("ssim", IMAGES, IMAGES**2, filter_size=3)
image("elastic_transform", IMAGES, alpha=3.0, sigma=1.0)
SCALE, SHIFT = Constant(np.array([0.5, 1.5], "f4")), Constant(np.ones(2, "f4"))
image("scale_and_translate", IMAGES[0], (4, 12, 3), SCALE, SHIFT, (0, 1), "linear")

# Variants, which run in `make test-all` only.
op(UNARY + " round cumsum cumprod sort", N, variant="integers")
op(BINARY, M, N, variant="integers")
op(REDUCTIONS, N, variant="integers")
op("add multiply subtract divide maximum power mod", N, 0.5, variant="scalar")
op("add multiply subtract divide maximum", N.astype("uint8"), X, variant="mixed")
op(REDUCTIONS + " argsort cumprod cumsum flip", X, variant="no_axis")
op(NAN_REDUCTIONS, HOLES, variant="no_axis")
op("argmax argmin argsort", IDS, axis=-1, variant="ties")
op("softmax log_softmax sparsemax", X, axis=0, variant="leading_axis")
op("take", X, -ROW_IDS, axis=0, variant="negative")
op("cast", UNIT * 500, "uint8", variant="out_of_range")
op("one_hot", M, 5, variant="out_of_range")
op("inv", DEFINITE, variant="unbatched")
op("cholesky_inverse", np.linalg.cholesky(MATRICES), variant="batched")
op("lu_factor", floats(4, 3, 3), variant="batched")
op("where", MASK, variant="indices")
op("diag", VECTOR, variant="vector")
op("dot matmul", X, VECTOR, variant="vector")
op("pad", X, ((1, 2), (0, 1)), "reflect", variant="reflect")
op("segment_max segment_sum", X, ROW_IDS // 2, variant="uncounted")
op("scan", lambda total, x: (total + ops.sum(x), x > total), 0.0, X, variant="ys")
for method in ("nearest", "bicubic"):
    image("resize", IMAGES, (5, 11), method, variant=method)
image("resize", IMAGES, (5, 11), antialias=True, variant="antialias")
image("resize", IMAGES, (4, 6), crop_to_aspect_ratio=True, variant="crop")
image("resize", IMAGES, (4, 6), pad_to_aspect_ratio=True, variant="pad")
image("map_coordinates", X, HALVES.reshape(2, 6) + 2, 0, variant="ties")
for mode in ("nearest", "wrap", "reflect"):
    image("affine_transform", IMAGES, AFFINE, fill_mode=mode, variant=mode)

# Draws. Each takes a seed, and gives thousands of independent values.
draw = functools.partial(_add, DRAW_CASES, "random")
MANY = np.ones((4000, 2), "float32")


def like(op, x, *args, **kwargs):
    return op(ops.shape(x), *args, **kwargs)


def displacement(op, ramp, **kwargs):
    return op(ramp, **kwargs) - ramp


def shuffled_steps(op, x, **kwargs):
    """Steps within a row are constant if whole rows are moved."""
    x = op(x, **kwargs)
    return ops.stack([ops.abs(ops.diff(x[:, 0])), (x[:, 1] - x[:, 0])[1:]], axis=1)


draw("normal truncated_normal uniform", MANY, 1.0, 3.0, via=like)
draw("beta", MANY, 2.0, 5.0, via=like)
draw("binomial", MANY, 10.0, 0.3, via=like)
draw("gamma", MANY, 2.0, via=like)
draw("randint", MANY, -2, 5, via=like)
draw("categorical", MANY * np.array([0, 1], "float32"), 2)
draw("dropout", MANY, 0.3)
draw("shuffle", np.arange(8000, dtype="float32").reshape(-1, 2), via=shuffled_steps)
_add(
    DRAW_CASES,
    "ops.image",
    "elastic_transform",
    np.tile(np.arange(128, dtype="float32")[:, None, None], (2, 1, 128, 1)),
    via=displacement,
    alpha=2.0,
    sigma=0.9,
    variant="draws",
)

"""Every replayed call that does not match, with its cause."""

import dataclasses
import math
import re

from .recording import HAS_TESTS

JAX, TORCH = FOREIGN = ("jax", "torch")


@dataclasses.dataclass(frozen=True)
class Known:
    #: Names without their `ops.` or `layers.`, separated by spaces.
    names: str
    #: A pattern for the call, its mode and its message, as the replay prints them.
    pattern: str
    cause: str
    backends: tuple = FOREIGN
    #: The largest `Failure.gap` that this cause can make.
    within: float = math.inf


_NOT_FINITE = r"in (NaN|infinity) \["

#: Keras does not say what the answer is.
OPEN = (
    Known(
        "image.sobel_edges",
        "values",
        "Border pixels. TensorFlow mirrors the image, and the others pad it with "
        "zeros. The edges of integer pixels are floats in a pipeline.",
    ),
    Known(
        "Resizing",
        "bicubic",
        "PyTorch has another cubic kernel.",
        (TORCH,),
        within=0.1,
    ),
    Known(
        "argpartition top_k unique",
        r"axis=None\) in .*argpartition|sorted=False|argpartition.* in int64",
        "The order of ties, and of results that are not sorted.",
    ),
    Known(
        "svd",
        r"\[4, 30, 20\].*output\[0\] differs in 1200 of",
        "The columns that complete the basis of an oblong matrix.",
        (TORCH,),
    ),
    Known(
        "RandomPosterization cast layer_normalization rms_normalization",
        r"\[8, 3, 4, 3\]\) in \w+\.test_layer|cast.* in NaN|ion\(uint8",
        "A cast to an integer dtype that cannot hold the value: a NaN, a normalised "
        "uint8, or a pixel below `value_range`.",
    ),
    Known(
        "activations.relu6 image.scale_and_translate relu6",
        r"in (uint8|int64) \[.*float32 eagerly",
        "For integers JAX gives floats. The others keep the dtype, and so round.",
        (JAX,),
    ),
    Known(
        """activations.hard_shrink activations.soft_shrink activations.sparsemax
        activations.threshold dot_product_attention geomspace hard_shrink
        histogram nanpercentile nanquantile rfft stft
        image.resize image.rgb_to_hsv linspace logspace matrix_power nanmedian
        searchsorted soft_shrink sparsemax threshold""",
        _NOT_FINITE,
        "Which results a NaN or an infinity among the inputs turns into NaN.",
    ),
    Known(
        "activations.threshold threshold",
        r"in int64 \[.*dtype: float(32|64)",
        "With a float as the default, PyTorch keeps integers and the others promote.",
        (TORCH,),
        within=0,
    ),
    Known(
        "histogram",
        r"in empty \[\w+\] output\[1\] differs",
        "The edges of a histogram of no values. The counts are equal.",
        (TORCH,),
    ),
)

#: The same answer, but for the last bits.
ROUNDING = (
    Known(
        "MelSpectrogram gammainc image.perspective_transform",
        "",
        "Errors below 0.03% of the largest value. TensorFlow also takes a subnormal "
        "number for 0.",
        within=3e-4,
    ),
    Known(
        """GroupQueryAttention MultiHeadAttention geomspace image.affine_transform
        image.elastic_transform image.perspective_transform""",
        r"flash_attention|\(float16",
        "In float16, errors below 1% of the largest value.",
        within=0.01,
    ),
    Known(
        "geomspace image.affine_transform image.elastic_transform "
        "image.perspective_transform",
        r"\(bfloat16",
        "In bfloat16, errors below 4% of the largest value.",
        within=0.04,
    ),
    Known(
        "logaddexp2",
        r"in float64 \[",
        "In float64, Keras takes the logarithm of 2 in float32.",
        within=2e-9,
    ),
    Known(
        "lgamma",
        r"in int64 \[.*: 0.0 in the pipeline, [\d.]+e-07",
        "JAX gives 5e-7 where the answer is 0.",
        (JAX,),
    ),
    Known(
        "image.affine_transform image.resize",
        r"\(uint8.* [1-3] of \d+ values",
        "A pixel halfway between two integers may go to either.",
        within=0.005,
    ),
)

#: The pipeline keeps what the eager call drops.
WIDER = (
    Known(
        """ContrastLimitedAdaptiveHistogramEqualization MixUp RandomBrightness
        RandomColorJitter RandomHue RandomInvert RandomPosterization""",
        r"\(int(32|64).*dtype: float32 in the pipeline, int32",
        "Keras's image layers give floats in a pipeline, as they do without this "
        "package. The eager call rounds them to the dtype of integer pixels.",
        within=0.004,
    ),
    Known(
        "dtype nextafter view",
        r"in int64 \[",
        "An int64 element keeps its 64 bits, where the eager call has 32.",
    ),
)

#: The eager call contradicts NumPy, SciPy or Keras's own shape inference.
EAGER_IS_WRONG = (
    Known(
        "associative_scan linspace max min top_k unique",
        "differs in dtype",
        "The dtype is not the one that Keras's shape inference promises.",
        (TORCH,),
        within=0.004,
    ),
    Known(
        """AdaptiveAveragePooling1D AdaptiveAveragePooling2D AdaptiveAveragePooling3D
        AveragePooling1D AveragePooling2D AveragePooling3D activations.log_sigmoid
        adaptive_average_pool average_pool log_sigmoid""",
        r"in uint8 \[\w+\] output differs in \d+ of",
        "It adds or negates in uint8, which wraps around.",
        (JAX,),
    ),
    Known(
        "stft",
        r"in empty \[.*\(24, 0\) eagerly",
        "It gives an empty batch the wrong shape.",
        (JAX,),
    ),
    Known(
        "istft",
        r"center=False|window=None|\), (\d+), \d+, (?!\1\b)",
        "It fades the ends of a clip, and gives NaN between frames, unless the frames "
        "are centred and the window is as long as the transform.",
        (TORCH,),
    ),
    Known(
        "dot inner tensordot vdot",
        r"in ids \[",
        "It multiplies integers as float32.",
        (TORCH,),
        within=1e-7,
    ),
    Known(
        "argpartition",
        r"\(b?float",
        "It truncates floats before it compares them.",
        (TORCH,),
    ),
    Known(
        "cast",
        "in list of rows",
        "It does not cast a list of tensors.",
        (TORCH,),
    ),
    Known(
        "nonzero where",
        "differs in structure",
        "It stacks the indices of all axes into one tensor.",
        (TORCH,),
    ),
    Known(
        "extract_sequences fold image.extract_patches image.extract_patches_3d unfold",
        _NOT_FINITE + r".*\d in the pipeline, nan",
        "It copies by a convolution, so one NaN or infinity spoils its whole patch.",
    ),
    Known(
        "image.perspective_transform",
        r"in uint8 \[",
        "It casts the corner points to the dtype of the pixels.",
        (TORCH,),
    ),
    Known(
        "ContrastLimitedAdaptiveHistogramEqualization",
        "values",
        "Its histograms are integers, so it rounds the clip limit down.",
        (TORCH,),
    ),
    Known(
        "Equalization RandAugment RandomColorDegeneration RandomCrop RandomSaturation",
        r"test_(grayscale_images|predicting_with_longer|random_crop_partial)"
        r"|(Saturation|Degeneration)Test.test_(layer|\w+_(full|randomness|value_range))"
        r"|test_random_augment_randomness",
        "The layer is [at odds with its documentation](differences.md).",
    ),
    Known(
        "image.scale_and_translate",
        r"in (uint8|int\d+) \[.*values",
        "It fills the outside of an integer image with the darkest pixel.",
        (TORCH,),
    ),
)

#: What the rules of a pipeline forbid.
REFUSED = (
    Known(
        """BatchNormalization Bidirectional GRU LSTM SimpleRNN
        SpectralNormalization""",
        "Cannot update variable",
        "A pipeline never writes weights, as these do if they train or are stateful.",
    ),
)

RAISES = (
    Known(
        "GRU LSTM SimpleRNN",
        r"\[unknown\].*Cannot unroll",
        "`unroll=True` needs a static number of steps.",
    ),
    Known(
        "ConvLSTM1D ConvLSTM2D ConvLSTM3D",
        r"\[unknown\].*only support static",
        "Keras asks for static sizes.",
        (JAX,),
    ),
    Known("JaxLayer", "only the 'jax' backend", "It holds JAX code.", (JAX,)),
    Known(
        "floor_divide fmod mod",
        "Integer division by zero",
        "An integer is divided by zero, for which JAX makes up a result.",
        (JAX,),
    ),
    Known(
        "unstack",
        r"\[unknown\].*Cannot infer argument `num`",
        "The number of outputs must be known. Pass `num`.",
    ),
    Known(
        "layer_normalization view_as_complex",
        r"\[unknown\].*(None|Last dimension)",
        "Keras reads the size of the last axis in Python. Use `tf.ensure_shape`.",
    ),
    Known(
        "CenterCrop Resizing",
        "one label for each box",
        "The labels of a single image have a batch axis, and its boxes have none.",
        (JAX,),
    ),
    Known(
        "lu_factor",
        "only supported for square|must be square",
        "TensorFlow factors square matrices only.",
    ),
    Known(
        """conv ctc_decode ctc_loss depthwise_conv image.sobel_edges lstsq map
        separable_conv slice stft""",
        r"in empty \[",
        "TensorFlow's kernel refuses an empty batch. `map` does so only if the shape "
        "of a row is unknown too.",
    ),
    Known(
        "power slice_update",
        r"negative integer powers|in vector \[",
        "Arguments that NumPy refuses too: an integer to a negative power, and more "
        "start indices than axes.",
    ),
)

#: What the replay also finds on Keras 3.15.1, where the slice runs.
ON_3_15 = (
    Known(
        "UpSampling2D",
        r"\[unknown\].*as a Python `bool`",
        "It raises if it interpolates images of unknown size.",
    ),
    Known(
        "conv",
        "dilation_rate.*ValueError",
        "A grouped convolution raises if it has both strides and a dilation.",
    ),
    Known(
        "argsort correlate geomspace linspace logspace mean size",
        r"shape: \(1,\) .*\(\) eagerly|nan eagerly|ops.(mean|size).*dtype",
        "In the eager call, `argsort` of a scalar and a `correlate` of one "
        "value have no axis, a range of one point is NaN, and `mean` over no axis and "
        "`size` are int64.",
        (TORCH,),
    ),
)

DIFFERS = (*OPEN, *ROUNDING, *WIDER, *EAGER_IS_WRONG)


def describe(call, failure):
    return f"{call} [{failure.mode}] {' '.join(failure.message.split())}"


def explanation(call, failure, backend):
    """The entry that covers a failure, if there is one."""
    name = call.name.removeprefix("ops.").removeprefix("layers.")
    entries = (*REFUSED, *RAISES) if failure.raised else DIFFERS
    for known in entries + ON_3_15 * HAS_TESTS:
        if (
            backend in known.backends
            and name in known.names.split()
            and failure.gap <= known.within
            and re.search(known.pattern, describe(call, failure))
        ):
            return known
    return None

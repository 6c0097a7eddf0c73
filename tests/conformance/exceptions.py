"""Every case of the sweep that fails, with its cause. Each must keep failing.

After a change here, run `python -m tests.conformance.support_page`.
"""

import dataclasses
import enum
import re

import keras
import pytest

BACKENDS = ("jax", "torch", "tensorflow")
FOREIGN = ("jax", "torch")
#: The mode of `test_harder_inputs.py`, which the totals leave out.
UNKNOWN_SIZES = "unknown_sizes"


class Kind(enum.Enum):
    DIFFERS = AssertionError
    RAISES = Exception
    #: There is no answer to match. `plain.py` checks this without the import.
    NOT_IN_KERAS = None


@dataclasses.dataclass(frozen=True)
class Limit:
    kind: Kind
    #: Case ids, separated by spaces.
    cases: str
    #: Markdown, for the support page.
    cause: str
    backends: tuple = BACKENDS
    #: A pattern for the modes that fail, such as "node-unknown".
    modes: str = ""
    #: A pattern for the error, so that another fault cannot hide behind this one.
    message: str | None = None


def each(prefix, names):
    return " ".join(f"{prefix}.{name}" for name in names.split())


# Only the dtype is reported, so the values are equal.
WIDER = r"^[^\n]*differs in dtype: int64 in the pipeline, int32 eagerly\.$"

LIMITS = (
    Limit(
        Kind.DIFFERS,
        "ops.image.sobel_edges",
        "Border pixels. TensorFlow mirrors the image. The others pad it with zeros, "
        "and so find edges in a blank image. The pipeline is right.",
        FOREIGN,
        message="336 of 768 values",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.image.resize:bicubic",
        "TensorFlow reads the cubic kernel's weights from a table, where JAX computes "
        "them. The error is small, and JAX is the more exact.",
        ("jax",),
        message="values",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.image.resize:bicubic",
        "PyTorch's cubic kernel has a = -0.75, and the others' has a = -0.5. Keras "
        "specifies neither.",
        ("torch",),
        message="values",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.image.affine_transform:wrap",
        "TensorFlow's kernel wraps to the wrong pixels. The pipeline is right.",
        ("tensorflow",),
        message="takes the wrong pixels",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.lu_factor",
        "The eager call gives a permutation, where Keras promises row swaps. The "
        "pipeline is right.",
        ("tensorflow",),
        modes="call|node-static",
        message=r"output\[1\] differs in",
    ),
    Limit(
        Kind.DIFFERS,
        each(
            "layers",
            "Equalization Equalization:labels Equalization:masks Equalization:boxes",
        ),
        "The eager call takes one histogram for a whole batch. The pipeline is right.",
        modes="unbuilt|call",
        message=r"^[^\n]*output(\['images'\])? differs in \d+ of[^\n]*\n`fn` calls",
    ),
    Limit(
        Kind.DIFFERS,
        "layers.RandomCrop:inference",
        "The eager call does not crop. The pipeline is right.",
        message="differs in shape",
    ),
    Limit(
        Kind.DIFFERS,
        each(
            "layers",
            """MixUp:boxes RandomPerspective:boxes RandomRotation:boxes
            RandomShear:boxes RandomZoom:boxes""",
        ),
        "The eager call's boxes, or their labels, do not follow the pixels. The "
        "pipeline is right.",
        message=r"^[^\n]*output\['bounding_boxes'\][^\n]*\n`fn`",
    ),
    Limit(
        Kind.DIFFERS,
        "layers.CutMix:masks",
        "The eager call gives masks the channels of the images. The pipeline is right.",
        message=r"masks'\] differs in shape: \(2, 8, 8, 1\) in the pipeline",
    ),
    Limit(
        Kind.RAISES,
        "layers.AugMix:boxes layers.AugMix:masks layers.MixUp:masks",
        "The eager call leaves boxes behind, and averages class ids. The pipeline is "
        "right to [refuse](data.md#boxes-and-masks).",
        message="cannot move|average of class ids",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.cast:out_of_range",
        "JAX clips a float that the integer dtype cannot hold, and the others wrap "
        "it around. Keras specifies neither. Use `saturate_cast`.",
        ("jax",),
        message="values",
    ),
    Limit(
        Kind.DIFFERS,
        "random.shuffle",
        "JAX shuffles each column by itself, which tears rows apart. The others move "
        "whole rows. The pipeline is right.",
        ("jax",),
        message="distribution_distance",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.nonzero",
        "PyTorch stacks the indices into one tensor. NumPy, the other backends and "
        "Keras's shape inference give one for each axis. The pipeline is right.",
        ("torch",),
        modes="call",
        message="structure",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.where:indices",
        "With one argument it is `nonzero`, and differs as that does.",
        ("torch",),
        message="structure|shape",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.argpartition",
        "PyTorch truncates floats to integers before it compares them. The pipeline "
        "is right.",
        ("torch",),
        message="values",
    ),
    Limit(
        Kind.DIFFERS,
        "ops.top_k",
        "Dtype only. PyTorch's indices are int64, where Keras's shape inference "
        "promises int32. The pipeline is right.",
        ("torch",),
        message=r"^[^\n]*dtype: int32 in the pipeline, int64 eagerly\.\n`fn` calls",
    ),
    Limit(
        Kind.DIFFERS,
        "layers.ContrastLimitedAdaptiveHistogramEqualization",
        "On PyTorch the histograms are integers, so the clip limit is rounded down. "
        "The pipeline is right.",
        ("torch",),
        message="values",
    ),
    Limit(
        Kind.DIFFERS,
        "layers.RandomPerspective:masks",
        "PyTorch's `perspective_transform` casts the corner points to the dtype of an "
        "integer mask, which then no longer fits its image. The pipeline is right.",
        ("torch",),
        message=r"output\['segmentation_masks'\] differs in \d+ of",
    ),
    Limit(
        Kind.DIFFERS,
        each("layers", "Hashing IntegerLookup TextVectorization"),
        "Dtype only. The indices are int64 in a pipeline, as they are without this "
        "package, and the eager call narrows them to int32.",
        FOREIGN,
        message=WIDER,
    ),
    Limit(
        Kind.DIFFERS,
        "layers.HashedCrossing",
        "Dtype only, as for `Hashing`.",
        ("jax",),
        message=WIDER,
    ),
    Limit(
        Kind.DIFFERS,
        "ops.searchsorted",
        "Dtype only: int64 for a sequence of unknown length, as without this package.",
        ("tensorflow",),
        modes="unknown",
        message=WIDER,
    ),
    Limit(
        Kind.RAISES,
        "ops.convert_to_numpy",
        "A graph tensor has no value yet. Use `tf.numpy_function`.",
        modes="call",
        message="Cannot convert a symbolic",
    ),
    Limit(
        Kind.RAISES,
        "layers.JaxLayer",
        "It holds JAX code. Rewrite it with `keras.ops`, or move it into the model.",
        ("jax",),
        message="move it into the model",
    ),
    Limit(
        Kind.RAISES,
        "layers.FlaxLayer",
        "Not run, since the tests do not install Flax. It is a `JaxLayer`, and is "
        "counted as failing.",
        ("jax", "tensorflow"),
        message="No module named 'flax'|move it into the model",
    ),
    Limit(
        Kind.RAISES,
        "layers.TorchModuleWrapper",
        "It holds PyTorch code. Rewrite it with `keras.ops`, or move it to the model.",
        ("torch",),
        modes="unbuilt|call",
        message="move it into the model",
    ),
    Limit(
        Kind.RAISES,
        "layers.JaxLayer",
        "Once built for one batch size, its `jax2tf` wrapper refuses an unknown one.",
        ("tensorflow",),
        modes="call-unknown",
        message="JaxLayer.call",
    ),
    Limit(Kind.NOT_IN_KERAS, "layers.TFSMLayer", "It needs TensorFlow.", FOREIGN),
    Limit(
        Kind.NOT_IN_KERAS,
        "layers.TorchModuleWrapper",
        "It needs PyTorch.",
        ("jax", "tensorflow"),
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each("layers", "FlaxLayer JaxLayer"),
        "They need JAX or TensorFlow.",
        ("torch",),
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        "ops.cholesky_inverse:batched "
        + each("ops", "segment_max:uncounted segment_sum:uncounted"),
        "The backend refuses these arguments.",
        ("jax",),
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each("ops", "lu_factor:batched scan:ys vectorize"),
        "The backend refuses these arguments.",
        ("tensorflow",),
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each(
            "layers",
            """ContrastLimitedAdaptiveHistogramEqualization:labels
            ContrastLimitedAdaptiveHistogramEqualization:masks
            ContrastLimitedAdaptiveHistogramEqualization:boxes CutMix:boxes
            Mosaic:labels RandomElasticTransform:boxes RandomElasticTransform:masks
            RandomGrayscale:labels RandomGrayscale:masks RandomGrayscale:boxes""",
        ),
        "The layer refuses this entry of a sample dictionary. `Mosaic` takes labels, "
        "and `RandomElasticTransform` masks, only as floats.",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each("layers", "CutMix:labels MixUp:labels"),
        "The eager call cannot multiply integer labels by floats.",
        ("tensorflow",),
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each("activations", "hard_silu mish sparsemax")
        + " "
        + each(
            "ops",
            """arange bartlett blackman convert_to_numpy custom_gradient dtype empty eye
            grad hamming hanning identity kaiser ones tri vectorize zeros""",
        )
        + " layers.Equalization layers.Equalization:single",
        "Keras cannot make a Functional node of the call.",
        modes="node",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each(
            "ops",
            """append cholesky_inverse correlate dot:vector image.map_coordinates
            image.map_coordinates:ties inv:unbatched lu_factor rearrange size""",
        ),
        "Keras cannot make a node if the leading size is unknown.",
        modes="node-unknown",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        "ops.quantile",
        "The node fails when it is called.",
        ("jax",),
        modes="node",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        "layers.TorchModuleWrapper ops.nonzero",
        "The node fails when it is called.",
        ("torch",),
        modes="node",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        "ops.view_as_complex",
        "The node fails when it is called.",
        ("tensorflow",),
        modes="node",
    ),
    Limit(
        Kind.NOT_IN_KERAS,
        each(
            "ops",
            """fft fft2 ifft2 irfft istft jvp nan_to_num nanargmax nanargmin nanmax
            nanmean nanmin nanprod stack""",
        ),
        "The backend refuses a `keras.Variable`. Pass its `value`.",
        ("tensorflow",),
        modes="variables",
    ),
    Limit(
        Kind.RAISES,
        each("layers", "ConvLSTM1D ConvLSTM2D ConvLSTM3D"),
        "Keras asks for static sizes.",
        modes=UNKNOWN_SIZES,
        message="static",
    ),
)


def limit_of(case, mode):
    """The first entry for a case on this backend, if it has one."""
    for limit in LIMITS:
        if case.id in limit.cases.split() and re.search(limit.modes, mode):
            if keras.config.backend() in limit.backends:
                return limit
    return None


def is_not_in_keras(case, mode):
    limit = limit_of(case, mode)
    return limit is not None and limit.kind is Kind.NOT_IN_KERAS


def marks(case, mode):
    """The expected failure of a case on this backend, in a list, if it has one."""
    limit = limit_of(case, mode)
    if limit is None:
        return []
    raises = pytest.RaisesExc(limit.kind.value, match=limit.message)
    return [pytest.mark.xfail(reason=limit.cause, raises=raises, strict=True)]

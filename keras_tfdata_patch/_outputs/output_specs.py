"""Shape inference that passes Python values through.

No backend can say whether a Python number depends on an unknown dimension: one
gives a symbol, one a stand-in size, one `None`. So a function that returns Python
values is run on examples, which show the kind of each output. A number counts as
known only if a TensorFlow graph, in which unknown sizes are tensors, gives it too.
"""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_tfdata_patch._aliases import Layer, Nest
from keras_tfdata_patch._dispatch import context, scopes, tensors, tracing
from keras_tfdata_patch._dispatch.context import Mode, NativeCall, Trace
from keras_tfdata_patch._native import native
from keras_tfdata_patch._operators import dtypes
from keras_tfdata_patch._outputs import examples, internals, python_values
from keras_tfdata_patch._outputs.python_values import Known, Unknown
from keras_tfdata_patch._patching import Function, around


def compute_output_spec(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Infers what `fn(*args, **kwargs)` returns, without computing it.

    `fn` may run several times, so keep side effects out of it. Layers that it
    calls are built. Tensors come back as `KerasTensor`s and Python values as
    themselves, except that a number that depends on an unknown dimension
    comes back as a scalar `KerasTensor`.

    In a layer's own `compute_output_spec`, pass `self.call`, not `self`.

    Args:
        fn: A function or a layer.
        *args: Its arguments, with `KerasTensor`s for tensors.
        **kwargs: The same, by keyword.

    Example:

    >>> def with_size(x):
    ...     return x * 2, keras.ops.shape(x)[1], keras.ops.shape(x)[0]
    >>> x, width, batch = compute_output_spec(with_size, keras.Input((3,)))
    >>> x.shape, width, batch.shape
    ((None, 3), 3, ())
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function or a layer. Received: fn={fn!r}")
    with scopes.outside_graph() if context.routing() else contextlib.nullcontext():
        if _has_own_spec(fn):
            # Calling it builds it. Copies keep it out of the caller's graph.
            args, kwargs = keras.tree.map_structure(_detached, (args, kwargs))
            outputs = keras.tree.map_structure(_detached, fn(*args, **kwargs))
        else:
            outputs = _infer(fn, args, kwargs)
    python_values.check_outputs(outputs, f"`{getattr(fn, 'name', fn)}`")
    return outputs


def _has_own_spec(fn: Any) -> bool:
    return isinstance(fn, keras.Layer) and (
        type(fn).compute_output_spec is not keras.Layer.compute_output_spec
    )


def _detached(value: Any) -> Any:
    if isinstance(value, Unknown):
        return Unknown(value.dtype)
    if not python_values.is_tensor(value):
        return value
    return examples.reshaped(value, value.shape)


@around("keras.src.backend", "compute_output_spec")
def infer_for_keras(original: Function, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each backend fails on Python values, or turns them into tensors."""

    def hold_place(leaf: Any) -> Any:
        is_value = leaf is not None and python_values.is_python_value(leaf)
        return Known(leaf) if is_value else leaf

    return keras.tree.map_structure(hold_place, _infer(fn, args, kwargs))


@around("keras:Layer", "compute_output_spec")
def infer_for_layer(
    original: Function, layer: Layer, /, *args: Any, **kwargs: Any
) -> Any:
    """A value that is known at build time must come back as itself."""
    if isinstance(layer, keras.layers.Lambda) and layer._output_shape is None:
        # It reports only shapes, which Python values lack, and tries only floats.
        specs = None
        with contextlib.suppress(NotImplementedError):
            specs = original(layer, *args, **kwargs)
            if all(leaf.shape for leaf in keras.tree.flatten(specs)):
                return specs
        with contextlib.suppress(Exception):
            outputs = _infer(layer.call, args, kwargs)
            if specs is None or any(map(_may_be_python, keras.tree.flatten(outputs))):
                return outputs
    return python_values.reveal(original(layer, *args, **kwargs))


def infer_by_example(fn: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The output spec of an op that takes unknown sizes, and only as numbers."""
    runs = _run_examples(fn, (args, kwargs), examples.replayed)
    if len(runs) < 2:
        raise ValueError(
            "The shape of this op's result cannot be worked out from sizes that are "
            "unknown. Check its arguments, or call it inside a layer that has a "
            f"`compute_output_spec`. Received: args={args}, kwargs={kwargs}"
        )
    return _merge(runs)


def _infer(fn: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    arguments = python_values.reveal((args, kwargs))
    leaves = keras.tree.flatten(arguments)
    if any(map(examples.is_unknown_number, leaves)):
        # As a tensor, a size could not be used in a shape.
        runs = _run_examples(fn, arguments, examples.replayed)
        if len(runs) >= 2:
            runs += _run_other_phase(fn, arguments, examples.replayed)
            return _with_numbers_proven(fn, arguments, _merge(runs))
    runs = _run(fn, arguments)
    if not any(map(_may_be_python, keras.tree.flatten(runs[0]))):
        return runs[0]
    runs += _run_other_phase(fn, arguments, lambda leaf, _: leaf)
    if not any(isinstance(x, keras.KerasTensor) and None in x.shape for x in leaves):
        return _merge(runs)
    runs += _run_examples(fn, arguments, examples.filled)
    return _with_numbers_proven(fn, arguments, _merge(runs))


def _with_numbers_proven(fn: Function, arguments: Nest, outputs: Nest) -> Any:
    """Makes unknown each number that may be the same only in our examples."""
    leaves = keras.tree.flatten(outputs)
    proven: dict[int, Any] = {}
    if any(type(leaf) in python_values.NUMBERS for leaf in leaves):
        with contextlib.suppress(Exception):  # Then nothing is proven.
            (run,) = _run(fn, arguments, _infer_in_graph)
            proven = dict(enumerate(keras.tree.flatten(run)))
    for index, leaf in enumerate(leaves):
        is_number = type(leaf) in python_values.NUMBERS
        if is_number and not python_values.same(leaf, proven.get(index)):
            leaves[index] = Unknown(dtypes.of_python_value(leaf))
    return keras.tree.pack_sequence_as(outputs, leaves)


def _may_be_python(leaf: Any) -> bool:
    if isinstance(leaf, keras.KerasTensor) and not isinstance(leaf, Unknown):
        # TensorFlow makes an unknown size a tensor, even outside a model.
        return not native.is_foreign and leaf.shape == () and leaf.dtype == "int32"
    return isinstance(leaf, Unknown) or python_values.is_python_value(leaf)


def _run(fn: Function, arguments: Nest, infer: Function | None = None) -> list[Any]:
    """The outputs of `fn`, once for each time that the backend ran it."""
    seen = []

    def is_dynamic(leaf: Any) -> bool:
        return python_values.is_tensor(leaf) or isinstance(leaf, np.ndarray)

    def tensors_only(*given: Any) -> list[Any]:
        args, kwargs = _refill(arguments, is_dynamic, given)
        outputs = python_values.plain(fn(*args, **kwargs))
        seen.append(outputs)
        return [
            leaf.value if isinstance(leaf, keras.Variable) else leaf
            for leaf in _select(outputs, python_values.is_tensor)
        ]

    specs = (infer or _infer_tensors)(tensors_only, _select(arguments, is_dynamic))
    return [
        keras.tree.map_structure(
            _from_symbol, _refill(run, python_values.is_tensor, specs)
        )
        for run in seen
    ]


def _select(structure: Nest, wanted: Callable[[Any], bool]) -> list[Any]:
    # In the order of `map_structure`, which is not that of `flatten` on PyTorch.
    leaves: list[Any] = []
    keras.tree.map_structure(leaves.append, structure)
    return list(filter(wanted, leaves))


def _refill(structure: Nest, wanted: Callable[[Any], bool], new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return keras.tree.map_structure(
        lambda leaf: next(remaining) if wanted(leaf) else leaf, structure
    )


def _from_symbol(leaf: Any) -> Any:
    return Unknown("int32") if native.is_symbolic_dimension(leaf) else leaf


def _infer_tensors(fn: Function, inputs: list[Any]) -> Any:
    specs = [x for x in inputs if isinstance(x, keras.KerasTensor)]
    if any(spec.dtype == "string" for spec in specs):
        return _infer_in_graph(fn, inputs)
    try:
        return internals.native_output_spec(fn, *inputs)
    except Exception:
        if not native.is_foreign:
            raise
        in_build = context.current().native_call is NativeCall.BUILD
        if in_build or any(spec.ragged for spec in specs):
            return _infer_in_graph(fn, inputs)
        with contextlib.suppress(Exception):  # Then the backend's error stands.
            return _infer_in_graph(fn, inputs)
        raise


def _infer_in_graph(fn: Function, inputs: list[Any]) -> Any:
    """Infers the outputs of `fn` from a TensorFlow graph, which has strings too."""

    def in_graph(*placeholders: Any) -> Any:
        with tracing.running(Trace(None, takes_raw_input=True), eager=False):
            return [tensors.to_tensorflow(output) for output in fn(*placeholders)]

    # The outer scope makes its variables wait until the thread is native again.
    with keras.StatelessScope(), scopes.routed(Mode.BY_ARGUMENTS, eager=False):
        return internals.tensorflow_output_spec(in_graph, *inputs)


def _try_runs(
    fn: Function, arguments: Nest, convert: Function, example: examples.Example
) -> list[Any]:
    try:
        converted = keras.tree.map_structure(lambda x: convert(x, example), arguments)
        return _run(fn, converted)[:1]
    except Exception:
        return []  # These arguments are our own, and `fn` need not accept them.


def _run_examples(fn: Function, arguments: Nest, convert: Function) -> list[Any]:
    def runs() -> Iterator[Any]:
        for example in examples.EXAMPLES:
            yield from _try_runs(fn, arguments, convert, example)

    odd = _try_runs(fn, arguments, convert, examples.ODD_EXAMPLE)
    return [*itertools.islice(runs(), 2), *odd]


def _run_other_phase(fn: Function, arguments: Nest, convert: Function) -> list[Any]:
    """Runs `fn` with `training` reversed, if the caller has left that open."""
    args, kwargs = arguments
    try:
        parameter = inspect.signature(fn).parameters.get("training")
    except ValueError:
        return []
    # Some releases of Keras pass the default on, as if the caller had given it.
    if parameter is None or kwargs.get("training") not in (None, parameter.default):
        return []
    reversed_phase = args, {**kwargs, "training": parameter.default is not True}
    return _try_runs(fn, reversed_phase, convert, examples.EXAMPLES[0])


def _merge(runs: list[Any]) -> Any:
    columns = [keras.tree.flatten(run) for run in runs]
    columns = [column for column in columns if len(column) == len(columns[0])]
    merged = [_merge_leaf(seen) for seen in zip(*columns, strict=True)]
    return keras.tree.pack_sequence_as(runs[0], merged)


def _merge_leaf(seen: tuple[Any, ...]) -> Any:
    first = seen[0]
    if all(python_values.same(first, other) for other in seen):
        return first
    specs = [leaf for leaf in seen if isinstance(leaf, keras.KerasTensor)]
    numbers = [leaf for leaf in seen if type(leaf) in python_values.NUMBERS]
    if numbers and not any(tensor.shape for tensor in specs):
        widest = max(
            numbers, key=lambda number: python_values.NUMBERS.index(type(number))
        )
        return Unknown(dtypes.of_python_value(widest))
    if not specs or isinstance(specs[0], Unknown):
        return specs[0] if specs else first  # A changed string fails at run time.
    shapes = [t.shape for t in specs if len(t.shape) == len(specs[0].shape)]
    sizes = (set(axis) for axis in zip(*shapes, strict=True))
    return examples.reshaped(
        specs[0], (s.pop() if len(s) == 1 else None for s in sizes)
    )

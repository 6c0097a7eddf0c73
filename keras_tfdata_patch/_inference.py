"""Shape inference that passes Python values through.

No backend can say whether a Python number depends on an unknown dimension: one
gives a symbol, one a stand-in size, one `None`. So a function that returns
Python values is run again on examples of different sizes, and what differs
between the runs is unknown.
"""

import contextlib
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_tfdata_patch import _compat, _scope, _tensors, _values
from keras_tfdata_patch._patching import Function, around
from keras_tfdata_patch._values import Known, Unknown


class _Example(NamedTuple):
    batch: int
    size: int


# Far apart, and divisible by the usual strides, patch sizes and window sizes.
_EXAMPLES = (_Example(2, 224), _Example(3, 448), _Example(5, 96), _Example(7, 192))

#: The ops behind the operators of a `KerasTensor`, for use on Python numbers.
_ARITHMETIC: dict[str, Function] = {
    "Add": operator.add,
    "Divide": operator.truediv,
    "FloorDivide": operator.floordiv,
    "Mod": operator.mod,
    "Multiply": operator.mul,
    "Power": operator.pow,
    "Subtract": operator.sub,
    "TrueDivide": operator.truediv,
}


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
    with _scope.outside_graph() if _scope.routing() else contextlib.nullcontext():
        if _has_own_spec(fn):
            # Calling it builds it. Copies keep it out of the caller's graph.
            args, kwargs = keras.tree.map_structure(_detached, (args, kwargs))
            outputs = keras.tree.map_structure(_detached, fn(*args, **kwargs))
        else:
            outputs = _infer(fn, args, kwargs)
    _values.check_outputs(outputs, f"`{getattr(fn, 'name', fn)}`")
    return outputs


def _has_own_spec(fn: Any) -> bool:
    return isinstance(fn, keras.Layer) and (
        type(fn).compute_output_spec is not keras.Layer.compute_output_spec
    )


def _detached(value: Any) -> Any:
    if isinstance(value, Unknown):
        return Unknown(value.dtype)
    if not _values.is_tensor(value):
        return value
    return _reshaped(value, value.shape)


def _reshaped(tensor: Any, shape: Iterable[int | None]) -> Any:
    return keras.KerasTensor(
        tuple(shape),
        tensor.dtype,
        sparse=getattr(tensor, "sparse", False) is True,
        ragged=getattr(tensor, "ragged", False) is True,
    )


@around
def infer_for_keras(original: Function, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The backend's `compute_output_spec`. Its callers expect only tensors."""
    return keras.tree.map_structure(
        lambda leaf: Known(leaf) if _values.is_python_value(leaf) else leaf,
        _infer(fn, args, kwargs),
        none_is_leaf=False,
    )


@around
def infer_for_layer(
    original: Function, layer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`Layer.compute_output_spec`, whose callers get the values themselves."""
    if isinstance(layer, keras.layers.Lambda) and layer._output_shape is None:
        # It reports only shapes, and a Python value has none.
        with contextlib.suppress(NotImplementedError):
            outputs = original(layer, *args, **kwargs)
            if all(leaf.shape for leaf in keras.tree.flatten(outputs)):
                return outputs
        with contextlib.suppress(Exception):
            outputs = _infer(layer.call, args, kwargs)
            if any(map(_may_be_python, keras.tree.flatten(outputs))):
                return outputs
    return _values.reveal(original(layer, *args, **kwargs))


def _infer(fn: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    arguments = _values.reveal((args, kwargs))
    leaves = keras.tree.flatten(arguments)
    if any(map(is_unknown_number, leaves)):
        # As a tensor, a size could not be used in a shape.
        runs = _run_examples(fn, arguments, _replayed)
        if len(runs) == 2:
            return _merge([*runs, *_run_other_phase(fn, arguments, _replayed)])
    runs = _run(fn, arguments)
    if not any(map(_may_be_python, keras.tree.flatten(runs[0]))):
        return runs[0]
    if any(isinstance(x, keras.KerasTensor) and None in x.shape for x in leaves):
        runs += _run_examples(fn, arguments, _filled)
    return _merge([*runs, *_run_other_phase(fn, arguments, lambda leaf, _: leaf)])


def _may_be_python(leaf: Any) -> bool:
    if isinstance(leaf, keras.KerasTensor) and not isinstance(leaf, Unknown):
        # TensorFlow makes an unknown size a tensor, even outside a model.
        return _compat.ON_TENSORFLOW and leaf.shape == () and leaf.dtype == "int32"
    return isinstance(leaf, Unknown) or _values.is_python_value(leaf)


def _run(fn: Function, arguments: Any) -> list[Any]:
    """The outputs of `fn`, once for each time that the backend ran it."""
    seen = []

    def is_dynamic(leaf: Any) -> bool:
        return _values.is_tensor(leaf) or isinstance(leaf, np.ndarray)

    def tensors_only(*tensors: Any) -> list[Any]:
        args, kwargs = _refill(arguments, is_dynamic, tensors)
        outputs = _values.plain(fn(*args, **kwargs))
        seen.append(outputs)
        return [
            leaf.value if isinstance(leaf, keras.Variable) else leaf
            for leaf in _select(outputs, _values.is_tensor)
        ]

    specs = _infer_tensors(tensors_only, _select(arguments, is_dynamic))
    return [
        keras.tree.map_structure(_from_symbol, _refill(run, _values.is_tensor, specs))
        for run in seen
    ]


def _select(structure: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    # In the order of `map_structure`, which is not that of `flatten` on PyTorch.
    leaves: list[Any] = []
    keras.tree.map_structure(leaves.append, structure)
    return list(filter(wanted, leaves))


def _refill(structure: Any, wanted: Callable[[Any], bool], new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return keras.tree.map_structure(
        lambda leaf: next(remaining) if wanted(leaf) else leaf, structure
    )


def _from_symbol(leaf: Any) -> Any:
    return Unknown("int32") if _compat.is_symbolic_dimension(leaf) else leaf


def _infer_tensors(fn: Function, tensors: list[Any]) -> Any:
    try:
        return _compat.native_output_spec(fn, *tensors)
    except Exception:
        for_pipeline = _scope.state.building or any(
            isinstance(x, keras.KerasTensor) and (x.dtype == "string" or x.ragged)
            for x in tensors
        )
        if _compat.ON_TENSORFLOW or not for_pipeline:
            raise

    def in_graph(*placeholders: Any) -> Any:
        return [_tensors.to_tensorflow(output) for output in fn(*placeholders)]

    # A layer for pipelines may use strings and `tf.*`. The outer scope makes its
    # variables wait until the thread is native again.
    with keras.StatelessScope(), _scope.routed(_scope.Mode.BY_ARGUMENTS, eager=False):
        return _compat.tensorflow_output_spec(in_graph, *tensors)


def _try_runs(
    fn: Function, arguments: Any, convert: Function, example: _Example
) -> list[Any]:
    try:
        converted = keras.tree.map_structure(lambda x: convert(x, example), arguments)
        return _run(fn, converted)[:1]
    except Exception:
        return []  # These arguments are our own, and `fn` need not accept them.


def _run_examples(fn: Function, arguments: Any, convert: Function) -> list[Any]:
    def runs() -> Iterator[Any]:
        for example in _EXAMPLES:
            yield from _try_runs(fn, arguments, convert, example)

    return list(itertools.islice(runs(), 2))


def _run_other_phase(fn: Function, arguments: Any, convert: Function) -> list[Any]:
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
    return _try_runs(fn, reversed_phase, convert, _EXAMPLES[0])


def _merge(runs: list[Any]) -> Any:
    columns = [keras.tree.flatten(run) for run in runs]
    columns = [column for column in columns if len(column) == len(columns[0])]
    merged = [_merge_leaf(seen) for seen in zip(*columns, strict=True)]
    return keras.tree.pack_sequence_as(runs[0], merged)


def _merge_leaf(seen: tuple[Any, ...]) -> Any:
    first = seen[0]
    if all(_values.same(first, other) for other in seen):
        return first
    tensors = [leaf for leaf in seen if isinstance(leaf, keras.KerasTensor)]
    numbers = [leaf for leaf in seen if type(leaf) in _values.NUMBERS]
    if numbers and not any(tensor.shape for tensor in tensors):
        widest = max(numbers, key=lambda number: _values.NUMBERS.index(type(number)))
        return Unknown(_values.dtype_of(widest))
    if not tensors or isinstance(tensors[0], Unknown):
        return tensors[0] if tensors else first  # A changed string fails at run time.
    shapes = [t.shape for t in tensors if len(t.shape) == len(tensors[0].shape)]
    sizes = (set(axis) for axis in zip(*shapes, strict=True))
    return _reshaped(tensors[0], (s.pop() if len(s) == 1 else None for s in sizes))


def producer(tensor: Any) -> Any:
    """The node that made `tensor`, or `None` if it is an input."""
    operation, index, _ = getattr(tensor, "_keras_history", (None, 0, 0))
    node = None if operation is None else operation._inbound_nodes[index]
    return None if node is None or node.is_input else node


def arithmetic_of(node: Any) -> Function | None:
    """The Python operator for a node that only combines Python numbers."""
    operation = node.operation
    function = _ARITHMETIC.get(type(operation).__name__)
    if function is None or isinstance(operation, keras.Layer):
        return None
    return function if all(map(is_unknown_number, node.input_tensors)) else None


def is_unknown_number(value: Any) -> bool:
    if isinstance(value, Unknown):
        return True
    if not isinstance(value, keras.KerasTensor) or value.shape != ():
        return False
    node = producer(value)
    return node is not None and arithmetic_of(node) is not None


def _filled(leaf: Any, example: _Example) -> Any:
    if not isinstance(leaf, keras.KerasTensor) or None not in leaf.shape:
        return leaf
    fill = itertools.chain([example.batch], itertools.repeat(example.size))
    sizes = zip(leaf.shape, fill, strict=False)
    return _reshaped(leaf, (other if size is None else size for size, other in sizes))


def _replayed(leaf: Any, example: _Example) -> Any:
    """What `leaf` would be if the model's inputs had the sizes of `example`.

    Filling in each tensor by itself would not do: a sequence of patches must be
    as long as the product of the height and the width that come with it.
    """
    if not isinstance(leaf, keras.KerasTensor):
        return leaf

    def cache(tensor: Any) -> dict[_Example, Any]:
        return vars(tensor).setdefault("_examples", {})

    pending = [leaf]  # A stack, since a model may be deeper than Python recurses.
    while pending:
        tensor = pending.pop()
        if example in cache(tensor):
            continue
        if (node := producer(tensor)) is None:
            cache(tensor)[example] = _filled(tensor, example)
        elif missing := [x for x in node.input_tensors if example not in cache(x)]:
            pending += [tensor, *missing]
        else:
            arguments = node.arguments.convert(
                lambda x: cache(x)[example] if isinstance(x, keras.KerasTensor) else x
            )
            values = _replay_node(node, *arguments)
            for output, value in zip(node.outputs, values, strict=True):
                cache(output)[example] = _filled(value, example)
            cache(tensor).setdefault(example, _filled(tensor, example))
    return cache(leaf)[example]


def _replay_node(node: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    if function := arithmetic_of(node):
        return [function(*args)]
    with contextlib.suppress(Exception):
        outputs = node.operation.compute_output_spec(*args, **kwargs)
        if len(flat := keras.tree.flatten(outputs)) == len(node.outputs):
            return flat
    return _values.reveal(list(node.outputs))  # Its own shapes are all we have.

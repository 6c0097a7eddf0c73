"""Decides which backend each op call goes to.

An op runs as TensorFlow if it is given something that varies when the graph
runs: a graph tensor, a variable, a seed generator or a function. Given only
constants, it runs natively, once.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._compat import keras_internals
from keras_tfdata_patch._core import context, dtypes, eager_faults, scopes, tensors
from keras_tfdata_patch._core.aliases import Nest
from keras_tfdata_patch._core.context import Mode
from keras_tfdata_patch._fixes import registry
from keras_tfdata_patch._fixes.sequences import ragged_ops
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, resolve
from keras_tfdata_patch._random import seeds
from keras_tfdata_patch._routing import control_flow, counterparts, narrowing, operands

# Shape inference is always native, and devices have a patch of their own.
_NOT_OPS = frozenset({"compute_output_spec", "device_scope"})
_CUDNN_ONLY = frozenset({"lstm", "gru", "bidirectional_lstm", "bidirectional_gru"})
_CONVERSIONS = frozenset({"array", "cast", "convert_to_tensor"})
_FLAGS = ("SUPPORTS_RAGGED_TENSORS", "SUPPORTS_SPARSE_TENSORS")


def routed_module_class(module_class: type) -> type:
    """A class for backend modules whose ops are chosen per thread and per call.

    The modules' dictionaries keep the native functions. `torch.compile` reads
    them there, and `mock.patch` can still assign to them.
    """

    # Not `super()`: another thread may restore the class in the middle of a call.
    look_up: Function = module_class.__getattribute__

    class RoutedModule(module_class):
        def __getattribute__(self, name: str) -> Any:
            if name.startswith("__") or not context.routing():
                return look_up(self, name)
            twin = vars(keras_internals.TENSORFLOW_TWINS[self.__name__]).get(name)
            if name in _FLAGS:
                return twin
            if twin is None and callable(getattr(keras.ops, name, None)):
                if _is_function(vars(self).get(name)):
                    # A native shortcut. Without it, Keras composes the op itself.
                    raise AttributeError(f"TensorFlow has no `{name}` of its own")
            if name in _NOT_OPS or not keras_internals.is_tensorflow_op(twin):
                return look_up(self, name)
            own = vars(self).get(name, twin)
            return _dispatcher(own, twin)

    return RoutedModule


@functools.lru_cache(maxsize=4096)
def _dispatcher(own: Function, twin: Function) -> Function:
    name = twin.__name__

    @functools.wraps(twin)
    def op(*args: Any, **kwargs: Any) -> Any:
        if not context.routing():  # The caller kept it beyond the trace.
            return own(*args, **kwargs)
        if name == "is_tensor":
            return _is_tensor(*args, **kwargs)
        if name == "convert_to_numpy" and native.is_foreign:
            return _convert_to_numpy(*args, **kwargs)
        if _is_native_seed(kwargs.get("seed")):
            seeds.note_fixed_seed(kwargs["seed"])
        if name in control_flow.OPS and context.in_non_native_graph():
            return control_flow.widening(_run_on_tensorflow, twin, args, kwargs)
        if own is twin or _needs_tensorflow(twin, args, kwargs):
            result = _run_on_tensorflow(twin, args, kwargs)
        else:
            result = _run_on_constants(own, twin, args, kwargs)
        if _has_lost_bits(result, twin, (args, kwargs)):
            _note_64_bits(result, twin, args, kwargs)
        return result

    return op


def _run_on_constants(
    own: Function, twin: Function, args: Any, kwargs: dict[str, Any]
) -> Any:
    if twin.__name__ in _CONVERSIONS and args:
        args = (narrowing.with_wide_integers(args[0]), *args[1:])
    if narrowing.would_wrap((args, kwargs)):
        with _eagerly():
            return _run_on_tensorflow(twin, args, kwargs)
    args, kwargs = tensors.map_leaves(tensors.to_native, (args, kwargs))
    with scopes.natively():
        return own(*args, **kwargs)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    with tf.init_scope(), tf.device("CPU:0"), context.changed(eager=True):
        yield


def _has_lost_bits(result: Any, twin: Function, arguments: Nest) -> bool:
    """Whether `result` is native, and was computed from constants with more bits."""
    # The other families leave answers open, such as the sign of a singular vector.
    if keras_internals.family_of(twin) not in ("core", "math", "numpy"):
        return False
    results, leaves = tensors.leaves(result), tensors.leaves(arguments)
    return (
        context.in_non_native_graph()
        and any(native.is_tensor(x) and not dtypes.is_64_bit(x) for x in results)
        and not any(_beyond_native(x) and not narrowing.is_noted(x) for x in leaves)
        and narrowing.may_lose_bits(leaves)
    )


def _note_64_bits(result: Any, twin: Function, args: Any, kwargs: Any) -> None:
    """Computes a native `result` once more, without narrowing the arguments."""
    with _eagerly():
        args, kwargs = operands.prepared(twin, args, kwargs, as_64_bit=True)
        args, kwargs = tensors.map_leaves(tensors.to_tensorflow, (args, kwargs))
        try:
            with context.changed(mode=Mode.TENSORFLOW):
                precise = registry.fixed(twin)(*args, **kwargs)
        except (AttributeError, TypeError, ValueError, tf.errors.OpError):
            return  # The call works natively, so its result stands.
    for pair in zip(tensors.leaves(result), tensors.leaves(precise), strict=False):
        narrowing.note(*pair)


def _dtype_argument(args: Any, kwargs: dict[str, Any]) -> Any:
    """The dtype that one of the `_CONVERSIONS` is asked for."""
    return args[1] if len(args) > 1 else kwargs.get("dtype")


def _is_tensor(x: Any) -> bool:
    return bool(tf.is_tensor(x) or native.is_tensor(x))


def _convert_to_numpy(x: Any) -> Any:
    if not any(map(tf.is_tensor, tensors.leaves(x))):
        return tensors.to_numpy(x)
    value = tf.get_static_value(x) if tf.is_symbolic_tensor(x) else None
    if value is not None:
        return np.array(value)
    return keras_internals.tensorflow_op("core", "convert_to_numpy")(x)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_native_seed(seed: Any) -> bool:
    """Whether `seed` is a constant that the native backend accepts."""
    return isinstance(seed, int | np.integer) or native.is_key(seed)


def _needs_tensorflow(twin: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    if context.current().mode is Mode.TENSORFLOW:
        return True
    if "seed" in kwargs and not _is_native_seed(kwargs["seed"]):
        return True
    if twin.__name__ == "convert_to_tensor" and args:
        if any(isinstance(leaf, str | bytes) for leaf in tensors.leaves(args[0])):
            return True
    return any(map(_beyond_native, tensors.leaves((args, kwargs))))


def _beyond_native(value: Any) -> bool:
    if tensors.is_graph_value(value) or _is_function(value):
        return True
    if tensors.is_variable(value) or isinstance(value, keras.random.SeedGenerator):
        return True
    if isinstance(value, ragged_ops.RaggedSize):
        return True
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    # JAX would truncate a constant that is meant to match a 64-bit element.
    from_element = isinstance(value, tf.DType) or (
        context.current().layer is not None and isinstance(value, str)
    )
    return native.truncates_64_bits and from_element and dtypes.is_64_bit(value)


def _run_on_tensorflow(twin: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    context.note_keras_call()
    eager_faults.note_op(twin.__name__)
    if context.in_pipeline():
        # cuDNN cannot run on the CPU, and asking for it initialises the GPU.
        if twin.__name__ == "cudnn_ok":
            return False
        if twin.__name__ in _CUDNN_ONLY:
            raise NotImplementedError
    with scopes.pipeline_device():
        if context.in_non_native_graph():
            args, kwargs = operands.prepared(twin, args, kwargs)
        if twin.__name__ in _CONVERSIONS and args and _dtype_argument(args, kwargs):
            args = (_before_cast(args[0]), *args[1:])
        else:
            args, kwargs = counterparts.as_in_eager_call((args, kwargs))
        if native.is_foreign:
            args, kwargs = _convert_arguments((args, kwargs))
        with context.changed(mode=Mode.TENSORFLOW):
            result = ragged_ops.call(registry.fixed(twin), args, kwargs)
    if twin.__name__ == "shape":
        counterparts.note_sizes(result)
    return result


def _before_cast(value: Any) -> Any:
    """`value` with all its precision, and no counterpart for the cast to keep."""
    if counterparts.of(value) is None:
        return value
    return tf.identity(counterparts.most_precise(value))


def _convert_arguments(arguments: Nest) -> Any:
    arguments = tensors.map_leaves(tensors.to_tensorflow, arguments)
    with scopes.natively():
        keeps_64_bits = keras_internals.native_keeps_64_bits(native.has_dtype)
    if not keeps_64_bits and not any(map(dtypes.is_64_bit, tensors.leaves(arguments))):
        arguments = tensors.map_leaves(dtypes.narrow, arguments)
    return tensors.map_leaves(_as_callback, arguments)


def _as_callback(value: Any) -> Any:
    """Makes the body of a `cond` or a loop run in its caller's mode."""
    if not _is_function(value):
        return value
    mode = context.current().mode

    def callback(*args: Any, **kwargs: Any) -> Any:
        with context.changed(mode=mode):
            outputs = counterparts.as_in_eager_call(value(*args, **kwargs))
            return tensors.map_leaves(tensors.to_tensorflow, outputs)

    return callback


@functools.cache
def _twins_by_native_id() -> dict[int, Function]:
    return {
        id(own): vars(twin_module)[name]
        for module, twin_module in keras_internals.TENSORFLOW_TWINS.items()
        for name, own in vars(resolve(module)).items()
        if keras_internals.is_tensorflow_op(vars(twin_module).get(name))
    }


@around
def route_call_fn(original: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`__call__` for op classes that took their function at import."""
    twin = _twins_by_native_id().get(id(op.call_fn)) if context.routing() else None
    if twin is None or tensors.has_keras_tensor((args, kwargs)):
        return original(op, *args, **kwargs)
    routed = object.__new__(type(op))  # A copy, since other threads may run `op`.
    vars(routed).update(vars(op), call_fn=_dispatcher(op.call_fn, twin))
    return original(routed, *args, **kwargs)


@around
def transform_at_each_call(original: Function, *args: Any, **kwargs: Any) -> Any:
    """Makes a decorator such as `custom_gradient` choose its backend late."""
    with scopes.natively() if context.current().mode else contextlib.nullcontext():
        own = original(*args, **kwargs)

    @functools.wraps(own, updated=())
    def transformed(*inputs: Any, **options: Any) -> Any:
        if not context.routing():
            return own(*inputs, **options)
        inputs = tensors.map_leaves(tensors.to_tensorflow, inputs)
        return original(*args, **kwargs)(*inputs, **options)

    return transformed

"""Lets `fit`, `evaluate` and `predict` take a model that starts with strings.

The front of the model runs as a `map` over the batches. A step gets what it has
made, under a key that tells the model to run only the rest. So callbacks, the
optimizer and saved files all see the one whole model.
"""

import functools
import inspect
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_tfdata_patch._aliases import Dataset, Model, Nest
from keras_tfdata_patch._dispatch import context
from keras_tfdata_patch._graph_only import splitting
from keras_tfdata_patch._graph_only.internals import DatasetAdapter
from keras_tfdata_patch._native import native
from keras_tfdata_patch._patching import Function, around, replacing
from keras_tfdata_patch._thread_values import ThreadValue

_FEATURES = "_tfdata_features"
#: The model that is reading data, and whether it will train on the next that it gets.
_reader: ThreadValue[tuple[Model, bool] | None] = ThreadValue(None)


def _inputs_of(model: Model) -> list[Any]:
    is_graph = isinstance(model, keras.Sequential | keras.Function)
    return list(getattr(model, "inputs", None) or ()) if is_graph else []


def _as_tensor_if_text(column: Any) -> Any:
    """Keras takes NumPy's and pandas's strings on the TensorFlow backend only."""
    dtype = getattr(column, "dtype", None)
    if getattr(dtype, "kind", None) not in tuple("OSTU"):
        return column
    return tf.constant(np.asarray(column, object), tf.string)


@around("keras:Model", ("fit", "evaluate", "predict"), needed=native.is_foreign)
def split_model(original: Function, model: Model, *args: Any, **kwargs: Any) -> Any:
    """The front of a model that takes strings must run in `tf.data`."""
    inputs = _inputs_of(model)
    lacks_input = isinstance(model, keras.Sequential) and not inputs
    is_split = splitting.needs_split(model, inputs) or (
        lacks_input and splitting.has_graph_only_layer(model)
    )
    if is_split:
        call = inspect.signature(original).bind(model, *args, **kwargs)
        for name in call.arguments.keys() & {"x", "validation_data"}:
            given = call.arguments[name]
            call.arguments[name] = keras.tree.map_structure(_as_tensor_if_text, given)
        (model, *args), kwargs = call.args, call.kwargs  # type: ignore[assignment]
    try:
        with _reader.set_to((model, original.__name__ == "fit") if is_split else None):
            return original(model, *args, **kwargs)
    except Exception as error:
        if not is_split:
            _explain(model, error)
        raise


@around(
    "keras.src.trainers.epoch_iterator:EpochIterator",
    "__init__",
    needed=native.is_foreign,
)
def map_front(original: Function, steps: Any, *args: Any, **kwargs: Any) -> None:
    """The front of a model must run on batches, and here all data has become those."""
    original(steps, *args, **kwargs)
    if (reader := _reader.value) is None:
        return
    (model, training), adapter = reader, steps.data_adapter
    _reader.value = model, False  # After its training data, `fit` only validates.
    dataset = adapter.get_tf_dataset()
    if not _inputs_of(model):
        spec, _, _ = keras.utils.unpack_x_y_sample_weight(dataset.element_spec)
        if not splitting.needs_split(model, tf.nest.flatten(spec)):
            return
        # Keras would give it an `Input` of floats.
        shape, dtype = (None, *spec.shape[1:]), spec.dtype.name
        model._layers.insert(0, keras.layers.InputLayer(batch_shape=shape, dtype=dtype))
        model.build(shape)
    if isinstance(adapter, DatasetAdapter):
        adapter._dataset = _mapped(dataset, model, training)
        return
    # Keras's own iterator, so that arrays are shuffled and resumed as they always are.
    batches = functools.partial(type(adapter).get_numpy_iterator, adapter)
    dataset = tf.data.Dataset.from_generator(
        lambda: map(keras.tree.lists_to_tuples, batches()),
        output_signature=dataset.element_spec,
    )
    mapped = DatasetAdapter(_mapped(dataset, model, training))
    for name in ("get_jax_iterator", "get_numpy_iterator", "get_torch_dataloader"):
        setattr(adapter, name, getattr(mapped, name))


def _mapped(dataset: Dataset, model: Model, training: bool) -> Dataset:
    front = splitting.split(model).front
    if training and front.trainable_weights:
        raise ValueError(
            f"Model '{model.name}' would train '{front.trainable_weights[0].path}', "
            "whose layer comes before a lookup, or takes strings or a ragged tensor. "
            f"On the '{native.name}' backend it runs in `tf.data`, where nothing "
            "trains. Set its `trainable` to `False`, or give it dense numbers, as "
            "with `TextVectorization(output_sequence_length=...)`."
        )

    def run_front(*batch: Nest) -> Nest:
        features = keras.tree.flatten(front(batch[0], training=training))
        if any(
            x.dtype == tf.string or isinstance(x, tf.RaggedTensor) for x in features
        ):
            raise TypeError(
                f"Model '{model.name}' returns strings or a ragged tensor, which the "
                f"'{native.name}' backend does not have. Leave its last layer out, or "
                "run all of it in a graph, as with `dataset.map(model)`."
            )
        return {_FEATURES: tuple(features)}, *batch[1:]

    return dataset.map(run_front)


def _is_features(inputs: Nest) -> bool:
    return type(inputs) is dict and _FEATURES in inputs


@replacing(
    ("keras.src.models.functional:Functional", "keras:Sequential"),
    "call",
    needed=native.is_foreign,
)
def call_back_of_model(original: Function) -> Function:
    """A step gets what the front has made, and must run only the rest."""

    @functools.wraps(original)
    def call(self: Model, inputs: Nest, *args: Any, **kwargs: Any) -> Any:
        if not _is_features(inputs):
            return original(self, inputs, *args, **kwargs)
        back = splitting.split(self).back
        return back(list(inputs[_FEATURES]), training=kwargs.get("training"))

    return call


@replacing("keras:Model", "__call__", needed=native.is_foreign)
def explain_call_on_strings(inherited: Function) -> Function:
    """Keras's error would not say that strings need a graph.

    This patches `Model.__call__`, so that other layers do not pay for it.
    """

    @functools.wraps(inherited)
    def call(self: Model, *args: Any, **kwargs: Any) -> Any:
        if args and _is_features(args[0]):  # It would check them as raw inputs.
            return self.call(*args, **kwargs)
        try:
            # Not `inherited`, which lacks the patches of `Layer.__call__`.
            return super(keras.Model, self).__call__(*args, **kwargs)
        except Exception as error:
            if _inputs_of(self) and not context.routing():
                _explain(self, error)
            raise

    return call


def _explain(model: Model, error: Exception) -> None:
    if inputs := _inputs_of(model):
        takes_strings = any(x.dtype == "string" for x in inputs)
    else:
        text_layers = keras.layers.StringLookup | keras.layers.TextVectorization
        takes_strings = any(isinstance(x, text_layers) for x in model._flatten_layers())
        takes_strings &= any(word in str(error) for word in ("str", "object", "bytes"))
    if takes_strings:
        raise TypeError(
            f"Model '{model.name}' takes strings, which the '{native.name}' backend "
            "does not have, so it runs only in a graph: in `Dataset.map`, after "
            "`export()`, or in `fit`, `evaluate` and `predict` of a Functional or "
            "Sequential model. For a subclassed one, take its text layers out, and "
            "write `keras.Sequential([keras.Input((), dtype='string'), text_layer, "
            "model])`."
        ) from error

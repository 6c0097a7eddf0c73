"""Every patch that this package makes, and why."""

from keras_tfdata_patch import (
    _arguments,
    _compat,
    _dispatch,
    _functional,
    _gaps,
    _inference,
    _iteration,
    _layers,
    _mirrors,
    _operators,
    _predict,
    _restart,
    _scope,
    _seeds,
    _tensors,
    _tracing,
    _transformations,
    _variables,
)
from keras_tfdata_patch._patching import Patch

_FOREIGN = not _compat.ON_TENSORFLOW
_ON_JAX = _compat.NATIVE == "jax"

_DATA = "tensorflow.python.data"
_DATASET = f"{_DATA}.ops.dataset_ops:DatasetV2"
_DATA_LAYER = "keras.src.layers.preprocessing.data_layer:DataLayer"
_FUNCTION = "keras.src.ops.function:Function"
_LAYER = "keras.src.layers.layer:Layer"
_GENERATOR = "keras.src.random.seed_generator:SeedGenerator"
_TRAINER = "keras.src.models.model:Trainer"
_VARIABLE = "keras.src.backend:Variable"

_TRACING = (
    Patch(
        "tensorflow.python.framework.func_graph",
        "func_graph_from_py_func",
        _tracing.route_while_tracing,
        reason="Keras has no way to learn that a TensorFlow trace has begun.",
    ),
    Patch(
        f"{_DATA}.ops.structured_function:StructuredFunctionWrapper",
        "__init__",
        _tracing.trace_pipeline_function,
        reason="A pipeline function runs on the CPU, and once per element.",
    ),
    Patch(
        "tensorflow.python.autograph.core.config",
        "CONVERSION_RULES",
        _tracing.skip_this_package,
        reason="AutoGraph leaves Keras alone, but would rewrite this package.",
    ),
    Patch(
        "keras.src.utils.backend_utils",
        "set_backend",
        _restart.patch_new_keras,
        reason="It imports a new Keras, which has none of these patches.",
        in_place=True,
    ),
)

_OPS = (
    Patch(
        tuple(_compat.TENSORFLOW_TWINS),
        "__class__",
        _dispatch.routed_module_class,
        reason="Each op looks its implementation up in the backend's modules.",
        while_tracing=True,
    ),
    Patch(
        (
            "keras.src.ops.operation:ElementwiseUnaryOperation",
            "keras.src.ops.operation:ElementwiseBinaryOperation",
        ),
        "__getattribute__",
        _dispatch.route_call_fn,
        reason="Elementwise op classes take their native function at import.",
        while_tracing=True,
        needed=_compat.HAS_CALL_FN,
    ),
    *(
        Patch(
            owner,
            name,
            _dispatch.transform_at_each_call,
            reason="It would bind a function to the native backend for good.",
            in_place=True,
            needed=_FOREIGN and exists,
        )
        for owner, name, exists in (
            ("keras.src.ops.core", "custom_gradient", True),
            ("keras.src.ops.core", "grad", _compat.HAS_GRAD),
            ("keras.src.backend.common.remat", "remat", True),
        )
    ),
    Patch(
        "keras.src.backend.config",
        "backend",
        _dispatch.answer_tensorflow,
        reason="Code that asks for the backend's name must take TensorFlow's path.",
        while_tracing=True,
        in_place=True,
        needed=_FOREIGN,
    ),
    Patch(
        *_compat.X64_TARGET,
        _compat.answer_explicit_x64(_scope.routing),
        reason="Ops would truncate 64-bit elements to 32 bits.",
        while_tracing=True,
        in_place=_compat.HAS_X64_MODE,
        needed=_FOREIGN,
    ),
    Patch(
        "keras.src.backend",
        "device_scope",
        _dispatch.also_place_graph_ops,
        reason="`keras.device` would place only native ops.",
        while_tracing=True,
        needed=_FOREIGN,
    ),
    Patch(
        "keras.src.distribution.distribution_lib",
        "distribute_tensor",
        _dispatch.skip_graph_tensors,
        reason="A native device layout cannot apply to a graph tensor.",
        while_tracing=True,
        needed=_FOREIGN,
    ),
)

_GAPS = (
    Patch(
        "keras.src.layers.preprocessing.image_preprocessing.mix_up",
        "ops",
        _gaps.without_numpy_conversion,
        reason="Given masks or boxes, `MixUp` asks a graph tensor for its value.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.ops.math:ViewAsComplex",
        "call",
        _gaps.call_view_as_complex,
        reason="As a node it multiplies a float by `1j`, which TensorFlow refuses.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.layers.rnn.time_distributed:TimeDistributed",
        "call",
        _gaps.call_for_every_step,
        reason="For an unknown length it runs as many steps as the batch has rows.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.ops.linalg",
        ("_assert_square", "_assert_a_b_compat"),
        _gaps.allow_unknown_sizes,
        reason="It takes an unknown size for a wrong one.",
        while_tracing=True,
    ),
)

_CONSTANTS = (
    Patch(
        "tensorflow.python.framework.tensor_conversion_registry",
        "convert",
        _tensors.accept_native_operands,
        reason="TensorFlow would freeze a variable, and fail on some native tensors.",
        while_tracing=True,
        needed=_FOREIGN,
    ),
    Patch(
        ("tensorflow:Tensor", "tensorflow:Variable"),
        "__getitem__",
        _tensors.index_graph_tensor,
        reason="A graph tensor refuses native indices and index arrays.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow:Tensor",
        _operators.OTHERS,
        _operators.promote,
        reason="In a layer they would refuse mixed dtypes, or truncate a constant.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow:Tensor",
        _operators.DIVISION,
        _operators.promote_to_float,
        reason="The same, and a layer would get float64 from two integers.",
        while_tracing=True,
    ),
    Patch(
        "jax._src.array:ArrayImpl",
        "__getitem__",
        _tensors.index_native_tensor,
        reason="A JAX array refuses a graph tensor as its index.",
        while_tracing=True,
        needed=_ON_JAX,
    ),
)

_LAYERS = (
    Patch(
        _LAYER,
        "__call__",
        _layers.route_call,
        reason="A layer runs on the side that its inputs belong to.",
    ),
    Patch(
        _LAYER,
        "_maybe_build",
        _layers.build_natively,
        reason="A layer that is built in a trace must still train natively.",
        while_tracing=True,
    ),
    Patch(
        _DATA_LAYER,
        "__call__",
        _layers.call_data_layer,
        reason="It casts ids, labels and masks, and switches a shared instance.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.utils.backend_utils:DynamicBackend",
        "_backend",
        _dispatch.dynamic_backend_name,
        reason="Built-in layers switch it for every thread, and may leave it so.",
        while_tracing=True,
        adds=True,
        needed=_FOREIGN,
    ),
)

_WEIGHTS = (
    Patch(
        (_VARIABLE, _GENERATOR),
        "__init__",
        _variables.create_natively,
        reason="State that is created in a trace must outlive the graph.",
        while_tracing=True,
    ),
    Patch(
        _VARIABLE,
        "value",
        _variables.read_mirror,
        reason="A graph would keep the value that the variable had when traced.",
        while_tracing=True,
        needed=_FOREIGN,
    ),
    Patch(
        _VARIABLE,
        ("__array__", "__float__", "__int__"),
        _variables.read_natively,
        reason="Asking for a variable's number must still give a number.",
        while_tracing=True,
        needed=_FOREIGN,
    ),
    Patch(
        _VARIABLE,
        "__array_priority__",
        _variables.outrank_numpy,
        reason="`array * variable` would freeze the variable.",
        while_tracing=True,
        adds=True,
    ),
    Patch(
        _VARIABLE,
        "assign",
        _variables.guard_assign,
        reason="Pipelines must see new values, and must not write graph tensors.",
        needed=_FOREIGN,
    ),
    Patch(
        _DATA_LAYER,
        "convert_weight",
        _variables.follow_adapted_state,
        reason="`Normalization` keeps its statistics in tensors, not variables.",
        while_tracing=True,
    ),
    Patch(
        _TRAINER,
        "_purge_model_variables",
        _mirrors.note_taken_values,
        reason="JAX's `fit` empties the variables that a trace may need to read.",
        needed=_ON_JAX,
    ),
    Patch(
        "keras.src.trainers.epoch_iterator:EpochIterator",
        "__iter__",
        _iteration.before_epoch,
        reason="Optimizers bypass `assign`, and one iterator may serve many epochs.",
    ),
    Patch(
        _DATASET,
        ("_apply_debug_options", "get_single_element"),
        _iteration.before_iteration,
        reason="Reading a dataset must start from current weights and new keys.",
    ),
    Patch(
        f"{_DATA}.ops.iterator_ops:OwnedIterator",
        "_serialize_to_tensors",
        _iteration.save_iterator,
        reason="TensorFlow refuses to checkpoint a function that reads a variable.",
    ),
    Patch(
        _DATASET,
        "snapshot",
        _iteration.warn_of_snapshot,
        reason="A snapshot would serve old weights in silence.",
    ),
)

_RANDOMNESS = (
    Patch(
        _GENERATOR,
        "next",
        _seeds.next_seed,
        reason="Its one counter is frozen in a graph, or raced for by threads.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.backend.tensorflow.random",
        "draw_seed",
        _seeds.draw_seed,
        reason="It refuses a tensor as the seed, and would narrow our keys.",
        while_tracing=True,
    ),
    Patch(
        _DATASET,
        ("map", "flat_map", "interleave", "reduce"),
        _transformations.key_elements,
        reason="A function that draws needs a key for each element.",
    ),
    Patch(
        _DATASET,
        ("filter", "take_while"),
        _transformations.key_predicate,
        reason="A predicate that draws needs a key, which must not be passed on.",
    ),
    Patch(
        _DATASET,
        "group_by_window",
        _transformations.key_windows,
        reason="Each of its functions that draws needs keys of its own.",
    ),
    Patch(
        (
            f"{_DATA}.ops.scan_op:_ScanDataset",
            f"{_DATA}.ops.readers:ParallelInterleaveDataset",
            f"{_DATA}.experimental.ops.batching:_MapAndBatchDataset",
        ),
        "__init__",
        _transformations.key_elements_on_init,
        reason="TensorFlow also makes these stages without their `Dataset` method.",
    ),
    Patch(
        f"{_DATA}.experimental.ops.data_service_ops",
        "_register_dataset",
        _iteration.send_to_workers,
        reason="Workers would repeat each other's draws, and keep old weights.",
    ),
)

_PYTHON_VALUES = (
    Patch(
        "keras.src.layers.layer",
        "is_backend_tensor_or_symbolic",
        _arguments.accept_python_values,
        reason="It refuses Python values by position, and in a nest of tensors.",
    ),
    Patch(
        "keras.src.layers.layer:CallSpec",
        "__init__",
        _arguments.set_values_aside,
        reason="It would ask a Python value for its shape.",
    ),
    Patch(
        _LAYER,
        "_set_mask_metadata",
        _arguments.mask_tensors_only,
        reason="It would attach a mask to a Python value.",
    ),
    Patch(
        "keras.src.backend",
        "compute_output_spec",
        _inference.infer_for_keras,
        reason="Each backend fails on Python values, or turns them into tensors.",
    ),
    Patch(
        _LAYER,
        "compute_output_spec",
        _inference.infer_for_layer,
        reason="A value that is known at build time must come back as itself.",
    ),
    Patch(
        "keras.src.ops.node:Node",
        "__init__",
        _functional.record_values,
        reason="It refuses outputs that are not tensors.",
    ),
    Patch(
        (_FUNCTION, "keras.src.models.functional:Functional"),
        "__init__",
        _functional.accept_value_outputs,
        reason="It refuses Python values as a model's outputs.",
    ),
    Patch(
        _FUNCTION,
        "_run_through_graph",
        _functional.check_values_while_running,
        reason="A value that was taken as constant could change in silence.",
    ),
    Patch(
        _FUNCTION,
        "compute_output_spec",
        _functional.infer_model_outputs,
        reason="A nested model would turn its Python values into tensors.",
    ),
    Patch(
        "keras.src.models.sequential:Sequential",
        "build",
        _functional.mark_chain,
        reason="It would keep the sizes of its first input for all later ones.",
    ),
    Patch(
        _TRAINER,
        "predict_step",
        _predict.encode_step,
        reason="A compiled step can return only tensors.",
    ),
    Patch(
        _TRAINER,
        ("predict", "predict_on_batch"),
        _predict.decode_predictions,
        reason="It must turn the step's codes back into Python values.",
    ),
)

PATCHES = (
    *_TRACING,
    *_OPS,
    *_GAPS,
    *_CONSTANTS,
    *_LAYERS,
    *_WEIGHTS,
    *_RANDOMNESS,
    *_PYTHON_VALUES,
)

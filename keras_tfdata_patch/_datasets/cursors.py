"""Saves and restores how far `fit` has read the iterator of its dataset."""

import collections
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from keras_tfdata_patch._compat import dataset_internals, tf_internals
from keras_tfdata_patch._core.aliases import Dataset, Tensor
from keras_tfdata_patch._datasets import checkpoints
from keras_tfdata_patch._datasets.iteration import reading_of
from keras_tfdata_patch._datasets.stages import Stage, stage_of
from keras_tfdata_patch._patching import Function

# Stateful ops that give a restored iterator the results that the old one had.
_REPEATABLE = frozenset(
    {"DummySeedGenerator", "DummyMemoryCache", "DummyIterationCounter", "PrintV2"}
    | {"ReadFile", "ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
)
# Stages that have a symbolic checkpoint, and open all inputs for their first element.
_SYMBOLIC = re.compile(
    r"(Parallel|Padded)?(Tensor|TensorSlice|Range|TFRecord|TextLine|Map|Batch|Unbatch"
    r"|Filter|FlatMap|Interleave|Zip|Take|Skip|Shard|Shuffle|Repeat|Prefetch|Options"
    r"|AssertCardinality)Dataset(V\d)?",
    re.IGNORECASE,
)
# A symbolic checkpoint goes over a shuffle's whole buffer for each element.
_LARGEST_BUFFER = 128
# A shuffle has a record for each element. So many are written together.
_RECORDS = 32
# The arguments of a stage that decide which elements it has made at a given step.
_SIZES = ("batch_size", "count", "start", "stop", "step", "num_shards", "size", "shift")


def with_small_checkpoints(dataset: Dataset) -> Dataset:
    """`dataset`, with checkpoints that leave out what it has prefetched, if exact.

    Such a checkpoint loses the position of a random source that has been read out.
    That matters only if it is read again.
    """
    if (last := stage_of(dataset._variant_tensor)) is None or last.reads_variables():
        return dataset
    stages = list(last.upstream())
    inner = [node.op for node in last.nodes() if "Dataset" in node.op]
    names = inner + [stage.name.replace("_", "") for stage in stages]
    if not all(map(_SYMBOLIC.fullmatch, names)) or any(map(_reads_again, stages)):
        return dataset
    if any(re.match("Shuffle|Repeat", name) for name in inner):
        return dataset
    buffers = (x.arguments["buffer_size"] for x in stages if "shuffle" in x.name)
    if not all(0 < size <= _LARGEST_BUFFER for size in buffers):
        return dataset
    options = tf.data.Options()
    options.experimental_symbolic_checkpoint = True
    return dataset.with_options(options)


def _reads_again(stage: Stage) -> bool:
    sources = list(map(stage_of, stage.arguments.get("other_arguments", ())))
    if stage.name == "repeat_dataset":  # A shuffle just before it is always open.
        sources = [y for x in stage.inputs for y in (x.inputs if x.reshuffles else [x])]
    return any(x and (x.has_shuffles or x.contents.streams) for x in sources)


def describe(data: Any) -> list[str]:
    """What must be the same in a dataset for a position in it to mean the same."""
    if not isinstance(data, tf.data.Dataset):
        return ["an input that is no `tf.data.Dataset`"]
    last = stage_of(data._variant_tensor)
    stages = reversed(list(last.upstream())) if last else ()
    spec = tf.nest.flatten(data.element_spec)
    return [*(text for x in stages for text in _describe_stage(x)), *map(str, spec)]


def _describe_stage(stage: Stage) -> Iterator[str]:
    name = stage.kind
    names = (*_SIZES, "buffer_size") if name == "shuffle" else _SIZES
    given = stage.arguments
    sizes = [f"{x}={int(given[x])}" for x in names if x in given]
    if name == "tensor_slice":
        sizes.append(f"{given['components'][0].shape[0]} rows")
    if name != "options":
        yield f"{name}({', '.join(sizes)})"


class Cursor:
    """One iterator of `fit`, which on JAX reads some batches ahead of its steps."""

    def __init__(self, handle: Tensor, steps: Any) -> None:
        self._handle, self._tap = handle, _Tap()
        handle._tfdata_tap = self._tap
        reading = reading_of(handle)
        assert reading is not None
        self._stage = reading.stage
        # On JAX, Keras may add a `batch` that stacks those of one execution.
        given = stage_of(steps.data_adapter._dataset._variant_tensor)
        is_stacked = given is not self._stage
        self._steps_per_element = steps.steps_per_execution if is_stacked else 1
        most = 2 + steps.steps_per_execution // self._steps_per_element
        self._tap.recent = collections.deque(maxlen=most)

    def get_state(self, steps_done: int) -> dict[str, Any] | str:
        """Its state after so many steps, or why it has none."""
        if stateful := checkpoints.other_state(self._stage) - _REPEATABLE:
            is_python = any("PyFunc" in name for name in stateful)
            cause = "Python code" if is_python else f"the stateful op `{min(stateful)}`"
            return f"its dataset runs {cause}"
        used = -(-steps_done // self._steps_per_element)
        ahead, recent = max(0, self._tap.count - used), list(self._tap.recent)
        if ahead > len(recent):
            return "Keras reads too far ahead in it"
        policy = tf.data.experimental.ExternalStatePolicy.IGNORE.value
        try:
            state = dataset_internals.ops.serialize_iterator(self._handle, policy)
        except tf.errors.OpError as error:
            return f"TensorFlow cannot save its iterator ({error.message})"
        return {
            "records": [
                state[n : n + _RECORDS] for n in range(0, len(state), _RECORDS)
            ],
            "used": used,
            "ahead": recent[len(recent) - ahead :] + list(self._tap.waiting),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        dataset_internals.ops.deserialize_iterator(self._handle, _records(state))
        self._tap.count = state["used"]
        self._tap.waiting.extend(state["ahead"])


def _records(state: dict[str, Any]) -> Tensor:
    return tf.stack([x for part in state["records"] for x in tf.unstack(part)])


def usable(state: dict[str, Any] | str, dataset: Dataset) -> dict[str, Any] | str:
    """What `get_state` gave, or why an iterator cannot go on from it."""
    if isinstance(state, str) or not (stage := stage_of(dataset._variant_tensor)):
        return state
    return checkpoints.objection(stage, _records(state)) or state


class _Tap:
    """Keeps the last elements of an iterator, as flat tensors."""

    def __init__(self) -> None:
        self.count = 0
        self.recent: collections.deque[list[Tensor]] = collections.deque()
        #: Those that the broken run had read, and not yet trained on.
        self.waiting: collections.deque[list[Tensor]] = collections.deque()


def keep_recent_elements(original: Function) -> Function:
    """`OwnedIterator.__next__`. It is called for each element, hence not `around`."""

    def next_element(iterator: Any) -> Any:
        tap = getattr(iterator._iterator_resource, "_tfdata_tap", None)
        if tap is None:
            return original(iterator)
        structure, spec = tf_internals.structure, iterator.element_spec
        if tap.waiting:
            flat = tap.waiting.popleft()
            element = structure.from_compatible_tensor_list(spec, flat)
        else:
            flat = structure.to_tensor_list(spec, element := original(iterator))
        tap.count += 1
        tap.recent.append(flat)
        return element

    return next_element

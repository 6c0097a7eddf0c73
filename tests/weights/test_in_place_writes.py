"""On PyTorch the next element sees every write, whatever it costs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import NATIVE, Dataset, only_on
from keras import layers, ops
from reading import READERS, first, unbuffered

from keras_tfdata_patch import refresh_weights
from keras_tfdata_patch._weights import mirrors

if NATIVE == "torch":
    import torch

pytestmark = [only_on("torch"), pytest.mark.core]
ZEROS = Dataset.from_tensors(0).repeat()
LARGE = 2**19


def step(kind, **options):
    def write(parameter):
        parameter.grad = -torch.ones_like(parameter)
        getattr(torch.optim, kind)([parameter], lr=1.0, **options).step()
        parameter.grad = None

    return write


def by_vector(parameter):
    vector = torch.nn.utils.parameters_to_vector([parameter])
    torch.nn.utils.vector_to_parameters(vector + 1, [parameter])


WRITES = {
    "sgd": step("SGD"),
    "fused": step("Adam", fused=True, eps=0.0),
    "data": lambda parameter: parameter.data.add_(1),
    "numpy": lambda parameter: parameter.detach().numpy().__iadd__(1),
    "vector": by_vector,
}


def table_and_rows(read=ops.take):
    table = keras.Variable(np.zeros(LARGE, "float32"))
    return table, unbuffered(ZEROS.map(lambda i: read(table, i)))


@pytest.mark.parametrize("size", [1, LARGE])
@pytest.mark.parametrize("write", WRITES)
def test_next_element_sees_each_write(write, size):
    weight = keras.Variable(np.zeros(size, "float32"))
    iterator = iter(unbuffered(ZEROS.map(lambda i: ops.take(weight, i))))
    for count in range(4):
        assert float(next(iterator)) == pytest.approx(count)
        WRITES[write](weight.value)


@pytest.mark.parametrize("reader", READERS)
def test_each_way_to_read_sees_a_write(reader):
    weight = keras.Variable([0.0])
    read = READERS[reader](iter(unbuffered(ZEROS.map(lambda i: weight[i]))))
    for count in range(3):
        assert read() == count
        weight.value.data.add_(1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float64", "int8", "bool"])
def test_write_is_seen_in_any_dtype(dtype):
    weight = keras.Variable("zeros", (3, 2), dtype, trainable=False)
    iterator = iter(unbuffered(ZEROS.map(lambda _: weight)))
    weight.value.data[2, 1] = 1
    assert np.flatnonzero(next(iterator).numpy()).tolist() == [5]


def test_weight_that_holds_nan_is_not_copied_again():
    weight = keras.Variable([np.nan])
    iterator = iter(ZEROS.map(lambda _: weight))
    before = mirrors.mirrors[id(weight), "_value"].value
    next(iterator)
    assert mirrors.mirrors[id(weight), "_value"].value is before


def test_pipeline_never_reads_the_memory_of_a_table():
    """`share_memory_()` frees it, while a buffer is being filled from it."""
    table, rows = table_and_rows()
    first(rows)
    copy = np.asarray(mirrors.mirrors[id(table), "_value"].value)
    assert not np.shares_memory(copy, table.value.detach().numpy())


@pytest.mark.parametrize(
    "read",
    [
        lambda t, i: t,
        lambda t, i: t[i : i + 64],
        lambda t, i: ops.reshape(t, (2, -1))[i],
    ],
)
def test_element_does_not_change_afterwards(read):
    table, rows = table_and_rows(read)
    element = next(iter(rows))
    table.value.data.add_(1)
    assert not element.numpy().any()


def test_table_stays_with_its_views():
    memory = np.zeros(LARGE + 16, "float32")
    start = next(n for n in range(2) if memory[n:].ctypes.data % 64)
    view = torch.from_numpy(memory[start:])
    table = keras.Variable(view)
    iterator = iter(unbuffered(ZEROS.map(lambda i: ops.take(table, i))))
    view += 1
    assert next(iterator) == table.numpy()[0] == 1


def test_table_that_fit_trains_is_held_for_the_epoch():
    embedding, seen = layers.Embedding(LARGE, 1, embeddings_initializer="zeros"), []

    def label(i):
        note = lambda row: seen.append(row.item()) or row + 1  # noqa: E731
        row = tf.numpy_function(note, [embedding(i)], "float32")
        return i, tf.ensure_shape(row, (1, 1))

    dataset = unbuffered(ZEROS.batch(1).take(3).map(label))
    next(iter(dataset))
    model = keras.Sequential([embedding])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    model.fit(dataset, epochs=2, shuffle=False, verbose=0)
    assert seen[-6:] == [0, 0, 0, 1, 1, 1]


def test_other_dtype_is_refused():
    layer = layers.Dense(1)
    dataset = Dataset.from_tensors([[1.0]]).map(layer)
    layer.half()
    with pytest.raises(RuntimeError, match="another shape or dtype"):
        first(dataset)
    layer.float()
    assert first(dataset).dtype == "float32"


def test_memory_that_moves_is_followed():
    for size in (1, LARGE):
        weight = keras.Variable("zeros", (size,))
        iterator = iter(unbuffered(ZEROS.map(lambda i, w=weight: ops.take(w, i))))
        weight.value.share_memory_()
        weight.value.data.add_(1)
        assert next(iterator) == 1


def test_running_iterator_refuses_a_sharded_weight_that_has_changed(
    tmp_path, monkeypatch
):
    from torch.distributed import tensor

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path}/store"
    torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    try:
        mesh, weight = tensor.init_device_mesh("cpu", (1,)), keras.Variable([0.0])
        weight._value = tensor.distribute_tensor(
            torch.zeros(1), mesh, [tensor.Shard(0)]
        )
        iterator = iter(unbuffered(ZEROS.map(lambda i: weight[i])))
        assert next(iterator) == 0
        weight._value.add_(1)
        with pytest.raises(RuntimeError, match="refresh_weights"):
            next(iterator)
        refresh_weights()
        assert next(iterator) == 1
    finally:
        torch.distributed.destroy_process_group()

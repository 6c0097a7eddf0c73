"""People's own layers may test graph tensors in Python."""

import functools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import Dataset, collect, mapped, only_on, to_numpy
from keras import layers, ops

pytestmark = pytest.mark.core
IMAGE = np.arange(100 * 7, dtype="float32").reshape(100, 7, 1)


def as_layer(fn):
    class Custom(keras.Layer):
        def call(self, x):
            return fn(x)

    return Custom()


def of_unknown_size(array):
    return Dataset.from_tensors(array).map(
        lambda x: tf.compat.v1.placeholder_with_default(x, [None] * array.ndim)
    )


def flip_if_tall(x):
    height, width, _ = ops.shape(x)
    if height > width and ops.mean(x) > 0:
        return ops.flip(x, 0)
    return x


def halve_while_large(x):
    while ops.max(x) > 10:
        x = x / 2
    return x


def sum_of_rows(x):
    total = x[0] * 0
    for i in range(len(x)):
        total = total + x[i]
    return total


def square_crop(x):
    side = min(ops.shape(x)[:2])
    return x[:side, : max(side - 2, 1)]


def shrink(x):
    height, width, _ = ops.shape(x)
    scale = min(1, 29 / max(height, width))
    return x[: int(height * scale)] * scale


def test_on_sizes_in_a_bare_function():
    (actual,) = of_unknown_size(IMAGE).map(square_crop)
    np.testing.assert_array_equal(actual, IMAGE[:7, :5])


@pytest.mark.parametrize(
    "fn", [flip_if_tall, halve_while_large, sum_of_rows, square_crop, shrink]
)
def test_gives_the_eager_answer(fn):
    (actual,) = of_unknown_size(IMAGE).map(as_layer(fn))
    expected = to_numpy(fn(ops.convert_to_tensor(IMAGE)))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)


def test_function_of_a_lambda_layer():
    assert mapped(layers.Lambda(halve_while_large), np.float32([16])) == 8


def test_int_keeps_64_bits():
    assert mapped(as_layer(lambda x: int(x) + 1), np.int64(2**40)) == 2**40 + 1


class Sometimes(keras.Layer):
    def __init__(self, layer=None, rate=0.5):
        super().__init__()
        self.layer, self.rate = layer or ops.negative, rate
        self.generator = keras.random.SeedGenerator(0)

    def call(self, x, training=True):
        if training and keras.random.uniform((), seed=self.generator) < self.rate:
            x = self.layer(x)
        return x


ONES = Dataset.from_tensors(np.float32([1])).repeat(400)


def test_each_element_takes_its_own_branch_also_in_nested_layers():
    assert np.mean(collect(ONES.map(Sometimes())) < 0) == pytest.approx(0.5, abs=0.08)
    nested = Sometimes(Sometimes(rate=2.0), rate=0.25)
    assert np.mean(collect(ONES.map(nested)) < 0) == pytest.approx(0.25, abs=0.08)


def test_in_a_sequential_that_is_not_built():
    model = keras.Sequential([layers.Rescaling(2), Sometimes(rate=2.0)])
    assert collect(ONES.take(1).batch(1).map(model)) == -2


def test_variable_that_only_the_branches_define():
    def fn(x):
        if ops.sum(x) > 0:
            y = x * 2
        else:
            y = x
        return y

    assert mapped(as_layer(fn), 1.0) == 2


def test_weights_are_followed_in_the_test_and_in_the_branch():
    dense = layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    layer = Sometimes(dense, rate=keras.Variable(0.0))
    dataset = ONES.take(1).batch(1).map(layer)
    assert collect(dataset) == 1
    layer.rate.assign(2.0)
    dense.set_weights([np.float32([[3]])])
    assert collect(dataset) == 3


def test_abandoned_attempt_does_not_unpair_equal_seeds():
    inside, twin = (layers.GaussianNoise(1.0, seed=1) for _ in range(2))

    def fn(x):
        x = inside(x, training=True)
        return x if ops.sum(x) < 99 else -x

    layer = as_layer(fn)
    pairs = collect(ONES.take(4).map(lambda x: (layer(x), twin(x, training=True))))
    np.testing.assert_array_equal(pairs[:, 0], pairs[:, 1])


def test_abandoned_attempt_leaves_the_input_as_it_was():
    def fn(sample):
        sample["x"] = sample["x"] * 2
        if sample["x"] > 0:
            sample["x"] = sample["x"] + 1
        return sample

    assert mapped(as_layer(fn), {"x": 1.0}) == {"x": 3.0}


def test_layer_that_works_as_it_is_runs_once_and_unconverted(capsys):
    def fn(x):
        print(x)  # AutoGraph would put it off until there is an element.
        return x

    ONES.map(as_layer(fn))
    assert capsys.readouterr().out.count("Tensor(") == 1


def test_other_threads_call_the_layer_natively_meanwhile():
    seen = []

    def call_natively():
        with ThreadPoolExecutor(1) as pool:
            seen.append(to_numpy(pool.submit(layer, np.float32([-2])).result()))

    def fn(x):
        x = x if ops.sum(x) > 0 else -x
        if tf.is_symbolic_tensor(x):
            tf.autograph.experimental.do_not_convert(call_natively)()
        return x

    layer = as_layer(fn)
    ONES.map(layer)
    assert seen == [2]


def torch_draw():
    import torch

    return torch.rand(()).item()


@pytest.mark.parametrize(
    "draw",
    [
        functools.partial(random.uniform, 0, 1),
        np.random.rand,
        np.random.default_rng().normal,
        pytest.param(torch_draw, marks=only_on("torch")),
    ],
)
def test_python_draw_is_not_frozen(draw):
    layer = as_layer(lambda x: x * draw() if ops.sum(x) > 0 else x)
    with pytest.raises(TypeError, match=r"same numbers\. Use `keras\.random`"):
        ONES.map(layer)


def append_in_branch(x):
    steps = []
    if keras.random.uniform(()) < 0.5:
        steps.append(ops.negative)
    return steps[0](x) if steps else x


def pop_in_loop(x):
    factors = [1.0, 2.0, 3.0]
    for _ in range(keras.random.randint((), 0, 3)):
        x = x * factors.pop()
    return x


@pytest.mark.parametrize("fn", [append_in_branch, pop_in_loop])
def test_change_of_a_list_is_not_frozen(fn):
    with pytest.raises(TypeError, match=r"changes `(steps|factors)` in an `if`"):
        ONES.map(as_layer(fn))


def test_change_of_a_list_on_the_layer_is_not_frozen():
    class Steps(keras.Layer):
        def call(self, x):
            self.steps = []
            if ops.sum(x) < 0:
                self.steps.append(ops.negative)
            return self.steps[0](x) if self.steps else x

    with pytest.raises(TypeError, match=r"changes `self\.steps`"):
        ONES.map(Steps())


def test_side_effect_is_not_repeated():
    def fn(x):
        tf.print(x)
        return x if ops.sum(x) > 0 else -x

    with pytest.raises(TypeError, match=r"`PrintV2`.*would run twice"):
        ONES.map(as_layer(fn))


def check_sign(x):
    if ops.sum(x) < 0:
        raise ValueError("negative")
    return x


def choose_function(x):
    function = ops.abs
    if ops.sum(x) < 0:
        function = ops.sin
    return function(x)


@pytest.mark.parametrize(
    ("fn", "cure"),
    [
        (check_sign, r"has a `raise`.*`tf\.debugging`"),
        (choose_function, "To choose between functions"),
        (lambda x: [ops.abs, ops.sin][keras.random.randint((), 0, 2)](x), "switch"),
        (lambda x: {0: 1.0}[keras.random.randint((), 0, 1)], "switch"),
        (lambda x: math.ceil(ops.sum(x)), "for those of `math`"),
        (lambda x: ops.cast(x, "int32") if ops.sum(x) > 0 else x, "Cast before it"),
        (eval("lambda x: x if x[0] > 0 else -x"), "needs the source"),
    ],
)
def test_what_cannot_be_converted_names_the_cure(fn, cure):
    with pytest.raises(Exception, match=cure):
        ONES.map(as_layer(fn))

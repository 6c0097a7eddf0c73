"""Gives each draw in a graph a seed of its own."""

from keras_tfdata_patch._dispatch import hooks
from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._random import rows, seeds, tf_random

PATCHES = (
    Patch(
        *hooks.ROUTE_OP,
        seeds.note_native_seed,
        reason="`explain` must know of a draw whose seed is a constant.",
    ),
    Patch(
        "keras.random:SeedGenerator",
        "next",
        seeds.next_seed,
        reason="Its one counter is frozen in a graph, or raced for by threads.",
        while_tracing=True,
    ),
    Patch(
        "keras.src.backend.tensorflow.random",
        "draw_seed",
        seeds.draw_seed,
        reason="It refuses a tensor as the seed, and would narrow our keys.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow.python.ops.parallel_for.control_flow_ops",
        "pfor",
        rows.key_rows,
        reason="All rows of a `vectorized_map` would share one draw.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow.python.ops.gen_random_ops",
        tuple(tf_random.RANDOM_OPS),
        tf_random.take_key,
        reason="A seeded op of `tf.random` would repeat its numbers in every epoch.",
        also=(("tensorflow.python.ops.gen_image_ops", tf_random.IMAGE_OP),),
        while_tracing=True,
        by_name=True,
    ),
    Patch(
        "tensorflow.python.framework.random_seed",
        "get_seed",
        tf_random.mark_counted_seed,
        reason="An op cannot tell a seed that was given from one that was counted out.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow.python.eager.polymorphic_function.function_context",
        "make_function_context",
        tf_random.trace_apart,
        reason="A `tf.function` would bring the stateful draws of an earlier trace.",
        while_tracing=True,
    ),
    Patch(
        "tensorflow.python.data.ops.structured_function:StructuredFunctionWrapper",
        "__init__",
        tf_random.key_earlier_draws,
        reason="Whether a function calls Keras is known only once it has been traced.",
    ),
)

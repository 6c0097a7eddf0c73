"""Gives each draw in a graph a seed of its own."""

from keras_tfdata_patch._patching import Patch
from keras_tfdata_patch._random import seeds

PATCHES = (
    Patch(
        "keras.src.random.seed_generator:SeedGenerator",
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
)

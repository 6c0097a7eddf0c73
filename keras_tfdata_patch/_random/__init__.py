"""Gives each draw in a graph a seed of its own."""

from keras_tfdata_patch._random import keys, seeds, tf_random

"""Lets models hold layers that only a graph can run, and trains such models."""

from keras_tfdata_patch._graph_only import layers, training

"""Exports a model as it was trained: with its preprocessing, in inference mode."""

from keras_tfdata_patch._export import archives, feature_spaces, inference, resources

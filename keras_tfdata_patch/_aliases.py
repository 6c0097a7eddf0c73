"""Names for the values that Keras and TensorFlow hand around without types."""

from typing import Any, TypeAlias

import keras
import tensorflow as tf

Tensor: TypeAlias = tf.Tensor
DType: TypeAlias = tf.DType
Op: TypeAlias = tf.Operation
Graph: TypeAlias = tf.Graph
Dataset: TypeAlias = tf.data.Dataset
Layer: TypeAlias = keras.Layer
Model: TypeAlias = keras.Model
Variable: TypeAlias = keras.Variable
Generator: TypeAlias = keras.random.SeedGenerator

#: What an op accepts: a tensor of either side, an array, a number or a list.
TensorLike: TypeAlias = Any
#: Tuples, lists and dictionaries, to any depth, or one leaf.
Nest: TypeAlias = Any

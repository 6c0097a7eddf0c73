"""Brings keys and current weights to the functions of `tf.data` pipelines."""

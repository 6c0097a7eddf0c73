"""Keeps variables native, and lets graphs follow their values."""

from keras_tfdata_patch._weights import following, records, variables

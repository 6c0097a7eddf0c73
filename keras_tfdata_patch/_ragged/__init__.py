"""Takes ragged batches through Keras's ops and layers."""

from keras_tfdata_patch._ragged import layers, ops

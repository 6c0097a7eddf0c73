"""Takes ragged batches through Keras's ops and layers."""

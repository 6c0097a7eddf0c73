"""Every Keras op and layer in `Dataset.map`, against the native eager result."""

"""Lets people's own layers test graph tensors with Python's `if` and `while`."""

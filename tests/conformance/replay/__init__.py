"""Replays, in `Dataset.map`, the calls that Keras's own tests make."""

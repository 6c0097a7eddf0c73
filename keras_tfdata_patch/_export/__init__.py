"""Exports a model as it was trained: with its preprocessing, in inference mode."""

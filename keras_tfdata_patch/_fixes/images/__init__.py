"""Faults in the image functions."""

"""Faults in layers."""

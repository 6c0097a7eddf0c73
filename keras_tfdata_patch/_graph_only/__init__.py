"""Lets models hold layers that only a graph can run, and trains such models."""

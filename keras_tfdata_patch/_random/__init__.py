"""Gives each draw in a graph a seed of its own."""

"""Rewrites that need to see a whole block."""

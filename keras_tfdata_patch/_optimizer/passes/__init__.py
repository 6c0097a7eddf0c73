"""Rewrites that change no bit."""

"""Keeps variables native, and lets graphs follow their values."""

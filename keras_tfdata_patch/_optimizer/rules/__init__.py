"""Rewrites of one op each. `driver.py` lists them."""

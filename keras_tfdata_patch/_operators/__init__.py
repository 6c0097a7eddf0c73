"""Every rule about dtypes, and the operators and indices of graph tensors.

There is one reference, the eager call, except that no 64-bit element is narrowed.
"""

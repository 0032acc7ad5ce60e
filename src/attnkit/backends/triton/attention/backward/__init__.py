"""Attention's backward pass. `kernels.py` has the algorithm."""

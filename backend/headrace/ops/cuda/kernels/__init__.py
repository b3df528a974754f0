"""Kernels in the Triton language, one a file. `fallback.py` has each in plain torch."""

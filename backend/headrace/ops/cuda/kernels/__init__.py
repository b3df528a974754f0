"""Kernels in the Triton language, one a file. Each has a fallback of its name in `plain.py`."""

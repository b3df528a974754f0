"""Kernels in the Triton language, one a file. Each has a twin of its name in `plain.py`."""

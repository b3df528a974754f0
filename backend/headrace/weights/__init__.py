"""Declared weights, and how they are read, cut and quantized."""

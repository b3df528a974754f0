"""Finds, starts and stops tritonserver."""

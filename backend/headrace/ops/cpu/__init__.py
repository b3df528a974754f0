"""The binding to the C++ kernels in backend/csrc."""

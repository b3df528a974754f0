"""The Triton models: tensors in, tensors out, metrics."""

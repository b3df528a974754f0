"""Tensor parallelism: rank 0 leads, and every rank runs its shard of each forward pass."""

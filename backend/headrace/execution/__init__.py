"""Turns a step plan into tokens: the runner, the KV tensors and the sampler."""

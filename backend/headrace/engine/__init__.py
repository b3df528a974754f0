"""The in-flight batching loop, and `LLM` on top of it. It works without Triton."""

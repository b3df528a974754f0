"""Speculative decoding: cheap guesses ride along in a step, and are kept if the model agrees."""

"""The tensors that clients see, and how they map to the engine's requests."""

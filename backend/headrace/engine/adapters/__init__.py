"""LoRA adapters in the engine: which there are, and which of them are in memory."""

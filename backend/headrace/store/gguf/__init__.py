"""GGUF files: finding them, and describing their model as a Hugging Face folder would."""

"""Text to ids and back: tokenizer, chat template, incremental decoding, stop strings."""

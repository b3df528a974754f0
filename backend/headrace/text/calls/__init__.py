"""Tool calls: how a model spells them, reading them, and holding them to their schemas."""

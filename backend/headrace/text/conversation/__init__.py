"""Fits a chat history to what a model's template can print."""

"""How requests, responses and cancels pass between the Triton models."""

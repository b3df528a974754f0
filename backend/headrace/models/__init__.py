"""The one decoder, its blocks, and the families that compose them."""

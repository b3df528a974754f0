"""The one decoder, the families that map onto it, and checkpoint loading."""

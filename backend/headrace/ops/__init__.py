"""The few coarse operations that models are written in, and their back ends."""

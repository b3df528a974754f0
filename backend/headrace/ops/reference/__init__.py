"""Plain torch in float32: slow, short, and the oracle for the other back ends."""

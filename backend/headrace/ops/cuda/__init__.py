"""The GPU back end. "Triton" here is the kernel language, not the server."""

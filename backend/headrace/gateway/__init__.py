"""The OpenAI API over HTTP, as a gRPC client of Triton."""

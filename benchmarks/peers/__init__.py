"""llama.cpp and OpenVINO. All but `process` run in their own environment, `.venv-peers`."""

# Give this after compose.yaml, and the server gets the machine's GPUs.
services:
  headrace:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

# Gives the worker every GPU. It needs the NVIDIA Container Toolkit.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

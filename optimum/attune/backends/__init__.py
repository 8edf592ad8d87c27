"""How a device computes an operation: the registry, and one module or folder per backend."""

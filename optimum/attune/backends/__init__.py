"""How a device computes an operation: the registry, one folder for each backend, and `kernels`, which they share."""

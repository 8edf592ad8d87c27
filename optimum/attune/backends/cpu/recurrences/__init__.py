"""The recurrences as kernels that Numba compiles for this processor. Its modules are imported on first use."""

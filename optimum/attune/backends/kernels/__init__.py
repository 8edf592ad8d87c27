"""What backends share: each module turns kernels into the method of an operation, which compilers can cross."""

"""The kernels of wkv4, and of the gated linear attention that wkv6 and gsa are made of."""

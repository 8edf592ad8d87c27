"""A stand-in for the bridge, for tests. It has what every release since 1.19 has, and the later ones' window."""

"""A stand-in for the bridge, for tests. It has only what every release since 1.19 has."""

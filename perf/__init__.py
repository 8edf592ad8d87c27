"""Benchmark suites, the timing gate, and the results that they recorded."""

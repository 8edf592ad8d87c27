"""The timing gate: `python -m perf.gate BASE` measures a revision and the working tree alternately, and judges them.

Measuring processes import this package, so it must not import `optimum.attune`: each of them loads its own revision.
"""

"""Run the suites and store their results: `python -m perf.record [pytest options, such as -k attention]`."""

import sys

import pytest

from .store import REPOSITORY, RESULTS

if __name__ == "__main__":
    sys.exit(pytest.main([str(REPOSITORY / "perf"), "-q", "--benchmark-quiet", f"--store={RESULTS}", *sys.argv[1:]]))

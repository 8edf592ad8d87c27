"""Holds each text model type of transformers, patched, against stock. Exits with 1 if one differs."""

import argparse
import platform
import sys
import warnings

import torch
import transformers

from . import record
from .examination import FAILED, PASSED, examine
from .models import TYPES


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.sweep", description=__doc__)
    parser.add_argument("types", nargs="*", help="only these; without any, all are run, recorded and put in the docs")
    named = parser.parse_args(arguments).types
    if unknown := [name for name in named if name not in TYPES]:
        parser.error(f"not a text model type of transformers {transformers.__version__}: {unknown[0]!r}")
    rows = {}
    for name in named or TYPES:
        row = rows[name] = examine(name)
        print(f"{name}: {row['status']}", *([row["reason"]] if "reason" in row else []), sep=": ", flush=True)
    statuses = {row["status"] for row in rows.values()}
    if PASSED in statuses and not named:
        versions = {
            "transformers": transformers.__version__,
            "torch": torch.__version__,
            "Python": platform.python_version(),
        }
        record.RECORD.write_text(record.as_text(versions, rows), encoding="utf-8", newline="\n")
        record.PAGE.write_text(record.page_for(record.load(record.RECORD)), encoding="utf-8", newline="\n")
    return int(FAILED in statuses or PASSED not in statuses)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    sys.exit(main())

"""The subcommands of `optimum-cli attune`: one module each, with `add_arguments(parser)` and `run(args) -> int`."""

import json
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from typing import Any

UNUSABLE_INPUT = 2
INTERNAL_ERROR = 70  # Python's own 1 would read as a command's verdict.
INTERRUPTED = 130
PIPE_CLOSED = 141


class UsageError(Exception):
    """Something that the user can put right, and that one line explains."""


def print_json(format_name: str, version: int, fields: dict[str, Any]) -> None:
    print(json.dumps({"format": format_name, "version": version, **fields}, indent=2, allow_nan=False))


def _users_errors() -> tuple[type[Exception], ...]:
    # Importing the backends would import torch, and a command that has not done so raises none of their errors.
    backends = sys.modules.get("optimum.attune.backends.base")
    return (UsageError, OSError, *([backends.BackendError] if backends else []))


def execute(name: str, run: Callable[[Namespace], int], args: Namespace) -> int:
    """Run a subcommand and give its exit code."""
    try:
        code = run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on its way out.
        return PIPE_CLOSED
    except _users_errors() as error:
        print(f"optimum-cli attune {name}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return INTERNAL_ERROR

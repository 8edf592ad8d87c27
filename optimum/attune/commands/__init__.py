"""The subcommands of `optimum-cli attune`: one module each, with `add_arguments(parser)` and `run(args) -> int`."""

import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable

from ..backends.base import BackendError

UNUSABLE_INPUT = 2
INTERNAL_ERROR = 70  # Python's own 1 would read as a command's verdict.
INTERRUPTED = 130
PIPE_CLOSED = 141


class UsageError(Exception):
    """Something that the user can put right, and that one line explains."""


def execute(name: str, run: Callable[[Namespace], int], args: Namespace) -> int:
    """Run a subcommand and give its exit code."""
    try:
        code = run(args)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on its way out.
        return PIPE_CLOSED
    except (UsageError, BackendError, OSError) as error:
        print(f"optimum-cli attune {name}: error: {' '.join(str(error).split())}", file=sys.stderr)
        return UNUSABLE_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception:
        traceback.print_exc()
        return INTERNAL_ERROR

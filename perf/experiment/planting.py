"""A throwaway repository, and slowdowns to plant in its working tree."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..store import REPOSITORY, git

PACKAGE = Path("optimum", "attune")

# Appended to the package's __init__.py. The added work is a share of each call's own, on any machine.
SLOWDOWN = """

def patch(model, *args, _patch=patch, **kwargs):
    import time

    generate = model.generate

    def slower_generate(*args, **kwargs):
        start = time.thread_time()
        tokens = generate(*args, **kwargs)
        end = time.thread_time()
        while time.thread_time() < end + {share} * (end - start):
            pass
        return tokens

    report = _patch(model, *args, **kwargs)
    model.generate = slower_generate
    return report
"""
# Likewise: the copy that gets past an autograd error, and costs time and memory on every call.
CLONE = """

def _cloning_attention(q, k, v, *args, _attention=ops.attention, **kwargs):
    return _attention(q, k.clone(), v.clone(), *args, **kwargs)


ops.attention = _cloning_attention
"""


def commit_everything(folder: Path) -> None:
    """Make `folder` a repository with one commit."""
    identity = ("-c", "user.name=gate", "-c", "user.email=gate@example.invalid", "-c", "commit.gpgsign=false")
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, *identity, "commit", "--quiet", "--no-verify", "--message", "Base")


@contextlib.contextmanager
def throwaway_repository() -> Iterator[Path]:
    """The working tree's package as the one commit of a new repository. The tree itself need not be in one."""
    with tempfile.TemporaryDirectory(prefix="attune-experiment-") as folder:
        shutil.copytree(REPOSITORY / PACKAGE, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
        commit_everything(Path(folder))
        yield Path(folder)

"""A throwaway repository, and a slowdown of known size to plant in its working tree."""

from pathlib import Path

from ..store import git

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


def commit_everything(folder: Path) -> None:
    """Make `folder` a repository with one commit."""
    identity = ("-c", "user.name=gate", "-c", "user.email=gate@example.invalid", "-c", "commit.gpgsign=false")
    git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, *identity, "commit", "--quiet", "--no-verify", "--message", "Base")

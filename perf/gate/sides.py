"""Copies of the two revisions, and the processes that run them. The checkout is only read."""

import compileall
import contextlib
import io
import multiprocessing
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..store import GitError, git
from . import worker

# Imported once for all processes. None of them may import the package under test.
PRELOADED = ["torch._dynamo", "transformers.models.llama.modeling_llama", "transformers.models.auto.modeling_auto"]
PRELOADED += [module for module in sys.modules if module.startswith("transformers.models.")]
ANSWER_SECONDS = 900


class Answer(NamedTuple):
    error: str | None  # What the revision raised. Its process lives on.
    result: Any


class GateError(Exception):
    """The gate cannot go on."""


@contextlib.contextmanager
def copies(repository: Path, commit: str) -> Iterator[dict[str, Path]]:
    """The package at `commit` and in the working tree, which may then be edited while the gate runs."""
    with tempfile.TemporaryDirectory(prefix="attune-gate-") as folder:
        roots = {side: Path(folder, side) for side in ("base", "head")}
        try:
            archive = git(repository, "archive", "--format=zip", commit, "optimum/attune")
        except GitError as error:
            raise GateError(f"commit {commit[:12]} holds no optimum/attune: {error}") from None
        zipfile.ZipFile(io.BytesIO(archive)).extractall(roots["base"])
        package = Path("optimum", "attune")
        shutil.copytree(repository / package, roots["head"] / package, ignore=shutil.ignore_patterns("__pycache__"))
        compileall.compile_dir(folder, quiet=2)  # Once, and not in every process.
        yield roots


class Side:
    """A measuring process. Use it as a context manager."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        context: Any = multiprocessing.get_context("spawn")
        # Forking saves seconds of imports, but an accelerator's driver does not survive it.
        if device.type == "cpu" and "forkserver" in multiprocessing.get_all_start_methods():
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(PRELOADED)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def tell(self, method: str, *arguments: object) -> None:
        """Start a method of `Worker`."""
        with contextlib.suppress(OSError):  # `answer` says what became of the process.
            self._connection.send((method, arguments))

    def answer(self) -> Answer:
        try:
            if not self._connection.poll(ANSWER_SECONDS):
                raise GateError(f"the process of {self.name} gave no answer in {ANSWER_SECONDS} s")
            return Answer(*self._connection.recv())
        except (EOFError, OSError):
            self._process.join(5)
            raise GateError(f"the process of {self.name} died with exit code {self._process.exitcode}") from None

    def ask(self, method: str, *arguments: object) -> Answer:
        self.tell(method, *arguments)
        return self.answer()

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()
        self._process.kill()  # It holds nothing worth the second that an orderly exit takes.
        self._process.join()


def ask_all(sides: list[Side], method: str, *arguments: object, together: bool = False) -> dict[str, Answer]:
    """Each side's answer, by its name. They work one after the other, or `together`."""
    if not together:
        return {side.name: side.ask(method, *arguments) for side in sides}
    for side in sides:
        side.tell(method, *arguments)
    return {side.name: side.answer() for side in sides}

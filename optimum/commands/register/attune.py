"""The `optimum-cli attune` hook.

optimum-cli imports this file for every command, so `optimum.attune`, and torch with it, loads only once one of our
subcommands is named, and not for those that only read results.
"""

import contextlib
import importlib.util
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from typing import Any

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

PACKAGE = "optimum.attune"
WITHOUT_TORCH = ("compare", "dashboard")
SUMMARIES = {
    "info": "Show devices, versions, and which backend runs each operation.",
    "check": "Explain why a model's backward pass fails.",
    "bench": "Measure a language model, encoder or classifier, stock against patched.",
    "validate": "Check and time the installed package on this device, and write one file to send back.",
    "compare": "Judge two result files for regressions in time and memory.",
    "dashboard": "Write a folder of benchmark results as one offline HTML page, or as JSON.",
}


@contextlib.contextmanager
def _package_not_initialised() -> Iterator[None]:
    """Imports submodules without running the package's `__init__`, which registers our models with transformers.

    Nothing stays in `sys.modules`, so a later `import optimum.attune` registers them as ever.
    """
    spec = None if PACKAGE in sys.modules else importlib.util.find_spec(PACKAGE)
    if spec is None:
        yield
        return
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    try:
        yield
    finally:
        for name in [name for name in sys.modules if f"{name}.".startswith(f"{PACKAGE}.")]:
            del sys.modules[name]


class _LazyParser(ArgumentParser):
    """A subcommand's parser, which asks its module for the arguments when it is first used."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("attune_run") is None:
            name = self.get_default("attune_command")
            with _package_not_initialised() if name in WITHOUT_TORCH else contextlib.nullcontext():
                commands = importlib.import_module(f"{PACKAGE}.commands")
                module = importlib.import_module(f"{PACKAGE}.commands.{name}")
            module.add_arguments(self)
            self.set_defaults(attune_run=module.run, attune_execute=commands.execute)
        return super().parse_known_args(args, namespace)


class AttuneCommand(BaseOptimumCLICommand):
    COMMAND = CommandInfo(name="attune", help="Inspect and measure the attention backends of optimum-attune.")

    @staticmethod
    def parse_args(parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(prog="optimum-cli attune", metavar="COMMAND", parser_class=_LazyParser)
        for name, summary in SUMMARIES.items():
            subparsers.add_parser(name, help=summary, description=summary).set_defaults(attune_command=name)

    def run(self) -> None:
        # optimum-cli discards the return value, so the exit code has to be raised.
        if not hasattr(self.args, "attune_run"):
            self.parser.print_help(sys.stderr)
            raise SystemExit(2)
        raise SystemExit(self.args.attune_execute(self.args.attune_command, self.args.attune_run, self.args))


REGISTER_COMMANDS = [AttuneCommand]

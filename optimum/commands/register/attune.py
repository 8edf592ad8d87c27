"""The `optimum-cli attune` hook.

optimum-cli imports this file for every command, so `optimum.attune`, and torch with it, loads only once one of our
subcommands is named.
"""

import importlib
import sys
from argparse import ArgumentParser
from typing import Any

from optimum.commands.base import BaseOptimumCLICommand, CommandInfo

PACKAGE = "optimum.attune.commands"
SUMMARIES = {
    "info": "Show devices, versions, and which backend runs each operation.",
    "check": "Explain why a model's backward pass fails.",
    "bench": "Measure a causal language model, stock against patched.",
    "compare": "Judge two pytest-benchmark result files for regressions.",
    "dashboard": "Write a folder of benchmark results as one offline HTML page.",
}


class _LazyParser(ArgumentParser):
    """A subcommand's parser, which asks its module for the arguments when it is first used."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("attune_run") is None:
            module = importlib.import_module(f"{PACKAGE}.{self.get_default('attune_command')}")
            module.add_arguments(self)
            self.set_defaults(attune_run=module.run)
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
        execute = importlib.import_module(PACKAGE).execute
        raise SystemExit(execute(self.args.attune_command, self.args.attune_run, self.args))


REGISTER_COMMANDS = [AttuneCommand]

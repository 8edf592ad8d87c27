import subprocess
import sys

import pytest

from optimum.attune.commands import UsageError, info
from optimum.commands.register.attune import SUMMARIES
from tests.benchmarking.result_files import noisy, write_plain

HELP_WITHOUT_TORCH = """
import sys
from optimum.commands.optimum_cli import main
try:
    main()
except SystemExit as stop:
    print("exit:", stop.code, "loaded:", sorted({"torch", "transformers", "optimum.attune"} & set(sys.modules)))
"""


@pytest.mark.parametrize("arguments", [["--help"], ["attune", "--help"]])
def test_the_command_is_listed_without_importing_torch(arguments, pytestconfig):
    command = [sys.executable, "-c", HELP_WITHOUT_TORCH, *arguments]
    out = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True).stdout
    assert "attune" in out.partition("loaded:")[0]
    assert out.endswith("loaded: []\n")


def test_results_are_read_without_torch_and_a_later_import_is_whole(pytestconfig, tmp_path):
    """The package must not stay in `sys.modules`, where it would pass for one that has registered its models."""
    file = write_plain(tmp_path / "run.json", {"a": noisy(1)})
    for arguments, code in [
        (["compare", file, file], 0),
        (["compare", file, tmp_path / "absent.json"], 2),
        (["dashboard", tmp_path, "--json", "-o", tmp_path / "page.html"], 0),
    ]:
        command = [sys.executable, "-c", HELP_WITHOUT_TORCH, "attune", *arguments]
        done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True, check=True)
        assert done.stdout.endswith(f"exit: {code} loaded: []\n"), done.stderr


@pytest.mark.parametrize("name", SUMMARIES)
def test_every_subcommand_has_help(cli, name):
    outcome = cli(name, "--help")
    assert outcome.code == 0
    assert outcome.out.startswith(f"usage: optimum-cli attune {name} [-h] ")


def test_no_subcommand_lists_them_and_fails(cli):
    outcome = cli()
    assert outcome.code == 2
    assert all(name in outcome.err for name in SUMMARIES)


def test_the_exit_code_is_the_commands(cli, monkeypatch):
    monkeypatch.setattr(info, "run", lambda args: 1)
    assert cli("info").code == 1


def raising(error):
    def run(args):
        raise error

    return run


@pytest.mark.parametrize("error", [UsageError("no such\n  thing"), OSError("no such thing")])
def test_a_users_error_is_one_line(cli, monkeypatch, error):
    monkeypatch.setattr(info, "run", raising(error))
    assert cli("info") == (2, "", "optimum-cli attune info: error: no such thing\n")


def test_a_fault_keeps_its_traceback_and_is_no_verdict(cli, monkeypatch):
    monkeypatch.setattr(info, "run", raising(KeyError("ours")))
    outcome = cli("info")
    assert outcome.code == 70
    assert "Traceback" in outcome.err


def test_an_interrupt_is_quiet(cli, monkeypatch):
    monkeypatch.setattr(info, "run", raising(KeyboardInterrupt()))
    assert cli("info") == (130, "", "")

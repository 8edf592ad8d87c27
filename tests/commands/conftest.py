import sys
from typing import NamedTuple

import pytest


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def error(self):
        """The one line of a refusal."""
        assert self.code == 2
        assert "Traceback" not in self.err
        *before, last = self.err.splitlines()
        assert all(line.startswith(("[", "usage:", " ")) for line in before), self.err
        assert ": error: " in last
        return last


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs `optimum-cli attune ...` in this process."""
    from optimum.commands.optimum_cli import main

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["optimum-cli", "attune", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main()
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def with_backend(monkeypatch):
    """Registers backends for one test."""
    from optimum.attune.backends import registry

    monkeypatch.setattr(registry, "_backends", dict(registry.all_backends()))
    monkeypatch.setattr(registry, "_choices", {})
    return registry.register_backend

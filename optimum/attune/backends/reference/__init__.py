"""The definition of each operation: slow, obvious, and the tests' oracle in float64."""

from ..base import Backend, Call


class ReferenceBackend(Backend):
    """Its methods are the references in `ops`, which `registry.declare` puts here."""

    name = "reference"

    def priority(self, call: Call) -> int | None:
        return 0 if "transformed" in call.features else None

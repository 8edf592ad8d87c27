"""The definition of each operation: slow, obvious, and the tests' oracle in float64."""

from typing import Any

from ..base import Backend, Call, Operation


class ReferenceBackend(Backend):
    """Its methods are the references in `ops`, which `registry.declare` puts here."""

    name = "reference"

    def priority(self, call: Call) -> int | None:
        return 0 if "transformed" in call.features else None


def add_reference(operation: Operation) -> None:
    reference = operation.reference

    def method(self: ReferenceBackend, *tensors: Any, **options: Any) -> Any:
        return reference(*tensors, **options)

    setattr(ReferenceBackend, operation.name, method)

from ..base import Call
from ..reference import ReferenceBackend


class CpuBackend(ReferenceBackend):
    name = "cpu"

    def priority(self, call: Call) -> int | None:
        return 50

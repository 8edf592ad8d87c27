from ..base import Call
from ..reference import ReferenceBackend


class PortableBackend(ReferenceBackend):
    name = "portable"

    def priority(self, call: Call) -> int | None:
        return 10

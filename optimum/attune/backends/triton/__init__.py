from ..base import Backend


class TritonBackend(Backend):
    name = "triton"

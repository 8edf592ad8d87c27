from .base import Backend


class SdpaBackend(Backend):
    name = "sdpa"

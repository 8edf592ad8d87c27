"""The lengths that batches are padded to. A Gaudi compiles a graph for each new one."""


def training_length(tokens: int) -> int:
    """128, 256, 512, 768, 1024, 1536, 2048, and from there four for each doubling."""
    power = 1 << (tokens - 1).bit_length()
    step = 128 if tokens <= 256 else 256 if tokens <= 1024 else max(512, power // 8)
    return -(-tokens // step) * step

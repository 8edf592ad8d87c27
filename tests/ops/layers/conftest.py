import pytest
import torch

from tests.ops.layers.accuracy import FLOAT, HALF


@pytest.fixture
def draw(device):
    """Random tensors. Half precision is bfloat16, but in the interpreter, which has only float16."""
    pytest.importorskip("triton")
    half = torch.bfloat16 if device.type == "cuda" else torch.float16
    return lambda *shape, dtype=FLOAT: torch.randn(shape).to(device, half if dtype == HALF else dtype).requires_grad_()

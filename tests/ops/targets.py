"""Each backend on each device where it can be tested here, or on the one that --device picked."""

from typing import NamedTuple

import pytest
import torch

from optimum.attune import BackendError, ops
from tests import devices


class Target(NamedTuple):
    backend: str
    device: str

    def __str__(self):
        return f"{self.backend}-{self.device}"

    @property
    def interpreted(self):
        return self == ("triton", "cpu")

    @property
    def marks(self):
        return [pytest.mark.gpu] if self.device == "cuda" else []

    def attention(self, *tensors, **options):
        return self._run(ops.attention, tensors, options)

    def wkv4(self, *tensors, **options):
        return self._run(ops.wkv4, tensors, options)

    def wkv6(self, *tensors, **options):
        return self._run(ops.wkv6, tensors, options)

    def gsa(self, *tensors, **options):
        return self._run(ops.gsa, tensors, options)

    def gated_delta_rule(self, *tensors, **options):
        return self._run(ops.gated_delta_rule, tensors, options)

    def _run(self, operation, tensors, options):
        """Run on this backend, or skip the test with the registry's reasons."""
        try:
            return operation(*tensors, **options, backend=self.backend)
        except BackendError as error:
            if "cannot run" not in str(error):
                raise
            pytest.skip(str(error))


_BY_DEVICE = {
    "cpu": [Target("cpu", "cpu"), Target("portable", "cpu")],
    devices.INTERPRETER: [Target("triton", "cpu")],
    "cuda": [Target("triton", "cuda"), Target("sdpa", "cuda"), Target("portable", "cuda")],
}
_PRESENT = [name for name in _BY_DEVICE if name != devices.INTERPRETER or not torch.cuda.is_available()]
TARGETS = [
    target
    for name in ([devices.Choice.name] if devices.Choice.name else _PRESENT)
    for target in _BY_DEVICE.get(name, ())
    if devices.Choice.backend in (None, target.backend)
]


def on_targets(wanted=lambda target: True):
    """Parametrise a test's `target`."""
    chosen = [pytest.param(target, id=str(target), marks=target.marks) for target in TARGETS if wanted(target)]
    return pytest.mark.parametrize("target", chosen)


def usual_dtype(target):
    """float32 shows a fault most clearly, but torch's fused GPU kernels are for half precision."""
    return torch.bfloat16 if target.backend == "sdpa" else torch.float32

"""Compiles what the real launchers would launch, for a card that is not there."""

import contextlib
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from optimum.attune.backends.triton.launching import Card


class _AbsentDriver:
    """All that Triton asks of a driver before it loads a binary."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps one kernel cache and one target per device number.

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def compiling(launchers, capability):
    """Make the module `launchers` compile instead of launch. Yields the list of compiled kernels."""
    kernels = []

    def compile_only(function, grid, device, arguments, **options):
        kernels.append(function.warmup(*arguments, grid=grid, **options))

    triton.runtime.driver.set_active(_AbsentDriver(capability))
    with mock.patch.multiple(launchers, launch=compile_only, card_of=lambda device: Card(capability, 132, 50 * 2**20)):
        yield kernels

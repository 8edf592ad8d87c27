from tests.hpu_sim import tensors

from . import hpu

tensors.register(hpu)

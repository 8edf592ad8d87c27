from tests.hpu_sim import autocast, tensors

from . import hpu
from .core import torch_overwrites, weight_sharing

tensors.register(hpu)
autocast.register()
if tensors.IS_LAZY:
    torch_overwrites.install()
    weight_sharing.install()

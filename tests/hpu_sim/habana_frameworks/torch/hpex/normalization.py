"""FusedRMSNorm, with the dtypes that Intel tests."""

import torch

from tests.hpu_sim.tensors import fused


class FusedRMSNorm:
    @staticmethod
    def apply(x, weight, eps, /):
        assert x.device.type == weight.device.type == "hpu", "FusedRMSNorm: tensors must be on the hpu"
        assert x.dtype == weight.dtype != torch.float64, "FusedRMSNorm: x and the weight must share a dtype"
        assert (weight.shape, type(eps)) == (x.shape[-1:], float), "FusedRMSNorm: a weight per channel, a float eps"

        def norm(x, weight):
            wide = x.float()
            return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)

        return fused("FusedRMSNorm", norm, x, weight)

"""Compiles what the real launchers would launch, for a card that is not there.

Usage: python -m tests.backends.triton.ahead_of_time CAPABILITY CASES_AS_JSON
"""

import contextlib
import json
import sys
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from optimum.attune.backends.attention_kernels import AttentionProblem
from optimum.attune.backends.triton.attention import launchers, plans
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
def compiling(capability):
    """Make the attention launchers compile instead of launch. Yields the list of compiled kernels."""
    kernels = []

    def compiler(function, device, **options):
        def compile_only(programs, splits, *arguments):
            kernels.append(function.warmup(*arguments, grid=(programs, splits), enable_fp_fusion=True, **options))

        return compile_only

    triton.runtime.driver.set_active(_AbsentDriver(capability))
    plans.plan_for.cache_clear()
    with mock.patch.multiple(plans, Launcher=compiler, card_of=lambda device: Card(capability, 132, 50 * 2**20)):
        yield kernels


def _problem(
    q_len, k_len, batch=1, dtype="float16", head_dim=32, value_dim=None, group=2, causal=False, scale=0.2, window=None,
    key_mask=False, packed=False, softcap=None, sinks=False, bias=None, bias_dtype="float32", dropout=0.0,
):  # fmt: skip
    dtype = getattr(torch, dtype)
    bias_rows = {"full": (q_len, k_len), "per_key": (1, k_len), "per_query": (q_len, 1), "per_head": (1, 1)}
    return AttentionProblem(
        q=torch.zeros(batch, q_len, group, head_dim, dtype=dtype),
        k=torch.zeros(batch, k_len, 1, head_dim, dtype=dtype),
        v=torch.zeros(batch, k_len, 1, value_dim or head_dim, dtype=dtype),
        sinks=torch.zeros(group) if sinks else None,
        bias=torch.zeros(1, group, *bias_rows[bias], dtype=getattr(torch, bias_dtype)) if bias else None,
        key_mask=torch.ones(batch, k_len, dtype=torch.bool) if key_mask else None,
        cu_seqlens=torch.tensor([0, 3, k_len]) if packed else None,
        seed=torch.zeros(1, dtype=torch.int64) if dropout else None,
        causal=causal,
        scale=scale,
        window=window,
        softcap=softcap,
        dropout=dropout,
    )


def compile_case(capability, tokens=64, tf32=False, decode=True, **options):
    """Compile a case's forward, backward and split decoding kernels."""
    torch.backends.cuda.matmul.fp32_precision = "tf32" if tf32 else "ieee"
    with compiling(capability) as kernels:
        problem = _problem(tokens, tokens, **options)
        out, lse = launchers.forward(problem)
        launchers.backward(problem, out, lse, out, needs_d_bias=problem.bias is not None)
        if decode and problem.cu_seqlens is None:
            window = options.get("window") and options["window"] + 4096
            launchers.forward(_problem(2, 4096 + tokens, **{**options, "window": window}))
    return kernels


if __name__ == "__main__":
    for case in json.loads(sys.argv[2]):
        print(f"compiling {case}", file=sys.stderr)
        facts = [
            {
                "name": kernel.name,
                "hash": kernel.hash,
                "shared": kernel.metadata.shared,
                "tensor_memory": kernel.metadata.tmem_size or 0,
            }
            for kernel in compile_case(json.loads(sys.argv[1]), **case)
        ]
        print(json.dumps(facts))

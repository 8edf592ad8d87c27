"""Compiles what the real launchers would launch, for a card that is not there.

Usage: python -m tests.backends.triton.ahead_of_time CAPABILITY CASES_AS_JSON
"""

import contextlib
import functools
import importlib
import json
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from optimum.attune.backends.base import Logits, RotaryStyle, Sampling
from optimum.attune.backends.kernels.attention import AttentionProblem
from optimum.attune.backends.kernels.recurrence import Recurrence
from optimum.attune.backends.triton import launching
from optimum.attune.backends.triton.attention import launchers, plans
from optimum.attune.backends.triton.decoding import attention, projection, sampling
from optimum.attune.backends.triton.delta_layer import gated_norm, short_convolution
from optimum.attune.backends.triton.delta_layer.step import advance_layer
from optimum.attune.backends.triton.experts import products, rows
from optimum.attune.backends.triton.launching import Card
from optimum.attune.backends.triton.layers import glu, norm, rotary
from optimum.attune.backends.triton.loss import scores
from tests.backends.triton.descriptors import broken_descriptors
from tests.ops.recurrences.cases import Case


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
    """Make the launchers compile instead of launch. Yields the list of compiled kernels."""
    kernels = []

    def compiler(function, device, **options):
        def compile_only(programs, splits, *arguments):
            kernels.append(function.warmup(*arguments, grid=(programs, splits), enable_fp_fusion=True, **options))

        return compile_only

    triton.runtime.driver.set_active(_AbsentDriver(capability))
    plans.plan_for.cache_clear()
    launching._launchers.clear()
    stand_ins = {"Launcher": compiler, "card_of": lambda device: Card(capability, 132, 50 * 2**20)}
    with mock.patch.multiple(plans, **stand_ins), mock.patch.multiple(launching, **stand_ins):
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


def compile_attention(capability, tokens=64, tf32=False, decode=True, **options):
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


def recurrence_call(case, dtype=torch.float32):
    arguments = case.build("cpu", dtype).arguments
    inputs = tuple(x for name, x in arguments.items() if len(name) == 1 or name == "beta")
    state = arguments.get("initial_state", ())
    layout = (arguments.get("key_mask"), arguments.get("cu_seqlens"))
    state = state if isinstance(state, tuple) else (state,)
    flags = "use_qk_l2norm_in_kernel" * arguments.get("use_qk_l2norm_in_kernel", False)
    return Recurrence(case.operation, inputs, state, *layout, case.scale or 1.0, case.final, case.loss is None, flags)


def run_recurrence(call):
    kernels = importlib.import_module(f"optimum.attune.backends.triton.recurrences.{call.operation}")
    out, final, kept = kernels.forward(call)
    if call.trains:
        kernels.backward(call, kept, out, final)


def compile_recurrence(capability, dtype="bfloat16", **fields):
    with compiling(capability) as kernels:
        run_recurrence(recurrence_call(Case(**fields), getattr(torch, dtype)))
    return list({kernel.hash: kernel for kernel in kernels}.values())


def compile_layers(capability, width, heads, dim, turned, activation, joined=False, tokens=3, dtype="bfloat16"):
    """A layer's parts. A joined gate comes with Gemma's norm, so that two cases take every branch."""
    dtype = getattr(torch, dtype)
    x, table = torch.zeros(tokens, width, dtype=dtype), torch.zeros(1, tokens, turned, dtype=dtype)
    q, k = (torch.zeros(1, tokens, count, dim, dtype=dtype).transpose(1, 2) for count in heads)
    other = None if joined else x
    with compiling(capability) as kernels:
        kind = "offset" if joined else "rms"
        norm.forward(x, x[0], None, other, 1 / tokens, kind, False)
        norm.backward(x, x[0], x, other, 1 / tokens, kind, int(not joined))
        rotary.forward(q, k, table, table, dtype, dtype, joined, joined, "first half" if joined else "channels", 2)
        hidden = glu.forward(x, other, activation, True)
        glu.backward(x, other, hidden, activation, True, out=other)
        if joined:
            factors, targets = torch.zeros(2, tokens), torch.zeros(tokens, dtype=torch.int64)
            scores.score_tokens(x, x[0], targets, factors, Logits(0.5, 30.0, 0.9))
            norm.forward(x, x[0], x[0], x, 1 / tokens, "layer", True)
            norm.backward(x, x[0], x, x, 1 / tokens, "layer", 2)
            glu.backward(x, None, glu.forward(x, None, "relu2", False), "relu2", False)
    return kernels


def compile_experts(capability, experts, width, inner, tokens=3, dtype="float16"):
    dtype = getattr(torch, dtype)
    x, hidden = torch.zeros(2 * tokens, width, dtype=dtype), torch.zeros(2 * tokens, 2 * inner, dtype=dtype)
    weights, ends = torch.zeros(experts, 2 * inner, width, dtype=dtype), torch.zeros(experts, dtype=torch.int32)
    with compiling(capability) as kernels:
        products.grouped_product(x, weights.mT, ends)
        products.grouped_product(hidden, weights, ends)
        products.grouped_outer(hidden, x, ends)
        rows.combine(x, torch.zeros(tokens, 2, dtype=torch.int64), ends, dtype)
        rows.activate_backward(hidden, x[:, 0], rows.activate(hidden, x[:, 0], "silu", True), "silu", True)
    return kernels


def compile_decoding(capability, rows, hidden=2048, dim=64, dtype="bfloat16"):
    """A Llama's layer, LayerNorm with biases, a long cache, and sampling."""
    zeros = functools.partial(torch.zeros, dtype=getattr(torch, dtype))
    x, weight, keys = zeros(1, 1, hidden), zeros(512, hidden), zeros(rows, 2, 256, dim)
    with compiling(capability) as kernels:
        projection.project(x, [weight] * 3, [None] * 3, projection.Norm(weight[0], None, 1e-5, "rms"))
        projection.project(x, [weight] * 2, [weight[0]] * 2, projection.Norm(*weight[:2], 1e-5, "layer"), "silu")
        projection.project(x, [weight], [None], residual=zeros(1, 1, 512))
        new, table = (zeros(rows, it, 1, dim) for it in (8, 2, 2)), zeros(rows, 1, dim)
        options = {"scale": 0.1, "softcap": 5.0, "style": RotaryStyle()}
        attention.attend(*new, keys, keys, torch.zeros(rows, dtype=torch.long), table, table, **options)
        sampling.sample(zeros(rows, 128_256), Sampling(top_k=5))
    return kernels


def compile_delta_layer(capability, value_heads, key_dim, value_dim, tokens=3):
    widths, zeros = (
        (2 * key_dim, 2 * key_dim, value_heads * value_dim),
        functools.partial(torch.zeros, dtype=torch.half),
    )
    x, weight, heads = zeros(1, tokens, sum(widths)), zeros(sum(widths), 4), zeros(tokens, value_heads, value_dim)
    bounds, gates, norm = torch.tensor([0, tokens]), zeros(value_heads), zeros(value_dim)
    states = zeros(1, *weight.shape), torch.zeros(1, value_heads, key_dim, value_dim)
    with compiling(capability) as kernels:
        short_convolution.backward(short_convolution.forward(x, weight, bounds, *widths), x, weight, bounds, *widths)
        gated_norm.backward(gated_norm.forward(heads, heads, norm, 0.1, "silu"), heads, heads, norm, 0.1, "silu")
        advance_layer(x, heads, gates, gates, weight, gates, gates, norm, *states, 1.0, 0.1, "silu")
    return kernels


def _compiler_for(case):
    if "value_heads" in case:
        return compile_delta_layer
    if "rows" in case:
        return compile_decoding
    if "experts" in case:
        return compile_experts
    return compile_recurrence if "operation" in case else compile_layers if "activation" in case else compile_attention


def _machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)


if __name__ == "__main__":
    capability = json.loads(sys.argv[1])
    for case in json.loads(sys.argv[2]):
        print(f"compiling {case}", file=sys.stderr)
        facts = [
            {
                "name": kernel.name,
                "hash": kernel.hash,
                "shared": kernel.metadata.shared,
                "tensor_memory": kernel.metadata.tmem_size or 0,
                "broken": broken_descriptors(_machine_code(kernel)) if "wgmma" in kernel.asm["ptx"] else [],
            }
            for kernel in _compiler_for(case)(capability, **case)
        ]
        print(json.dumps(facts))

"""Judges attention's output and gradients against the reference in float64."""

import functools
import math

import torch

from optimum.attune import ops
from optimum.attune.backends.kernels.masks import visible_keys

DIFFERENTIABLE = ("q", "k", "v", "sinks", "bias")
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}

reference = functools.partial(ops.attention, backend="reference")


def evaluate(attention, arguments, d_out):
    """The output, and with `d_out` every gradient, by name."""
    if d_out is None:
        with torch.no_grad():
            return {"out": attention(**arguments)}
    names = [name for name in DIFFERENTIABLE if arguments.get(name) is not None]
    leaves = {name: arguments[name].detach().requires_grad_() for name in names}
    out = attention(**arguments | leaves)
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    return {"out": out.detach()} | {f"d_{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


def in_float64(arguments):
    wide = {name: x.double() if name in DIFFERENTIABLE and x is not None else x for name, x in arguments.items()}
    if (bias := arguments.get("bias")) is not None:
        wide["bias"] = wide["bias"].masked_fill(bias == torch.finfo(bias.dtype).min, -math.inf)
    return wide


def plain_attention(q, k, v, *, kept=None, scale=None, softcap=None, sinks=None, bias=None, dropout=0.0, **structure):
    """Attention as an eager model writes it, every step in the dtype of `q`. `kept` is the dropout mask."""
    masks = (structure.get(name) for name in ("causal", "window", "key_mask", "cu_seqlens"))
    hidden = ~visible_keys(q.shape[1], k.shape[1], *masks, q.device)
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2).transpose(1, 2) for x in (k, v))
    scores = q.transpose(1, 2) @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if bias is not None:
        scores = scores + bias.to(q.dtype)
        hidden = hidden | (bias <= torch.finfo(bias.dtype).min)
    blind = hidden.all(dim=-1, keepdim=True)
    scores = torch.where(blind, 0.0, torch.where(hidden, -math.inf, scores))
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand_as(scores[..., :1])], dim=-1)
    weights = scores.softmax(dim=-1)[..., : k.shape[2]] * ~blind
    if dropout:
        weights = weights * kept / (1 - dropout)
    return (weights @ v).transpose(1, 2)


def relative_error(actual, expected, fallback_norm):
    """A true gradient can be zero, as with one key; the error is then relative to `fallback_norm`."""
    norm = expected.norm().item()
    return (actual.double() - expected).norm().item() / (norm if norm > 1e-9 else fallback_norm)


def assert_accurate(actual, arguments, d_out, kept=None):
    """Within 1e-4 in float32; in half precision, at most twice the error of plain PyTorch in that dtype."""
    plain = functools.partial(plain_attention, kept=kept)
    wide_d_out = None if d_out is None else d_out.double()
    expected = evaluate(reference if kept is None else plain, in_float64(arguments), wide_d_out)
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        source = arguments["q" if name == "out" else name.removeprefix("d_")]
        assert (value.shape, value.dtype, value.device) == (expected[name].shape, source.dtype, source.device), name
    not_finite = [name for name, value in actual.items() if not value.isfinite().all()]
    assert not not_finite, f"not finite: {not_finite}"

    dtype = arguments["q"].dtype
    fallback = 1.0 if d_out is None else wide_d_out.norm().item()
    if dtype in TOLERANCE:
        limits = dict.fromkeys(actual, TOLERANCE[dtype])
    else:
        peer = evaluate(plain, arguments, d_out)
        limits = {name: 2 * relative_error(peer[name], expected[name], fallback) for name in actual}
    errors = {name: relative_error(actual[name], expected[name], fallback) for name in actual}
    wrong = [f"{name}: {error:.2e} > {limits[name]:.2e}" for name, error in errors.items() if not error <= limits[name]]
    assert not wrong, f"relative errors {wrong}"


def assert_conforms(attention, arguments, d_out, kept=None):
    """The call is accurate, and leaves what it was given as it was."""
    given = {name: x for name, x in (arguments | {"d_out": d_out}).items() if isinstance(x, torch.Tensor)}
    before = {name: (x.clone(), x._version) for name, x in given.items()}
    actual = evaluate(attention, arguments, d_out)
    for name, (values, version) in before.items():
        assert torch.equal(given[name], values), f"{name} was modified"
        assert given[name]._version == version, f"{name} was written in place"
    assert_accurate(actual, arguments, d_out, kept)
    return actual

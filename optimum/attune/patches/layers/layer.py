"""Decoder layers that are an attention branch and a feed-forward branch on one residual stream."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...ops._fusing import layer_backend
from ..calls import parameters_of
from ..foreign import COLLECTING, calls_are_intercepted
from ..probe import Stub, agree, noise, probe, stand_in
from .attention import plan_attention
from .mlp import plan_mlp
from .norm import add_and_norm, plan_norm
from .parts import Fusing, Part, parameter

# What comes before the attention and after it, then before the MLP and after it.
_WIRINGS = (
    ("input_layernorm", None, "post_attention_layernorm", None),
    ("input_layernorm", "resid_attn_dropout", "post_attention_layernorm", "resid_mlp_dropout"),
    ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
)


class LayerPlan(NamedTuple):
    attention: Part
    mlp: Part
    before_attention: Part | None
    after_attention: Part | None
    before_mlp: Part | None
    after_mlp: Part | None
    keywords: frozenset[str]  # those that it names, and hands to its attention

    def takes(self, x: Tensor, kwargs: dict[str, Any]) -> bool:
        return kwargs.keys() >= self.keywords

    def run(
        self, layer: Any, x: Tensor, fusing: Fusing | None, wants_weights: bool = False, /, **kwargs: Any
    ) -> Tensor:
        attention, plan = self.attention
        is_inlined = plan is not None and not wants_weights and plan.takes(x, kwargs)
        if (
            fusing
            and is_inlined
            and torch.is_grad_enabled()
            and (out := _as_two_nodes(self, x, fusing, kwargs)) is not None
        ):
            return out
        normed, stream = add_and_norm(self.before_attention, x, None, fusing)
        branch = (
            plan.run(attention, normed, fusing, **kwargs) if is_inlined else attention(hidden_states=normed, **kwargs)
        )[0]
        if self.after_attention is not None:
            branch = self.after_attention(branch, fusing)
        normed, stream = add_and_norm(self.before_mlp, branch, stream, fusing)
        branch = self.mlp(normed, fusing)
        return stream + (branch if self.after_mlp is None else self.after_mlp(branch, fusing))


def _as_two_nodes(layer: LayerPlan, x: Tensor, fusing: Fusing, kwargs: dict[str, Any]) -> Tensor | None:
    """A training layer as one autograd node on each side of its attention, or None if it has to run part by part."""
    attention, mlp, tables = layer.attention.plan, layer.mlp.plan, kwargs["position_embeddings"]
    if mlp is None or mlp.up is None or len(attention.inputs) != 3 or not x.numel() or calls_are_intercepted():
        return None
    if tables[0].shape not in ((1, x.shape[1], attention.head_dim), (*x.shape[:2], attention.head_dim)):
        return None
    norms = [layer.before_attention, layer.before_mlp]
    if layer.after_attention or layer.after_mlp:
        norms += layer.after_attention, layer.after_mlp
    setting = norms[0] and norms[0].plan
    if not setting or any(it is None or it.plan != setting for it in (*norms, *attention.head_norms)):
        return None
    found = [it.weights() for it in (*attention.inputs, attention.output, mlp.gate, mlp.up, mlp.down)]
    if None in found:
        return None
    weights, biases = zip(*found, strict=True)
    if [it is None for it in biases] not in ([True] * 7, [False] * 3 + [True] * 4):
        return None
    scales, head_scales = ([parameter(it.module, "weight") for it in group] for group in (norms, attention.head_norms))  # type: ignore[union-attr]
    # The kernels would read past a tensor where torch would raise or broadcast.
    if weights[4].shape != weights[5].shape or weights[3].shape[0] != x.shape[2]:
        return None
    if any(it.shape != x.shape[2:] for it in scales) or any(it.shape != (attention.head_dim,) for it in head_scales):
        return None
    if (backend := layer_backend(fusing.request, x, tables, [*weights, *biases, *scales, *head_scales])) is None:
        return None

    q, k, v, x = backend.open_layer(
        setting, x, *tables, scales[0], *weights[:3], *biases[:3], *(head_scales or [None] * 2)
    )
    attended = attention.attend(layer.attention.module, q, k, v, kwargs)[0]
    return backend.close_layer(
        setting, mlp.activation, attended, x, scales[1], *weights[3:], *(scales[2:] or [None] * 2)
    )


def plan_layer(layer: Any) -> LayerPlan | None:
    parts = layer._modules
    if "self_attn" not in parts or "mlp" not in parts or (wiring := _wiring_of(layer)) is None:
        return None
    around = (name and Part.of(parts[name], plan_norm) for name in wiring)
    attention, mlp = Part.of(parts["self_attn"], plan_attention, COLLECTING), Part.of(parts["mlp"], plan_mlp)
    return LayerPlan(attention, mlp, *around, frozenset(parameters_of(layer)[1:]))  # type: ignore[call-arg,arg-type]


class _TrialAttention(nn.Module):
    def __init__(self, expected: dict[str, Any]) -> None:
        super().__init__()
        self.expected, self.stub = expected, Stub(seed=50)

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> tuple[Tensor, None]:
        if kwargs != self.expected:
            raise ValueError("the layer does not hand its keywords on as they are")
        return self.stub(hidden_states), None


@probe
def _wiring_of(layer: Any) -> tuple[str | None, ...] | None:
    kwargs = {name: object() for name in (*parameters_of(layer)[1:], "further")}
    twin = stand_in(layer, {"self_attn": _TrialAttention(kwargs)})
    parts, x = (
        {name: Part(it, None) for name, it in twin._modules.items()},
        noise(2, 3, getattr(layer, "hidden_size", 8)),
    )
    for wiring in (it for it in _WIRINGS if {"self_attn", "mlp", *filter(None, it)} == parts.keys()):
        plan = LayerPlan(parts["self_attn"], parts["mlp"], *(name and parts[name] for name in wiring), frozenset())  # type: ignore[call-arg,arg-type]
        stock, ours = functools.partial(twin.forward, **kwargs), lambda x, plan=plan: plan.run(twin, x, None, **kwargs)
        # Some layers keep their stream in float32, or clamp it in float16.
        extreme = (x * 6e4).half()
        if agree(stock, ours, twin, x) and torch.equal(
            stock(extreme).nan_to_num(0, 1, -1), ours(extreme).nan_to_num(0, 1, -1)
        ):
            return wiring if stock(extreme).dtype == torch.float16 else None
    return None

"""One GSA layer. Parameters have the names and shapes that flash-linear-attention gives them."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization
from transformers.modeling_layers import GradientCheckpointingLayer

from ... import ops
from ...ops._checks import without_autocast
from ..recurrent.cache import LayerState
from ..recurrent.layers import Recurrence, Request, at_least_float32, projection
from ..recurrent.layout import Layout
from .config import GSAConfig


def linear(config: GSAConfig, inputs: int, outputs: int, writes_residual: bool = False) -> nn.Linear:
    deviation = config.initializer_range / (math.sqrt(2 * config.num_hidden_layers) if writes_residual else 1)
    return projection(inputs, outputs, gain=deviation * math.sqrt(inputs))


class ShortConvolution(nn.Module):
    """Causal and per channel. It is built from token shifts, so it steps over padding and stops at documents."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, size))

    def reset_parameters(self) -> None:
        initialization.normal_(self.weight, std=self.weight.shape[2] ** -0.5)

    def forward(self, x: Tensor, layout: Layout, recent: Tensor | None) -> tuple[Tensor, Tensor]:
        """`recent` is `[B, size - 1, channels]`: the inputs before `x`, the newest first."""
        own_tap, *earlier_taps = reversed(at_least_float32(self.weight).squeeze(1).unbind(1))
        with without_autocast(x):
            total, shifted, lasts = x * own_tap, x, []
            for index, tap in enumerate(earlier_taps):
                shifted, last = layout.shift(shifted, None if recent is None else recent[:, index])
                total = total + shifted * tap
                lasts.append(last)
        return functional.silu(total).to(x.dtype), torch.stack(lasts, dim=1)


class LearnedFeatureMap(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.layer = projection(size, size)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x).relu()


class GatedSlotAttention(Recurrence):
    operation = "gsa"

    def __init__(self, config: GSAConfig) -> None:
        super().__init__()
        channels = config.hidden_size
        kv_heads, self.key_size, self.value_size, self.slots = config._head_sizes()
        widths = (config.num_heads * self.key_size, kv_heads * self.key_size, kv_heads * self.value_size)
        self.gate_logit_normalizer = config.gate_logit_normalizer
        self.q_proj, self.k_proj, self.v_proj = (linear(config, channels, width) for width in widths)
        self.f_proj = linear(config, channels, kv_heads * self.slots)
        if config.use_short_conv:
            self.q_conv1d, self.k_conv1d, self.v_conv1d = (ShortConvolution(it, config.conv_size) for it in widths)
        activation = {"swish": nn.SiLU, "relu": nn.ReLU}.get(config.feature_map)
        self.feature_map = activation() if activation else LearnedFeatureMap(self.key_size)
        is_affine = bool(config.elementwise_affine)
        self.g_norm = nn.RMSNorm(channels, config.norm_eps, is_affine) if config.output_norm else None
        self.o_proj = linear(config, channels, channels, writes_residual=True)

    def forward(self, x: Tensor, request: Request, *state: Tensor | None) -> LayerState:
        """The result, then the new state: the slots' keys and values, and the convolutions' recent inputs."""
        keys, values, *recent = state
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if recent:
            q, q_recent = self.q_conv1d(q, request.layout, recent[0])
            k, k_recent = self.k_conv1d(k, request.layout, recent[1])
            v, v_recent = self.v_conv1d(v, request.layout, recent[2])
            recent = [q_recent, k_recent, v_recent]
        q, k = (self.feature_map(it.unflatten(2, (-1, self.key_size))) for it in (q, k))
        v = functional.silu(v).unflatten(2, (-1, self.value_size))
        s, g = self._gates(x, request.layout)
        out, slots = ops.gsa(
            *(q, k, v, s, g),
            scale=1.0,
            initial_state=self._initial_slots(keys, values),
            output_final_state=request.keep_state,
            backend=self.backend or request.backend,
        )
        out = out.flatten(2).to(x.dtype)
        out = self.o_proj(out if self.g_norm is None else self.g_norm(functional.silu(out)))
        return out, *(slots or (None, None)), *recent

    def _gates(self, x: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """How much each slot takes of a token, and the logarithm of how much it keeps."""
        logits = at_least_float32(self.f_proj(x)).unflatten(2, (-1, self.slots))
        g = functional.logsigmoid(logits) / self.gate_logit_normalizer
        if layout.real is not None:
            g = torch.where(layout.real[..., None, None], g, 0)
        s = -torch.expm1(g)
        return s, g if layout.starts is None else g.masked_fill(layout.starts[..., None, None], -torch.inf)

    def _initial_slots(self, keys: Tensor | None, values: Tensor | None) -> tuple[Tensor, Tensor] | None:
        if keys is None:
            return None if values is None else (values.new_zeros(*values.shape[:2], self.key_size, self.slots), values)
        return keys, keys.new_zeros(*keys.shape[:2], self.slots, self.value_size) if values is None else values


class GatedMLP(nn.Module):
    def __init__(self, config: GSAConfig) -> None:
        super().__init__()
        channels = config.hidden_size
        width = config.intermediate_size or 256 * math.ceil(int(2 * channels * (config.hidden_ratio or 4) / 3) / 256)
        self.gate_proj = linear(config, channels, width)
        self.up_proj = linear(config, channels, width)
        self.down_proj = linear(config, width, channels, writes_residual=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(x)) * self.up_proj(x))


class GSABlock(GradientCheckpointingLayer):
    def __init__(self, config: GSAConfig) -> None:
        super().__init__()
        self.attn_norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.attn = GatedSlotAttention(config)
        self.mlp_norm = nn.RMSNorm(config.hidden_size, config.norm_eps)
        self.mlp = GatedMLP(config)

    def forward(self, hidden: Tensor, request: Request, *state: Tensor | None) -> LayerState:
        """The new hidden states, then the new state. Reentrant checkpointing misses nested tensors."""
        attended, *new_state = self.attn(self.attn_norm(hidden), request, *state)
        hidden = hidden + attended
        return hidden + self.mlp(self.mlp_norm(hidden)), *new_state

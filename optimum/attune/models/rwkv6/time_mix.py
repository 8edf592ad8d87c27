"""RWKV-6's attention. Parameters have the names and shapes of the published checkpoints."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import initialization

from ... import ops
from ...ops._checks import without_autocast
from ..recurrent.layers import Recurrence, Request, at_least_float32, projection
from .config import Rwkv6Config

# From here on the decay, exp(-exp(d)), and its gradient are exactly 0 even in float64. So the limit changes no result,
# while exp(d) would overflow further up, and its backward pass multiply 0 by infinity.
_FORGETS_ALL = 7.0


def mixing_vector(channels: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(1, 1, channels))


def start_mixing(vector: Tensor, power: float) -> None:
    """Let the channels range from all of the previous token to none of it."""
    channels = vector.shape[-1]
    initialization.copy_(vector, 1 - (torch.arange(channels, dtype=torch.float32) / channels) ** power)


class HeadNorm(nn.GroupNorm):
    def forward(self, x: Tensor) -> Tensor:
        """`[B, T, H, V]` to `[B, T, C]`, in the dtype of `x`."""
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        normed = functional.group_norm(x.reshape(-1, self.num_channels), self.num_groups, weight, bias, self.eps)
        return normed.view(*x.shape[:2], self.num_channels)


class Rwkv6Attention(Recurrence):
    operation = "wkv6"

    def __init__(self, config: Rwkv6Config, index: int) -> None:
        super().__init__()
        channels, depth = config.hidden_size, config.num_hidden_layers
        self.depth_fraction = index / depth
        self.heads = (channels // config.head_size, config.head_size)
        self.time_maa_x, self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g = (
            mixing_vector(channels) for _ in range(6)
        )
        self.time_decay = mixing_vector(channels)
        self.time_faaaa = nn.Parameter(torch.empty(self.heads))
        self.make_low_rank_factors(config)
        self.time_state: nn.Parameter | None  # [H, V, K]
        self.register_parameter("time_state", None)
        if config.learned_state:
            self.make_state()
        self.receptance = projection(channels, channels)
        self.key = projection(channels, channels, gain=0.1)
        self.value = projection(channels, channels)
        self.gate = projection(channels, channels, gain=0.5)
        self.output = projection(channels, channels, gain=(2 * depth) ** -0.5)
        self.ln_x = HeadNorm(self.heads[0], channels, eps=1e-5 * config.head_size_divisor**2)

    def make_low_rank_factors(self, config: Rwkv6Config) -> None:
        channels, empty = config.hidden_size, self.time_decay.new_empty
        usual = 64 if channels == 4096 else 32
        self.ranks = mix_rank, decay_rank = config.mix_rank or usual, config.decay_rank or 2 * usual
        self.time_maa_w1 = nn.Parameter(empty(channels, 5 * mix_rank))
        self.time_maa_w2 = nn.Parameter(empty(5, mix_rank, channels))
        self.time_decay_w1 = nn.Parameter(empty(channels, decay_rank))
        self.time_decay_w2 = nn.Parameter(empty(decay_rank, channels))

    def make_state(self) -> None:
        self.time_state = nn.Parameter(self.time_faaaa.new_zeros(*self.heads, self.heads[1]))

    def reset_parameters(self) -> None:
        """After the RWKV-6 paper: deeper layers look less at the previous token, and remember for longer."""
        deep = self.depth_fraction
        for vector in (self.time_maa_x, self.time_maa_w, self.time_maa_k, self.time_maa_v):
            start_mixing(vector, 1 - deep)
        for vector in (self.time_maa_r, self.time_maa_g):
            start_mixing(vector, (1 - deep) / 2)
        across = torch.linspace(0, 1, self.time_decay.shape[-1], dtype=torch.float32)
        initialization.copy_(self.time_decay, 5 * across ** (0.7 + 1.3 * deep) - 6)
        initialization.copy_(self.time_faaaa, (0.1 + deep * (1 - across)).view(self.heads))
        for factor in (self.time_maa_w1, self.time_maa_w2, self.time_decay_w1, self.time_decay_w2):
            initialization.uniform_(factor, -0.01, 0.01)
        if self.time_state is not None:
            initialization.zeros_(self.time_state)

    def forward(
        self, x: Tensor, request: Request, shrink: float, last: Tensor | None, memory: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The result times `shrink`, and the new `last` token `[B, C]` and `memory` `[B, H, K, V]`."""
        previous, last = request.layout.shift(x, last)
        for_w, for_k, for_v, for_r, for_g = self._mixed(x, previous - x)
        r, k, v = self.receptance(for_r), self.key(for_k), self.value(for_v)
        if r.dtype == torch.float16:  # The sum over the past may be out of its range until it is normalised.
            r, k, v = r.float(), k.float(), v.float()
        d = at_least_float32(torch.tanh(for_w @ self.time_decay_w1) @ self.time_decay_w2) + self.time_decay
        w = -d.clamp(max=_FORGETS_ALL).exp()
        r, k, v, w = (it.unflatten(2, self.heads) for it in (r, k, v, w))
        out, memory = self._recur(r, k, v, w, request, memory)
        gate = functional.silu(self.gate(for_g))
        out = self.ln_x(out).to(gate.dtype) * gate
        return self.output(out if shrink == 1 else out * shrink), last, memory

    def _mixed(self, x: Tensor, change: Tensor) -> tuple[Tensor, ...]:
        """Five blends of each token with the one before it, in amounts that depend on both."""
        hint = torch.tanh(torch.addcmul(x, change, self.time_maa_x) @ self.time_maa_w1)
        pieces = hint.flatten(0, 1).unflatten(1, (5, -1)).transpose(0, 1)
        usual = torch.cat([self.time_maa_w, self.time_maa_k, self.time_maa_v, self.time_maa_r, self.time_maa_g])
        amounts = torch.baddbmm(usual, pieces, self.time_maa_w2).unflatten(1, x.shape[:2])
        return torch.addcmul(x, change, amounts).unbind()

    def _recur(
        self, r: Tensor, k: Tensor, v: Tensor, w: Tensor, request: Request, memory: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        real, starts = request.layout
        u, own_term = self.time_faaaa, None
        if memory is None and self.time_state is not None:
            if starts is not None:
                raise ValueError("a learned state cannot start packed documents: drop position_ids and cu_seqlens")
            memory = self.time_state.mT.expand(r.shape[0], -1, -1, -1)
        if real is not None:
            k, w = torch.where(real[..., None, None], k, 0), torch.where(real[..., None, None], w, 0)
        if starts is not None:
            # A document's last token wipes the memory and writes nothing, so its own term is added apart.
            ends = functional.pad(starts[:, 1:], (0, 1))[..., None, None]
            with without_autocast(r):
                own_term = torch.where(ends, (at_least_float32(r) * u * k).sum(3, keepdim=True), 0).to(v.dtype)
            k, w = k.masked_fill(ends, 0), w.masked_fill(ends, -torch.inf)
        backend, keep = self.backend or request.backend, request.keep_state
        out, memory = ops.wkv6(r, k, v, w, u, scale=1.0, initial_state=memory, output_final_state=keep, backend=backend)
        return out if own_term is None else out + own_term * v, memory

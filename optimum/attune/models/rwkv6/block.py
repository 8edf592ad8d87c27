"""One RWKV-6 layer.

In float16 the residual stream is kept multiplied by `shrink`, a power of two, to stay in range. The weights are not
touched: the inputs of the two projections that write to the stream shrink, and so does the norms' epsilon.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from ..recurrent.cache import LayerState
from ..recurrent.layers import Request, projection
from .config import Rwkv6Config
from .time_mix import Rwkv6Attention, mixing_vector, start_mixing


class StreamLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor, shrink: float = 1.0) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps * shrink**2)


class Rwkv6ChannelMix(nn.Module):
    def __init__(self, config: Rwkv6Config, index: int) -> None:
        super().__init__()
        channels, depth = config.hidden_size, config.num_hidden_layers
        width = config.intermediate_size or 32 * max(1, 7 * channels // 64)
        self.depth_fraction = index / depth
        self.time_maa_k, self.time_maa_r = mixing_vector(channels), mixing_vector(channels)
        self.key = projection(channels, width)
        self.receptance = projection(channels, channels, gain=0.1)
        self.value = projection(width, channels, gain=(2 * depth) ** -0.5)

    def reset_parameters(self) -> None:
        for vector in (self.time_maa_k, self.time_maa_r):
            start_mixing(vector, 1 - self.depth_fraction)

    def forward(self, x: Tensor, request: Request, shrink: float, last: Tensor | None) -> tuple[Tensor, Tensor]:
        previous, last = request.layout.shift(x, last)
        change = previous - x
        key = self.key(torch.addcmul(x, change, self.time_maa_k)).relu()
        value = self.value(key * (key if shrink == 1 else key * shrink))
        return self.receptance(torch.addcmul(x, change, self.time_maa_r)).sigmoid() * value, last


class Rwkv6Block(GradientCheckpointingLayer):
    def __init__(self, config: Rwkv6Config, index: int) -> None:
        super().__init__()
        channels, epsilon = config.hidden_size, config.layer_norm_epsilon
        self.pre_ln = nn.LayerNorm(channels, epsilon) if index == 0 else None
        self.ln1 = StreamLayerNorm(channels, epsilon)
        self.ln2 = StreamLayerNorm(channels, epsilon)
        self.attention = Rwkv6Attention(config, index)
        self.feed_forward = Rwkv6ChannelMix(config, index)

    def forward(self, hidden: Tensor, request: Request, shrink: float, *state: Tensor | None) -> LayerState:
        """The new hidden states, then the new state. Reentrant checkpointing misses nested tensors."""
        time_last, memory, channel_last = state
        if self.pre_ln is not None:
            hidden = self.pre_ln(hidden)
        mixed, time_last, memory = self.attention(self.ln1(hidden, shrink), request, shrink, time_last, memory)
        hidden = hidden + mixed
        mixed, channel_last = self.feed_forward(self.ln2(hidden, shrink), request, shrink, channel_last)
        return hidden + mixed, time_last, memory, channel_last

"""Small modules, each with one fault that people have met."""

import torch
from torch import nn

from optimum import attune


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("norm_factor", torch.tensor(8.0))

    def forward(self, x):
        return super().forward(x) / self.norm_factor


class Masked(nn.Linear):
    """GPT-2's causal mask, as its forks still hold it."""

    def __init__(self):
        super().__init__(4, 4, bias=False)
        self.register_buffer("visible", torch.ones(8, 8, dtype=torch.bool).tril(), persistent=False)

    def forward(self, x):
        scores = super().forward(x) @ x.T
        scores = torch.where(self.visible[: len(x), : len(x)], scores, -1e4)
        return scores.softmax(-1) @ x


class OverflowingGate(nn.Linear):
    """The forward pass masks the overflow away, and the backward pass multiplies it by zero."""

    def __init__(self):
        super().__init__(4, 1)
        nn.init.constant_(self.bias, -60.0)

    def forward(self, x):
        total = nn.functional.logsigmoid(super().forward(x)).cumsum(0)
        decay = (total - total.T).exp()
        return decay.tril() @ x


class Residual(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        hidden = super().forward(x).sigmoid()
        hidden += x
        return hidden


class Recurrent(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, state=None):
        if state is None:
            return super().forward(x), x.detach().clone()
        out = super().forward(state)
        state.copy_(x)
        return out, state


class Rescaling(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        if not self.training:
            with torch.no_grad():
                self.weight.div_(2)
        return super().forward(x)


class Decaying(nn.Linear):
    def __init__(self, decay_of):
        super().__init__(4, 4)
        self.decay_of = decay_of

    def forward(self, x):
        hidden = super().forward(x)[None, :, None]
        return attune.ops.wkv6(hidden, hidden, hidden, self.decay_of(hidden), self.bias[None], backend="reference")[0]


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)

"""Token log-probabilities on a linear head, a chunk of tokens at a time.

A log-probability's gradient is known up to one factor for each token while its logits are at hand. So the forward pass
makes the hidden states' at once, and keeps the logits' for the weight if they are small. Only more tokens than that, or
a gradient of the entropy, make the backward pass compute the logits again.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..base import Logits
from .loss_chunks import ALIGNMENT, ChunkedLoss, gain_for, owners, round_up

_FEWEST_ROWS = 512  # With fewer, a product waits for the weight to be read.
_KEPT_TOKENS = 4  # times the hidden size. Their logits then take twice the memory of the weight's float32 gradient.


class ChunkedScores(ChunkedLoss):
    """In plain PyTorch. A backend with a kernel overrides `score_tokens`."""

    def token_log_probs(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, form: Logits
    ) -> Any:
        trains = torch.is_grad_enabled()
        with torch.autocast(hidden.device.type, enabled=False):
            log_probs, entropy, mean_logits, is_top1 = _Scores.apply(
                hidden, weight, bias, targets.contiguous(), self.name, trains, *form
            )
        return log_probs, entropy, mean_logits, is_top1 > 0

    def score_tokens(
        self, logits: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor | None, form: Logits
    ) -> Tensor:
        """The four results as `[4, N]`. `factors` [2, N] weigh the first two, whose gradient replaces `logits`."""
        scores = logits.to(torch.promote_types(logits.dtype, torch.float32))
        slope: Any
        scores, slope = (scores if bias is None else scores + bias) * form.scale, form.scale / form.temperature
        if form.softcap is not None:
            scores = torch.tanh(scores / form.softcap)
            scores, slope = scores * form.softcap, slope * (1 - scores.square())
        scores /= form.temperature
        every, columns = scores.log_softmax(1), targets[:, None]
        shares = every.exp()
        entropy = -(shares * every).sum(1)
        if factors is not None:
            of_picked, of_entropy = factors[..., None].to(scores.dtype)
            gradient = shares.mul_(-of_picked - of_entropy * (every + entropy[:, None]))
            logits.copy_(gradient.scatter_add_(1, columns, of_picked).mul_(slope))
        return torch.stack([every.gather(1, columns)[:, 0], entropy, scores.mean(1), scores.argmax(1) == targets])


@torch.library.custom_op("attune::token_scores", mutates_args=())
def _chunk(
    name: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, factors: Tensor | None,
    scale: float, softcap: float | None, temperature: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The results, and the logits' gradient in rows that are padded to a round length."""
    backend: Any = owners[name]
    logits = hidden.new_empty(len(hidden), round_up(len(weight), ALIGNMENT))
    for part in backend.column_parts(len(weight)):
        logits[:, part].addmm_(hidden, weight[part].T, beta=0.0)
    return backend.score_tokens(
        logits[:, : len(weight)], bias, targets, factors, Logits(scale, softcap, temperature)
    ), logits


@_chunk.register_fake
def _chunk_shapes(name: str, hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    results = hidden.new_empty(4, hidden.shape[0], dtype=torch.promote_types(hidden.dtype, torch.float32))
    return results, hidden.new_empty(hidden.shape[0], round_up(weight.shape[0], ALIGNMENT))


def _chunks(backend: ChunkedLoss, tokens: int, vocabulary: int, sums_gradient: bool) -> list[slice]:
    """Only a sum of the weight's gradient over the chunks needs them large."""
    rows = backend.rows_per_chunk(vocabulary)
    rows = rows if sums_gradient else min(rows, max(_FEWEST_ROWS, rows // 4))
    rows = rows // 128 * 128 or rows
    return [slice(start, start + rows) for start in range(0, tokens, rows)]


def _times_weight(backend: ChunkedLoss, d_logits: Tensor, weight: Tensor, out: Tensor) -> None:
    for part in backend.column_parts(len(weight)):
        out.addmm_(d_logits[:, part], weight[part], beta=float(part.start > 0), alpha=1 / gain_for(weight.dtype))


class _Scores(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, name: str, trains: bool, *form: Any
    ) -> Any:
        backend, (tokens, width) = owners[name], hidden.shape
        wants_hidden, *wants_parameters = (trains and it for it in ctx.needs_input_grad[:3])
        keeps = any(wants_parameters) and tokens <= _KEPT_TOKENS * width
        factors = None
        if wants_hidden or keeps:
            factors = hidden.new_zeros(2, tokens, dtype=torch.float32)
            factors[0] = gain_for(hidden.dtype)
        direction, results, d_logits = hidden.new_empty(hidden.shape) if wants_hidden else None, [], None
        for chunk in [slice(tokens)] if keeps else _chunks(backend, tokens, len(weight), False):
            given, d_logits = None if factors is None else factors[:, chunk], None
            found, d_logits = _chunk(name, hidden[chunk], weight, bias, targets[chunk], given, *form)
            results.append(found)
            if direction is not None:
                _times_weight(backend, d_logits, weight, direction[chunk])
        ctx.name, ctx.form = name, form
        ctx.save_for_backward(hidden, weight, bias, targets, direction, d_logits if keeps else None)
        outputs = tuple(it.clone() for it in torch.cat(results, 1))
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_probs: Any, d_entropy: Any, *unused: None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, direction, kept = ctx.saved_tensors
        backend, gain, (_, wants_weight, wants_bias) = (
            owners[ctx.name],
            gain_for(hidden.dtype),
            ctx.needs_input_grad[:3],
        )
        zeros = hidden.new_zeros(len(hidden), dtype=torch.promote_types(hidden.dtype, torch.float32))
        factors = torch.stack([zeros if it is None else it for it in (d_log_probs, d_entropy)])
        # The logits' gradient is made for factors of at most 1, which half precision holds well.
        sizes = factors[0] if d_entropy is None else factors.abs().amax(0)
        is_known = d_entropy is None and (kept is not None or not (wants_weight or wants_bias))
        chunks = [slice(len(hidden))] if is_known else _chunks(backend, len(hidden), len(weight), wants_weight)
        units = factors / torch.where(sizes == 0, 1.0, sizes) * gain
        if d_entropy is not None and direction is not None:
            direction = torch.empty_like(direction)
        d_weight = (
            weight.new_empty(weight.shape, dtype=weight.dtype if is_known else zeros.dtype) if wants_weight else None
        )
        d_bias = zeros.new_zeros(len(weight)) if wants_bias else None
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in chunks:
                d_logits = (
                    kept
                    if is_known
                    else _chunk(ctx.name, hidden[chunk], weight, bias, targets[chunk], units[:, chunk], *ctx.form)[1]
                )
                if d_entropy is not None and direction is not None:
                    _times_weight(backend, d_logits, weight, direction[chunk])
                if d_weight is not None:
                    weighed = (hidden[chunk] * sizes[chunk, None]).to(hidden.dtype)
                    for part in backend.column_parts(len(weight)):
                        backend.add_product(
                            d_weight[part], d_logits[:, part].T, weighed, float(bool(chunk.start)), 1 / gain
                        )
                if d_bias is not None:
                    backend.add_product(
                        d_bias[None], sizes[None, chunk].to(hidden.dtype), d_logits[:, : len(weight)], 1.0, 1 / gain
                    )
        return None if direction is None else direction * sizes[:, None], d_weight, d_bias, *[None] * 6

"""The loss on a linear head, a chunk of tokens at a time.

The loss is a scalar, so its gradients are known up to a factor while a chunk's logits are at hand. The forward pass
computes them there, and the backward pass only scales them: three matrix products, as with the whole matrix.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._compat import DisableAutocast, assert_async
from .. import devices
from ..base import OPERATIONS
from .observers import unobserved

# So few logits cost less than the chunks' extra calls.
FEW_LOGITS = 2**21
# Lifts a large vocabulary's probabilities out of float16's subnormal range, as a loss scale would. A gradient of the
# hidden states is at most twice the largest weight, so there is room for it.
_FLOAT16_GAIN = 1024.0
_ROW_MULTIPLE = 128
ALIGNMENT = 16  # of a row of logits, in elements


class Scoring(NamedTuple):
    """What turns logits into losses and their gradients."""

    ignore_index: int
    softcap: float | None
    gain: float | None  # The factor on the gradients; None if none are wanted.


class ChunkedLoss:
    """In plain PyTorch. A backend with a kernel overrides `score_chunk` and the choices below it."""

    name: str

    def __init__(self) -> None:
        super().__init__()
        owners[self.name] = self

    def linear_cross_entropy(
        self, hidden: Tensor, weight: Tensor, targets: Tensor, terms: Sequence[tuple[Tensor, Tensor]], *,
        ignore_index: int, softcap: float | None, divisor: Tensor | float | None,
        most_scored: Callable[[], int | None] | None = None,
    ) -> Tensor:  # fmt: skip
        # A compiled graph always holds the operation: choosing by length there would recompile as lengths change.
        if not torch.compiler.is_compiling() and _whole_is_cheaper(hidden.shape[0], *weight.shape):
            whole = OPERATIONS["linear_cross_entropy"].reference
            return whole(hidden, weight, targets, terms, ignore_index=ignore_index, softcap=softcap, divisor=divisor)
        factors = [hidden, weight, *(x for term in terms for x in term)]
        wants = [torch.is_grad_enabled() and x.requires_grad for x in factors]
        most = most_scored() if most_scored is not None and self.read_pays(targets, weight) else None
        total = _summed_loss(self.name, factors, targets, ignore_index, softcap, wants, most)[0]
        count = (targets != ignore_index).sum()
        # With every token ignored the mean is NaN, as torch's is, but its gradients are zero.
        return torch.where(count > 0, total, 0.0) / (count if divisor is None else divisor)

    def score_chunk(self, logits: Tensor, targets: Tensor, losses: Tensor, scoring: Scoring) -> None:
        """Fill `losses` [N]. `logits` [N, V] is scratch, and must end as its own gradient if that is wanted."""
        ignored = (targets == scoring.ignore_index)[:, None]
        columns = targets[:, None].masked_fill(ignored, 0)
        scores, slope = logits.to(losses.dtype), None
        if scoring.softcap is not None:
            scores.div_(scoring.softcap).tanh_()
            slope = None if scoring.gain is None else scores.square().neg_().add_(1.0)
            scores.mul_(scoring.softcap)
        picked = scores.sub_(scores.amax(1, keepdim=True)).gather(1, columns)
        total = scores.exp_().sum(1, keepdim=True)
        losses.copy_((total.log() - picked).masked_fill(ignored, 0.0)[:, 0])
        if scoring.gain is not None:
            scores.scatter_add_(1, columns, -total).mul_((scoring.gain / total).masked_fill(ignored, 0.0))
            logits.copy_(scores if slope is None else scores.mul_(slope))

    def rows_per_chunk(self, vocabulary: int) -> int:
        return max(512, 2**24 // vocabulary)

    def column_parts(self, vocabulary: int) -> list[slice]:
        """Those of the logits that each product is split into."""
        return [slice(0, vocabulary)]

    def read_pays(self, targets: Tensor, weight: Tensor) -> bool:
        """Whether to read the targets on the host, in order to leave out the ignored tokens."""
        return devices.reads_are_free(targets) and devices.can_read(targets)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor, beta: float, alpha: float) -> None:
        """`total.addmm_`, where `total` may be float32 beside half-precision factors."""
        if left.dtype == torch.float16 != total.dtype:  # Their product might overflow.
            left, right = left.float(), right.float()
        if left.dtype == total.dtype:
            total.addmm_(left, right, beta=beta, alpha=alpha)
        else:
            (total if beta else total.zero_()).add_(left @ right, alpha=alpha)


owners: dict[str, ChunkedLoss] = {}


def _whole_is_cheaper(tokens: int, vocabulary: int, width: int) -> bool:
    """With few tokens, the logits and their copies cost less than the float32 gradient of the weight."""
    return tokens * vocabulary <= FEW_LOGITS or 2 * tokens <= width


def gain_for(dtype: torch.dtype) -> float:
    return _FLOAT16_GAIN if dtype == torch.float16 else 1.0


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _scored_rows(targets: Tensor, ignore_index: int, vocabulary: int, count: int | None) -> Tensor | None:
    """The tokens that count, unless too few are ignored to be worth a copy of the others. Without `count`, one read."""
    scored = targets != ignore_index
    if count is None:
        strays = scored & ((targets < 0) | (targets >= vocabulary))
        count, stray_count = torch.stack([scored, strays]).sum(1).tolist()
        if stray_count:
            label = int(targets[strays][0])
            raise IndexError(f"label {label} is neither below {vocabulary} nor ignore_index, {ignore_index}")
    else:
        assert_async(scored.sum() <= count, "the model scores more tokens than it has labels")
    count = devices.round_length(count, targets.device, fineness=8)  # Ignored tokens fill the rest.
    if 32 * count >= 31 * len(targets):
        return None
    return scored.to(torch.uint8).argsort(descending=True, stable=True)[:count]  # `nonzero` would read again.


def _empty_gradients(factors: Sequence[Tensor], wants: Sequence[bool]) -> list[Tensor]:
    """A weight's is summed over the chunks, so it is wide."""
    dtypes = (factors[0].dtype, torch.promote_types(factors[0].dtype, torch.float32))
    return [x.new_empty(x.shape if wants[at] else (0,), dtype=dtypes[at % 2]) for at, x in enumerate(factors)]


def _in_chunks(
    backend: ChunkedLoss, factors: Sequence[Tensor], targets: Tensor, ignore_index: int, softcap: float | None,
    wants: Sequence[bool],
) -> list[Tensor]:  # fmt: skip
    hidden, weight = factors[:2]
    tokens, vocabulary = len(hidden), len(weight)
    gradients = _empty_gradients(factors, wants)
    losses = hidden.new_empty(tokens, dtype=gradients[1].dtype)
    if tokens == 0:
        return [losses.sum(), *(it.zero_() for it in gradients)]
    gain = gain_for(hidden.dtype)
    scoring = Scoring(ignore_index, softcap, gain if any(wants) else None)
    chunks = -(-tokens // backend.rows_per_chunk(vocabulary))
    rows = min(tokens, round_up(-(-tokens // chunks), _ROW_MULTIPLE))  # Even sizes leave no thin last chunk.
    scratch = hidden.new_empty(rows, round_up(vocabulary, ALIGNMENT))
    for start in range(0, tokens, rows):
        chunk = slice(start, start + rows)
        logits = scratch[: min(rows, tokens - start), :vocabulary]
        parts = backend.column_parts(vocabulary)
        for at, part in itertools.product(range(0, len(factors), 2), parts):
            logits[:, part].addmm_(factors[at][chunk], factors[at + 1][part].T, beta=float(at > 0))
        backend.score_chunk(logits, targets[chunk], losses[chunk], scoring)
        for at, part in itertools.product(range(0, len(factors), 2), parts):
            x, w, d_logits = factors[at][chunk], factors[at + 1][part], logits[:, part]
            if wants[at]:
                gradients[at][chunk].addmm_(d_logits, w, beta=float(part.start > 0), alpha=1 / gain)
            if wants[at + 1]:
                backend.add_product(gradients[at + 1][part], d_logits.T, x, float(start > 0), 1 / gain)
    return [losses.sum(), *gradients]


# `factors` are inputs [N, H] and weights [V, H] by turns, and the logits the sum of their products. It returns the
# summed loss and then its gradients, of which one that is not wanted is empty.
torch.library.define(
    "attune::linear_cross_entropy",
    "(str backend, Tensor[] factors, Tensor targets, int ignore_index, float? softcap, bool[] wants, "
    "int? most_scored=None) -> Tensor[]",
)
_summed_loss = torch.ops.attune.linear_cross_entropy.default


@torch.library.impl("attune::linear_cross_entropy", "default")
def _forward(
    name: str, factors: list[Tensor], targets: Tensor, ignore_index: int, softcap: float | None, wants: list[bool],
    most_scored: int | None = None,
) -> list[Tensor]:  # fmt: skip
    backend, options, weight = owners[name], (ignore_index, softcap, wants), factors[1]
    rows = _scored_rows(targets, ignore_index, len(weight), most_scored) if backend.read_pays(targets, weight) else None
    with DisableAutocast():
        if rows is None:
            return _in_chunks(backend, factors, targets.contiguous(), *options)
        scored = [x if at % 2 else x[rows] for at, x in enumerate(factors)]
        loss, *gradients = _in_chunks(backend, scored, targets[rows], *options)
        for at in (it for it in range(0, len(factors), 2) if wants[it]):
            gradients[at] = factors[at].new_zeros(factors[at].shape).index_copy_(0, rows, gradients[at])
        return [loss, *gradients]


@torch.library.register_fake("attune::linear_cross_entropy")
def _forward_shapes(
    name: str, factors: list[Tensor], targets: Tensor, ignore_index: int, softcap: float | None, wants: list[bool],
    most_scored: int | None = None,
) -> list[Tensor]:  # fmt: skip
    gradients = _empty_gradients(factors, wants)
    return [gradients[1].new_empty(()), *gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.wants = inputs[5]
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounded once. With a dimension of its own, the factor is not first rounded to the gradient's dtype."""
    if unobserved(gradient, factor):
        return torch.mul(gradient, factor[None], out=torch.empty_like(gradient, dtype=dtype))
    return (gradient * factor[None]).to(dtype)


def _backward(ctx: Any, d_results: list[Tensor | None]) -> tuple[Any, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("the fused loss has no second derivative; backend='reference' or fuse_loss=False has one")
    kept, d_loss = ctx.saved_tensors, d_results[0]
    d_factors = [
        _scaled(gradient, d_loss, kept[0].dtype) if wanted and d_loss is not None else None
        for gradient, wanted in zip(kept, ctx.wants, strict=True)
    ]
    return None, d_factors, *[None] * (len(ctx.needs_input_grad) - 2)


torch.library.register_autograd("attune::linear_cross_entropy", _backward, setup_context=_save)

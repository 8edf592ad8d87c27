"""The pieces of work that are measured, and how their results are compared."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sizes(NamedTuple):
    batch_size: int
    length: int  # Of the longest row in the reward pair.
    new_tokens: int

    @property
    def prompt_length(self) -> int:
        return self.length // 4


class Batch(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor


class SpecialTokens(NamedTuple):
    """What a tokenizer puts around a row, and what fills it up."""

    before: list[int]
    after: list[int]
    pad: int


def ragged_lengths(count: int, longest: int) -> list[int]:
    """Evenly spread from `longest` to an eighth of it."""
    return [max(2, round(length)) for length in torch.linspace(longest, longest / 8, count).tolist()]


def passages(tokens: Tensor, lengths: list[int]) -> list[Tensor]:
    """Stretches of the text, spread over all of it."""
    last_start = len(tokens) - max(lengths)
    starts = (last_start * row // max(len(lengths) - 1, 1) for row in range(len(lengths)))
    return [tokens[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def padded(rows: list[Tensor], side: str, device: torch.device, pad_token: int = 0) -> Batch:
    def pad(sequences: list[Tensor], value: int) -> Tensor:
        return torch.nn.utils.rnn.pad_sequence(sequences, True, value, side).to(device)

    return Batch(pad(rows, pad_token), pad([torch.ones_like(row) for row in rows], 0))


def relative_error(pairs: Iterable[tuple[Tensor, Tensor]]) -> float | None:
    """‖patched - stock‖ / ‖stock‖ over all (stock, patched) pairs together; None if a value is not finite."""
    difference = size = 0.0
    for stock, patched in pairs:
        stock, patched = stock.float(), patched.float()
        difference += float(torch.dist(patched, stock)) ** 2
        size += float(stock.norm()) ** 2
    if difference == 0:
        return 0.0
    return math.sqrt(difference / size) if size and math.isfinite(difference + size) else None


class RewardPair:
    """Two right-padded forwards and one backward, with a fixed random score head on each row's last token."""

    name = "reward_pair"

    def __init__(self, tokens: Tensor, sizes: Sizes, device: torch.device) -> None:
        lengths = ragged_lengths(sizes.batch_size, sizes.length)
        rows = passages(tokens, lengths * 2)
        self.batches = [padded(half, "right", device) for half in (rows[: len(lengths)], rows[len(lengths) :])]
        self.tokens = 2 * sum(lengths)
        self.padding = 1 - sum(lengths) / (len(lengths) * sizes.length)
        self._head: Tensor | None = None

    def run(self, model: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The hidden states of the chosen and the rejected rows, and every parameter's gradient."""
        body = model.base_model
        states = [body(**batch._asdict(), use_cache=False)[0] for batch in self.batches]
        chosen, rejected = (self._rewards(*pair) for pair in zip(states, self.batches, strict=True))
        loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        gradients = torch.autograd.grad(loss, list(body.parameters()), materialize_grads=True)
        return [state.detach() for state in states], list(gradients)

    def _rewards(self, states: Tensor, batch: Batch) -> Tensor:
        width = states.shape[-1]
        if self._head is None:
            self._head = (torch.randn(width, generator=torch.Generator().manual_seed(0)) / width).to(states.device)
        last = batch.attention_mask.sum(1) - 1
        return states.gather(1, last[:, None, None].expand(-1, 1, width))[:, 0].float() @ self._head

    def compare(self, models: Iterable[Any], results: Iterable[Any]) -> dict[str, Any]:
        """Given stock's and patched's models and results, in that order."""
        (stock_states, stock_gradients), (states, gradients) = results
        masks = [batch.attention_mask.bool() for batch in self.batches]
        real = ((a[mask], b[mask]) for a, b, mask in zip(stock_states, states, masks, strict=True))
        errors = {
            "hidden_states": relative_error(real),
            "gradients": relative_error(zip(stock_gradients, gradients, strict=True)),
        }
        return {"errors": errors}


class Generation:
    """Greedy decoding of left-padded prompts, for a fixed number of steps."""

    name = "generation"

    def __init__(self, tokens: Tensor, sizes: Sizes, device: torch.device) -> None:
        lengths = ragged_lengths(sizes.batch_size, sizes.prompt_length)
        self.prompts = padded(passages(tokens, lengths), "left", device)
        self.new_tokens = sizes.new_tokens
        self.tokens = sizes.batch_size * sizes.new_tokens
        self.padding = 1 - sum(lengths) / (len(lengths) * max(lengths))

    def run(self, model: Any, **options: Any) -> Any:
        return model.generate(**self.prompts._asdict(), max_new_tokens=self.new_tokens, do_sample=False, **options)

    def _equal_so_far(self, sequences: Iterable[Tensor]) -> Tensor:
        stock, patched = (tokens[:, -self.new_tokens :] for tokens in sequences)
        return (stock == patched).cumprod(1).bool()

    def compare(self, models: Iterable[Any], results: Iterable[Any]) -> dict[str, Any]:
        # Rounding can tip a near tie, and from there a row has another context. Its logits compare up to that step.
        outputs = [self.run(model, output_logits=True, return_dict_in_generate=True) for model in models]
        equal = self._equal_so_far(output.sequences for output in outputs)
        same_context = torch.cat([torch.ones_like(equal[:, :1]), equal[:, :-1]], 1)
        steps = zip(outputs[0].logits, outputs[1].logits, same_context.T, strict=True)
        error = relative_error((a[rows], b[rows]) for a, b, rows in steps)
        return {"errors": {"logits": error}, "equal_tokens": int(self._equal_so_far(results).sum())}


class Inference:
    """An encoder's or a classifier's forward pass on a right-padded batch."""

    name = "inference"

    def __init__(self, tokens: Tensor, sizes: Sizes, device: torch.device, special: SpecialTokens) -> None:
        before, after = (tokens.new_tensor(ids) for ids in (special.before, special.after))
        lengths = [max(n - len(before) - len(after), 1) for n in ragged_lengths(sizes.batch_size, sizes.length)]
        rows = [torch.cat([before, row, after]) for row in passages(tokens, lengths)]
        self.batch = padded(rows, "right", device, special.pad)
        self.tokens = sum(map(len, rows))
        self.padding = 1 - self.tokens / self.batch.input_ids.numel()
        self._real = self.batch.attention_mask.flatten().nonzero()[:, 0]

    def _outputs(self, model: Any) -> Tensor:
        """A row for each real token, or for each text if the model scores whole texts."""
        output = model(**self.batch._asdict(), return_dict=True)
        if "start_logits" in output:
            values = torch.stack([output.start_logits, output.end_logits], -1)
        else:
            values = output["logits" if "logits" in output else "last_hidden_state"]
        return values.flatten(0, 1).index_select(0, self._real) if values.ndim == 3 else values

    def run(self, model: Any) -> tuple[Tensor, list[Tensor]]:
        with torch.no_grad():
            return self._outputs(model), []

    def compare(self, models: Iterable[Any], results: Iterable[Any]) -> dict[str, Any]:
        (stock_outputs, stock_gradients), (outputs, gradients) = results
        errors = {"outputs": relative_error([(stock_outputs, outputs)])}
        if stock_gradients:
            errors["gradients"] = relative_error(zip(stock_gradients, gradients, strict=True))
        return {"errors": errors}


class Training(Inference):
    """The same forward pass, and the backward pass of a fixed weighting of its outputs."""

    name = "training"

    def run(self, model: Any) -> tuple[Tensor, list[Tensor]]:
        outputs = self._outputs(model)
        # Uneven weights, since the plain mean of a normalised output has no gradient.
        loss = (outputs.float() @ torch.arange(outputs.shape[1], device=outputs.device).cos()).mean()
        return outputs.detach(), list(torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True))


Task = RewardPair | Generation | Inference

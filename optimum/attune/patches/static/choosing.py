"""Greedy search and sampling with the scores on the device and the growing sequences on the host."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, RepetitionPenaltyLogitsProcessor
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ... import _compat
from ...runtime.graphs import bucket
from ..decoding.plan import CACHES

Processor = Callable[[Tensor, Tensor], Tensor]
# Of the tokens so far, these look only at how many there are.
_WARPERS = "Temperature TopK TopP MinP Typical Epsilon Eta"
_PROCESSORS = (
    "MinLength MinNewTokensLength SuppressTokens SuppressTokensAtBegin InfNanRemove ForcedBOSToken ForcedEOSToken"
)
_BY_LENGTH = {f"{it}LogitsWarper" for it in _WARPERS.split()} | {f"{it}LogitsProcessor" for it in _PROCESSORS.split()}


def in_fixed_shapes(processor: Any, device: torch.device) -> Processor | None:
    """The processor, for scores on the device. None if its work there would have a new shape for each token."""
    kind = type(processor)
    is_penalty = kind is RepetitionPenaltyLogitsProcessor
    if kind.__module__ != LogitsProcessor.__module__ or not (is_penalty or kind.__name__ in _BY_LENGTH):
        return None
    moved, spared = copy.copy(processor), getattr(processor, "prompt_ignore_length", None)
    ignored = 0 if spared is None else int(torch.as_tensor(spared).max())
    vars(moved).update({name: it.to(device) for name, it in vars(processor).items() if isinstance(it, Tensor)})

    def call(sequences: Tensor, scores: Tensor) -> Tensor:
        if (
            is_penalty and (length := sequences.shape[1]) > ignored
        ):  # The last token counts once, however often it occurs.
            sequences = sequences[:, torch.arange(bucket(length), device="cpu").clamp(max=length - 1)]
        return moved(sequences.to(device), scores)

    return call


def choose_tokens(
    model: Any, sequences: Tensor, processors: list[Processor], criteria: Any, config: GenerationConfig,
    synced_gpus: bool = False, streamer: Any = None, **inputs: Any,
) -> Any:  # fmt: skip
    """Called as transformers' loops are. Of each step, only the chosen tokens come to the host."""
    kept: dict[str, tuple[Tensor, ...]] = {
        name: ()
        for name in ("scores", "logits")
        if config.return_dict_in_generate and getattr(config, f"output_{name}")
    }
    pad = _compat.pad_token_of(config).cpu() if any(hasattr(it, "eos_token_id") for it in criteria) else None
    has_ended = torch.zeros(len(sequences), dtype=torch.bool, device="cpu")
    outputs = model._prefill(sequences, config, inputs, is_first_iteration=True)
    while True:
        inputs = model._update_model_kwargs_for_generation(outputs, inputs, model.config.is_encoder_decoder)
        scores = logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        for process in processors:
            scores = process(sequences, scores)
        kept = {name: (*earlier, scores if name == "scores" else logits) for name, earlier in kept.items()}
        tokens = (torch.multinomial(scores.softmax(1), 1)[:, 0] if config.do_sample else scores.argmax(1)).cpu()
        tokens = tokens if pad is None else torch.where(has_ended, pad, tokens)
        sequences = torch.cat([sequences, tokens[:, None]], 1)
        if streamer is not None:
            streamer.put(tokens)
        has_ended = has_ended | criteria(sequences, kept.get("scores"))
        if has_ended.all():
            break
        outputs = model(**model.prepare_inputs_for_generation(sequences, 1, **inputs), return_dict=True)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    kind: Any = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    field = next(it.name for it in dataclasses.fields(kind) if it.name in CACHES)
    return kind(sequences=sequences, **kept, **{field: next((inputs[it] for it in CACHES if it in inputs), None)})

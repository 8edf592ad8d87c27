"""Greedy search and sampling for a caller who wants only the tokens. The device never waits for the host.

Each step is queued before the host learns whether all rows have ended, so a few may run in vain.
"""

import contextlib
import math
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad as pad_columns
from transformers import EosTokenCriteria, GenerationConfig, GenerationMixin, MaxLengthCriteria

from ... import _compat
from ...backends import devices
from ...backends.registry import name_if_any, requested_name
from ...ops._sample import Sampling, sample
from ..state import STATE
from .plan import CACHES, SLOTS_AHEAD
from .session import Session

POLL = 4  # tokens between two looks at the rows' ends, if nothing could notice the steps in between
_GROWING = {"attention_mask", "position_ids", "decoder_attention_mask", "decoder_position_ids"}
_WARPERS = {
    transformers.MinPLogitsWarper: "min_p",
    transformers.TopPLogitsWarper: "top_p",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TemperatureLogitsWarper: "temperature",
}


def ordinary_loop_reason(
    model: Any, input_ids: Tensor, config: GenerationConfig, arguments: dict[str, Any], is_unwatched: bool
) -> str | None:
    is_plain = type(model)._sample is GenerationMixin._sample and config.num_beams == 1 and config.use_cache
    if not is_plain or input_ids.ndim != 2 or input_ids.device != model.device:
        return "the call searches beams, has no cache, or has its prompt on another device"
    if config.return_dict_in_generate or any(getattr(it, "_is_user_defined", False) for it in arguments.values()):
        return "the call wants more than the tokens"
    kinds = [type(it) for it in arguments["stopping_criteria"]]
    is_usual = kinds in ([MaxLengthCriteria], [MaxLengthCriteria, EosTokenCriteria])
    if not is_usual or not is_unwatched or arguments.get("streamer") is not None:
        return "a streamer, a stopping criterion or a hook sees each token"
    return None


def run_ahead(
    model: Any, session: Session, input_ids: Tensor, config: GenerationConfig, logits_processor: Any,
    stopping_criteria: Any, synced_gpus: bool = False, streamer: None = None, **inputs: Any,
) -> Tensor:  # fmt: skip
    (rows, start), device = input_ids.shape, input_ids.device
    end, last_safe = max(stopping_criteria.max_length, start + 1), _positions_of(model.config) - POLL
    choose = _Chooser(model, config, logits_processor)
    stops = stopping_criteria[1].eos_token_id.to(device).flatten() if len(stopping_criteria) > 1 else None
    pad = None if stops is None else _compat.pad_token_of(config).to(device)
    has_ended = torch.zeros(rows, dtype=torch.bool, device=device)
    sequences, length, growing = input_ids.long(), start, None

    cache_name = ""
    outputs = model._prefill(input_ids, config, inputs, is_first_iteration=True)
    with getattr(model, _compat.DECODING_SETTINGS, contextlib.nullcontext)():
        while True:
            tokens = choose(sequences[:, :length], outputs.logits[:, -1])
            if stops is not None:
                tokens = torch.where(has_ended, pad, tokens)  # type: ignore[arg-type]
                has_ended |= tokens == stops if len(stops) == 1 else torch.isin(tokens, stops)
            if length == sequences.shape[1]:
                sequences, growing = pad_columns(sequences, (0, min(end - length, SLOTS_AHEAD))), None
            sequences[:, length], length = tokens, length + 1
            if length >= end:
                break
            waits = session.recording is None or length >= last_safe  # A step in vain may have no position.
            looks = stops is not None and (waits or choose.is_noticed or length % POLL == 0)
            ends = devices.read_later(has_ended) if looks else None
            if ends is not None and waits and ends().all():
                break
            if growing is not None and outputs.get(cache_name) is inputs.get(cache_name, ...):
                inputs |= {name: it[..., : it.shape[-1] - sequences.shape[1] + length] for name, it in growing.items()}
            else:
                earlier = dict(inputs)
                inputs = model._update_model_kwargs_for_generation(outputs, inputs, model.config.is_encoder_decoder)
                growing = _to_the_end(model, earlier, inputs, sequences.shape[1] - length)
                cache_name = next((it for it in CACHES if it in inputs), "")
            step = model.prepare_inputs_for_generation(sequences[:, :length], next_sequence_length=1, **inputs)
            outputs = model(**step, return_dict=True)
            if ends is not None and ends().all():
                break
    if stops is not None:
        is_stop = torch.isin(sequences[:, start:], stops)
        length = start + int((is_stop.cumsum(1) == is_stop).sum(1).max())
    return sequences[:, :length].contiguous()


def _positions_of(config: Any) -> float:
    config = config.get_text_config(decoder=True)
    return vars(config).get("max_target_positions") or getattr(config, "max_position_embeddings", None) or math.inf


def _to_the_end(model: Any, earlier: dict[str, Any], inputs: dict[str, Any], steps: int) -> dict[str, Tensor] | None:
    """The mask and the positions after that many more steps, if a step changes nothing else. Each then takes a view."""
    changed = {name: it for name, it in inputs.items() if it is not earlier.get(name)}
    update = getattr(model._update_model_kwargs_for_generation, "__func__", None)
    if update is not GenerationMixin._update_model_kwargs_for_generation or not changed.keys() <= _GROWING:
        return None
    counts = torch.arange(1, steps + 1, device=model.device)
    tails = {name: it[..., -1:] + counts * ("position" in name) for name, it in changed.items()}
    return {name: torch.cat([it, tails[name].to(it.dtype)], -1) for name, it in changed.items()}


class _Chooser:
    """Without `fast_sampling` it draws the random numbers that transformers does."""

    def __init__(self, model: Any, config: GenerationConfig, processors: Any) -> None:
        self._state, self._samples, self._processors = vars(model)[STATE], config.do_sample, processors
        self._sampling = self._backend = None
        if config.do_sample and self._state.options.fast_sampling:
            request = requested_name(self._state.options.backend)
            self._backend = name_if_any(("sample", model.device, torch.float32, 0, 0), (), request)
            if self._backend is None:
                self._state.counters.missed("sampling", f"no backend samples on {model.device.type}")
            else:
                self._processors, self._sampling = _last_warpers(processors)
        # Whether a token too many would show, in the next call's random numbers or to a processor.
        self.is_noticed = bool(self._processors) or (config.do_sample and self._sampling is None)

    def __call__(self, sequences: Tensor, scores: Tensor) -> Tensor:
        if self.is_noticed or scores.dtype is torch.float64:
            scores = scores.to(torch.float32, copy=True)
        if self._processors:
            scores = self._processors(sequences.contiguous(), scores)
        if not self._samples:
            return scores.argmax(1)
        if self._sampling is None:
            return torch.multinomial(scores.softmax(1), 1)[:, 0]
        self._state.counters.took("sampling")
        tokens = sample(scores, self._sampling, self._backend)
        _compat.assert_async(tokens.min() >= 0, "a row's scores hold NaN or +inf, or only -inf")
        return tokens


def _last_warpers(processors: Any) -> tuple[Any, Sampling]:
    """The processors that must still run, and the others as one setting."""
    rest, fields = type(processors)(processors), {}
    for kind, name in _WARPERS.items():
        if rest and type(last := rest[-1]) is kind:
            if getattr(last, "min_tokens_to_keep", 1) != 1 or getattr(last, "filter_value", -torch.inf) > -torch.inf:
                break
            fields[name] = getattr(rest.pop(), name)
    return rest, Sampling(**fields)

"""`generate` with its growing tensors on the host, so that the device sees only the shapes of `Steps`.

The loop runs on a shallow copy of the model that lives for one call. Its steps are replayed where the device can, and
run on a static cache elsewhere.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import Cache, GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.utils import ModelOutput

from ..._pickles import stored_as
from ...backends import devices
from ...models.recurrent.cache import RecurrentCache
from ..decoding.loop import session_for
from ..generation import MODES, Loop, mode_of
from ..state import Wrapper
from .choosing import choose_tokens, in_fixed_shapes
from .steps import Steps, unsupported_reason

# These would show the padding, run the model by themselves, or depend on the device's random numbers.
_OTHER_OPTIONS = (
    *("output_attentions", "output_hidden_states", "prefill_chunk_size", "watermarking_config"),
    *("token_healing", "is_assistant"),
)
_HOST = torch.device("cpu")
_GROWING = ("attention_mask", "position_ids")
_PROMPT = ("inputs", "input_ids", *_GROWING)
_HELPERS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus")


@stored_as("static generate")
def generate(stock: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_fit = devices.compiles_each_shape(model.device) and not unsupported_reason(model)
    if not is_fit or mode_of(model, args, kwargs) not in MODES:
        return stock(model, *args, **kwargs)
    if model.config.is_encoder_decoder:
        return stock(model, *args, **{**kwargs, "custom_generate": Loop(functools.partial(_decode, None))})

    named = dict(zip(("inputs", "generation_config"), args, strict=False), **kwargs)
    config, rest = model._prepare_generation_config(named.pop("generation_config", None), **named)
    prompt = rest.get("inputs", rest.get("input_ids"))
    given = {name for name, value in rest.items() if value is not None}
    if not isinstance(prompt, Tensor) or not given <= {*_PROMPT, *_HELPERS} or not _is_plain(config):
        return stock(model, *args, **kwargs)
    loop = Loop(functools.partial(_decode, (prompt.device, list(rest.get("logits_processor") or ()))))
    args, on_host = _moved((args, {name: kwargs[name] for name in _PROMPT if name in kwargs}), "cpu")
    return stock(model, *args, **{**kwargs, **on_host, "custom_generate": loop})


def _is_plain(config: GenerationConfig) -> bool:
    return (
        config.get_generation_mode() in MODES
        and config.use_cache is not False
        and config.cache_implementation in (None, "static")
        and config.guidance_scale in (None, 1)
        and not any(getattr(config, name, None) for name in _OTHER_OPTIONS)
    )


def _decode(
    callers: tuple[torch.device, list[Any]] | None,
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **inputs: Any,
) -> Any:
    """`callers` holds the device of the caller's prompt, and the caller's own logits processors."""
    looper, config = copy.copy(model), generation_config
    loop = type(model)._beam_search if config.num_beams > 1 else type(model)._sample
    caches = [name for name, value in inputs.items() if isinstance(value, Cache)]
    if not _is_plain(generation_config) or any(getattr(inputs[name], "_is_user_defined", False) for name in caches):
        return loop(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs)

    steps = Steps(model, input_ids.shape[1], config.max_length)
    inputs.update({name: _moved(inputs[name], "cpu") for it in _GROWING if (name := steps.prefix + it) in inputs})
    for_session = copy.copy(config)
    for_session.return_dict_in_generate = config.return_dict_in_generate and not caches  # No keys are handed back.
    session = session_for(model, for_session, loop, inputs, config.max_length - input_ids.shape[1] - 1)
    inputs.update({name: steps.new_cache(inputs[name], is_static=session is None) for name in caches})
    config.disable_compile, looper.prepare_inputs_for_generation = True, steps
    # Ranks agree on stopping through the device's collectives.
    looper._has_unfinished_sequences = lambda *state, device: model._has_unfinished_sequences(*state, steps.device)

    # Processors and criteria that were made for the caller's device may hold tensors there.
    home, theirs = callers or (input_ids.device, logits_processor)
    on_device = loop is GenerationMixin._sample and not inputs.get("synced_gpus")
    processors = [
        (on_device and in_fixed_shapes(it, steps.device)) or _called_on(home if it in theirs else _HOST, it)
        for it in logits_processor
    ]
    criteria = StoppingCriteriaList(it if _follows_its_input(it) else _called_on(home, it) for it in stopping_criteria)
    with contextlib.nullcontext() if session is None else session.open():
        run = choose_tokens if on_device else loop
        result = run(looper, input_ids.cpu(), LogitsProcessorList(processors), criteria, config, **inputs)
    if isinstance(result, ModelOutput):
        return type(result)(**{name: _for_caller(value, home, steps.padding) for name, value in result.items()})
    return result.to(home)


def _for_caller(value: Any, home: torch.device, padding: int) -> Any:
    if isinstance(value, Cache):
        return None  # It holds the padding and cannot grow, so going on from it would be wrong.
    if isinstance(value, RecurrentCache):
        return RecurrentCache(value.layers, value.tokens - padding)
    return value if isinstance(value, list) else _moved(value, home)  # A list is RWKV-4's state.


def _follows_its_input(criterion: object) -> bool:
    return type(criterion).__module__ == StoppingCriteriaList.__module__


def _called_on(device: torch.device, helper: Callable[..., Any]) -> Callable[..., Any]:
    """New scores go back to where the old ones were, and a criterion's verdict to the host."""

    def call(input_ids: Tensor, scores: Any) -> Any:
        result = helper(*_moved((input_ids, scores), device))
        return _moved(result, scores.device if isinstance(result, Tensor) and result.ndim == 2 else _HOST)

    if hasattr(helper, "eos_token_id"):  # The loop pads finished rows if a criterion has one.
        call.eos_token_id = helper.eos_token_id  # type: ignore[attr-defined]
    return call


def _moved(tree: Any, device: torch.device | str) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(device), tree)

"""`generate`, with transformers' own loops or, where only the tokens are wanted, with one that runs ahead."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PrefixConstrainedLogitsProcessor
from transformers.generation.utils import GENERATION_MODES_MAPPING

from ... import _compat
from ..._pickles import stored_as
from ...backends import devices
from ...runtime import graphs
from ..fingerprint import fingerprint, known_places
from ..foreign import PASSIVE, has_hooks, is_library_code
from ..generation import MODES, Loop, mode_of
from ..snapshot import unedited
from ..state import STATE, Wrapper, state_of
from .ahead import ordinary_loop_reason, run_ahead
from .plan import decoder_of
from .prompt import count_chunks
from .session import GRAPHS, Session, decoder_forward

_LIBRARIES = ("transformers.", "optimum.attune.")
_HARMLESS = (*PASSIVE, "trl.", "accelerate.", "transformers.modeling_utils")


@stored_as("replayed generate")
def generate(stock: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or getattr(model, _compat.IS_REPLICA, False):
        return stock(model, *args, **kwargs)
    state = vars(model)[STATE]
    if not (replays := graphs.can_replay(model.device)):
        state.caches.pop(GRAPHS, None)
        state.counters.missed("decoding", "its device or stream replays no graph")
    if (replays or not devices.compiles_each_shape(model.device)) and mode_of(model, args, kwargs) in MODES:
        kwargs["custom_generate"] = Loop(_decode)
    elif replays and not isinstance(kwargs.get("custom_generate"), Loop):  # One of ours opens a session itself.
        state.counters.missed("decoding", "the call brings a loop or an assistant of its own")
    with graphs.working():
        return stock(model, *args, **kwargs)


def _decode(model: Any, input_ids: Tensor, generation_config: GenerationConfig, **arguments: Any) -> Any:
    config = generation_config
    loop = getattr(type(model), GENERATION_MODES_MAPPING[config.get_generation_mode()])
    decoder = decoder_of(model)
    if reason := _unsupported_reason(model, decoder, config, loop, arguments):
        vars(model)[STATE].counters.missed("decoding", reason)
        return loop(model, input_ids, generation_config=config, **arguments)
    replays = graphs.can_replay(model.device)
    if replays:
        config.disable_compile = True  # A static cache would have it compiled.
    is_unwatched = _is_unwatched(model, decoder)
    mask = arguments.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    state = vars(model)[STATE]
    steps = config.max_length - input_ids.shape[1] - 1 if replays else None
    chunks = count_chunks(config, input_ids, mask, arguments)
    session = Session(model, decoder, config, steps, mask, is_unwatched, chunks)
    with session.open() if replays or len(input_ids) > 1 else contextlib.nullcontext():  # One row shares nothing.
        if (reason := ordinary_loop_reason(model, input_ids, config, arguments, is_unwatched)) is None:
            is_alone = not replays and _runs_library_code_alone(model, decoder, arguments["logits_processor"])
            with unedited() if is_alone else contextlib.nullcontext():
                return run_ahead(model, session, input_ids, config, **arguments)
        if config.do_sample and state.options.fast_sampling:
            state.counters.missed("sampling", reason)
        return loop(model, input_ids, generation_config=config, **arguments)


def session_for(
    model: Any, config: GenerationConfig, loop: Any, arguments: dict[str, Any], steps: int
) -> Session | None:
    """For a loop of another patch, which keeps its shapes in another way if its steps cannot be replayed."""
    state = vars(model)[STATE]
    if generate not in state.wrappers.get("generate", ()) or not graphs.can_replay(model.device):
        return None
    decoder = decoder_of(model)
    reason = _unsupported_reason(model, decoder, config, loop, arguments) or fingerprint(decoder, model.device)
    if isinstance(reason, str):
        state.counters.missed("decoding", reason)
        return None
    return Session(model, decoder, config, steps, None, _is_unwatched(model, decoder))


def _runs_library_code_alone(model: Any, decoder: Any, processors: Any) -> bool:
    kinds = (type(model), *map(type, processors))
    calls_back = any(it is PrefixConstrainedLogitsProcessor or not it.__module__.startswith(_LIBRARIES) for it in kinds)
    return not calls_back and not isinstance(known_places(decoder), str)


def _is_unwatched(model: Any, decoder: Any) -> bool:
    return not any(has_hooks(it, _HARMLESS) for it in (model, decoder, *model.children()))


def _unsupported_reason(
    model: Any, decoder: Any, config: GenerationConfig, loop: Any, arguments: dict[str, Any]
) -> str | None:
    state = state_of(decoder or model)
    if state is None or decoder_forward not in state.wrappers.get("forward", ()):
        return "its decoder is not patched; patch the model again"
    if arguments.get("synced_gpus") or config.is_assistant or config.compile_config is not None:
        return "the call keeps in step with other ranks or another model, or is compiled"
    # Such code may edit the cache or the mask between tokens.
    steps = loop, model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return None if all(map(is_library_code, steps)) else "other code prepares its inputs for each token"

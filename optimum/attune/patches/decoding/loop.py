"""`generate`, with transformers' own loops or, where only the tokens are wanted, with one that runs ahead."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerationMode
from transformers.generation.utils import GENERATION_MODES_MAPPING

from ... import _compat
from ..._pickles import stored_as
from ...runtime import graphs
from ..fingerprint import fingerprint
from ..foreign import PASSIVE, has_hooks, is_library_code
from ..generation import Loop, mode_of
from ..state import STATE, Wrapper, state_of
from .ahead import ordinary_loop_reason, run_ahead
from .plan import decoder_of
from .session import GRAPHS, Session, decoder_forward

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_HARMLESS = (*PASSIVE, "trl.", "accelerate.", "transformers.modeling_utils")


@stored_as("replayed generate")
def generate(stock: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or getattr(model, _compat.IS_REPLICA, False):
        return stock(model, *args, **kwargs)
    state = vars(model)[STATE]
    if not graphs.can_replay(model.device):
        state.caches.pop(GRAPHS, None)
        state.counters.missed("decoding", "its device or stream replays no graph")
    elif mode_of(model, args, kwargs) in _MODES:
        kwargs["custom_generate"] = Loop(_decode)
    elif not isinstance(kwargs.get("custom_generate"), Loop):  # One of ours opens a session itself.
        state.counters.missed("decoding", "the call brings a loop or an assistant of its own")
    with graphs.working():
        return stock(model, *args, **kwargs)


def _decode(model: Any, input_ids: Tensor, generation_config: GenerationConfig, **arguments: Any) -> Any:
    config = generation_config
    loop = getattr(type(model), GENERATION_MODES_MAPPING[config.get_generation_mode()])
    if reason := _unsupported_reason(model, config, loop, arguments):
        vars(model)[STATE].counters.missed("decoding", reason)
        return loop(model, input_ids, generation_config=config, **arguments)
    config.disable_compile = True  # A static cache would have it compiled.
    is_unwatched = _is_unwatched(model)
    mask = arguments.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    state = vars(model)[STATE]
    with Session(model, config, config.max_length - input_ids.shape[1] - 1, mask, is_unwatched).open() as session:
        if (reason := ordinary_loop_reason(model, input_ids, config, arguments, is_unwatched)) is None:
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
    reason = _unsupported_reason(model, config, loop, arguments) or fingerprint(decoder_of(model), model.device)
    if isinstance(reason, str):
        state.counters.missed("decoding", reason)
        return None
    return Session(model, config, steps, None, _is_unwatched(model))


def _is_unwatched(model: Any) -> bool:
    return not any(has_hooks(it, _HARMLESS) for it in (model, decoder_of(model), *model.children()))


def _unsupported_reason(model: Any, config: GenerationConfig, loop: Any, arguments: dict[str, Any]) -> str | None:
    state = state_of(decoder_of(model) or model)
    if state is None or decoder_forward not in state.wrappers.get("forward", ()):
        return "its decoder is not patched; patch the model again"
    if arguments.get("synced_gpus") or config.is_assistant or config.compile_config is not None:
        return "the call keeps in step with other ranks or another model, or is compiled"
    # Such code may edit the cache or the mask between tokens.
    steps = loop, model.prepare_inputs_for_generation, model._update_model_kwargs_for_generation
    return None if all(map(is_library_code, steps)) else "other code prepares its inputs for each token"

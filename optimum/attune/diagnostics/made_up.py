"""Makes up a small batch for a transformers model."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_BATCH = 2
_LENGTH = 65  # Chunked recurrences take other routes for whole chunks of 64 tokens and for the rest.
_SPOKEN_LENGTH = 9  # Whisper's decoder has no chunks, and its logits are most of a check's work.
_RESERVED_POSITIONS = 4  # Some models count positions from past the padding token.
_SOUND_POSITIONS = 50
_SAMPLES, _FRAMES, _PIXELS = 8000, 128, 64


class NeedsInputs(ValueError):
    """The check has no inputs on which the model runs."""


def made_up_inputs(model: Any) -> dict[str, Tensor]:
    """The same on every call, and drawn without the global random state."""
    generator = torch.Generator().manual_seed(0)
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        ids = _tokens(model, _part(config, "encoder").get_text_config(), generator)
        inputs = {name: ids, "attention_mask": torch.ones_like(ids)}
    elif shape := _signal_shape(name, _part(config, "encoder")):
        inputs = {name: torch.randn(_BATCH, *shape, generator=generator, device="cpu").to(model.dtype)}
    else:
        raise NeedsInputs(f"cannot make up `{name}` for {type(model).__name__}; pass `inputs`")
    if config.is_encoder_decoder:
        decoder = _part(config, "decoder").get_text_config()
        inputs["decoder_input_ids"] = _tokens(model, decoder, generator)
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


@contextlib.contextmanager
def short_audio(model: nn.Module) -> Iterator[bool]:
    """Lets a Whisper take a second of sound, on its first positions, where it insists on thirty. Gives whether it did.

    Every weight and every line still runs. Each trial on the whole length takes ten seconds on a CPU.
    """
    encoders: list[Any] = [module for module in model.modules() if type(module).__name__ == "WhisperEncoder"]
    configs = [getattr(module, "config", None) for module in model.modules()] if encoders else []
    settings = [(config, "max_source_positions") for config in configs]
    settings += [(encoder.embed_positions, "num_embeddings") for encoder in encoders]
    with contextlib.ExitStack() as undo:
        for owner, name in settings:
            if getattr(owner, name, 0) > _SOUND_POSITIONS:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, _SOUND_POSITIONS)
        yield bool(encoders)


def _part(config: Any, name: str) -> Any:
    part = getattr(config, name, None)
    return part if hasattr(part, "get_text_config") else config


def _tokens(model: Any, config: Any, generator: torch.Generator) -> Tensor:
    fields = {**vars(model.config), **vars(config)}
    sizes = [fields.get(name) for name in ("vocab_size", "src_vocab_size", "tgt_vocab_size", "decoder_vocab_size")]
    vocabulary = min((size for size in sizes if isinstance(size, int)), default=None) or getattr(
        config, "vocab_size", 0
    )
    if not vocabulary:
        raise NeedsInputs(f"cannot make up tokens for {type(model).__name__}, which has no vocab_size; pass `inputs`")
    # An image's or a sound's placeholder would ask for further inputs.
    special = {value for name, value in fields.items() if "token" in name and isinstance(value, int)}
    usable = torch.tensor([i for i in range(min(vocabulary, 10_000)) if i not in special] or [0], device="cpu")

    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "max_target_positions")]
    longest = _SPOKEN_LENGTH if config.model_type == "whisper" else _LENGTH
    length = min([longest, *(max(n - _RESERVED_POSITIONS, 1) for n in limits if isinstance(n, int) and n > 0)])
    head = type(model).__name__
    is_classifier = head.endswith("ForSequenceClassification")
    batch = 1 if is_classifier and getattr(config, "pad_token_id", None) is None else _BATCH
    shape = (1, batch, length) if head.endswith("ForMultipleChoice") else (batch, length)
    ids = usable[torch.randint(len(usable), shape, generator=generator, device="cpu")]
    if is_classifier and model.config.is_encoder_decoder and isinstance(fields.get("eos_token_id"), int):
        ids[..., -1] = fields["eos_token_id"]  # These pool at the end of the text.
    return ids


def _signal_shape(name: str, config: Any) -> tuple[int, ...] | None:
    bins = getattr(config, "num_mel_bins", None)
    if name == "input_values":
        return (config.max_length, bins) if bins and hasattr(config, "max_length") else (_SAMPLES,)
    if name == "input_features":
        if bins and hasattr(config, "max_source_positions"):  # Whisper takes exactly this many frames.
            return bins, 2 * config.max_source_positions
        if hasattr(config, "input_feat_per_channel"):
            return _FRAMES, config.input_feat_per_channel * config.input_channels
        width = bins or getattr(config, "feature_projection_input_dim", None)
        return (_FRAMES, width) if width else None
    if name == "pixel_values":
        size = getattr(config, "image_size", _PIXELS)
        return getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size)
    return None

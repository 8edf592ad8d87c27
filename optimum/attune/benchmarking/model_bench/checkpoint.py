"""Loads a model for text without running its code or unpickling its weights."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import cached_file

from . import BenchError
from .contradictions import field_behind, require_fitting_weights, require_sound_fields

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Kind(NamedTuple):
    name: str
    auto_class: str


CAUSAL = Kind("causal language model", "AutoModelForCausalLM")
ENCODER = Kind("encoder", "AutoModel")
_CLASSIFIERS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")


def read_config(name: str) -> Any:
    """The configuration of a Hub model or a folder."""
    file = Path(name, "config.json")
    if os.path.isfile(name):
        raise BenchError(f"{name} is a file; give the folder that holds config.json and the weights")
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith((".", "~"))):
        raise BenchError(f"there is no folder {name}")
    if os.path.isdir(name) and not file.is_file():
        raise BenchError(f"the folder {name} has no config.json")
    unreadable = f"cannot read the configuration of {name}"
    with failing_as(unreadable if os.path.isdir(name) else f"cannot find the model {name}"):
        has_bom = os.path.isdir(name) and file.read_bytes().startswith(codecs.BOM_UTF8)  # transformers refuses one
        fields = json.loads(file.read_bytes()) if has_bom else transformers.PretrainedConfig.get_config_dict(name)[0]
    with failing_as(unreadable):
        if fields.get("auto_map") and fields.get("model_type") not in transformers.CONFIG_MAPPING:
            raise BenchError(f"{name} needs code of its own, which this command never runs")
        require_sound_fields(name, fields)
        if has_bom:
            return transformers.AutoConfig.for_model(**fields)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def kind_of(config: Any) -> Kind | None:
    """A classifier if it was saved as one. Any other head of an encoder is left off."""
    for head in _CLASSIFIERS:
        if any(name.endswith(head) for name in config.architectures or ()):
            return Kind("classifier", f"AutoModel{head}")
    if config.is_encoder_decoder:
        return None
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return ENCODER
    return CAUSAL if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def load_config(name: str) -> Any:
    """The configuration, if it is that of a model that can be measured."""
    config = read_config(name)
    if kind_of(config) is None:
        raise BenchError(
            f"{name} is a {config.model_type} model; only causal language models, "
            "text encoders and text classifiers can be measured"
        )
    if getattr(config, "quantization_config", None):
        raise BenchError(f"{name} is quantized; the training step needs weights that take gradients")
    return config


def load_tokenizer(name: str) -> Any:
    with failing_as(f"cannot load the tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Given no files, some tokenizers come back with an empty vocabulary instead of an error.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise BenchError(f"{name} has no tokenizer files")
    return tokenizer


def load_model(name: str, config: Any, dtype: torch.dtype) -> Any:
    """The stock model, with dropout off and none of its own generation settings."""
    kind = kind_of(config) or CAUSAL
    with failing_as(f"cannot load the weights of {name}", config):
        require_safetensors(name, config)
        model, loading = getattr(transformers, kind.auto_class).from_pretrained(
            name,
            config=config,
            dtype=dtype,
            attn_implementation=None,  # A configuration may name a kernel on the Hub.
            generation_config=transformers.GenerationConfig(),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, with their cause.
        )
    if kind is ENCODER:  # A masked language model is saved without the pooler, whose result is not read.
        loading["missing_keys"] = [key for key in loading["missing_keys"] if not key.startswith("pooler.")]
    require_fitting_weights(name, model, loading, f"{'an' if kind is ENCODER else 'a'} {kind.name}")
    if model.main_input_name != "input_ids":
        raise BenchError(f"{name} takes {model.main_input_name}; only models for text can be measured")
    if kind is CAUSAL:
        model.generation_config = transformers.GenerationConfig()
    return model.eval()


def positions_of(model: Any) -> int | None:
    """The longest row. RoBERTa and its kin count positions from past the padding token."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    reserved = getattr(table, "padding_idx", None)
    return positions if positions is None or reserved is None else positions - reserved - 1


def has_safetensors(name: str) -> bool:
    return any(_find(name, file) for file in (_WEIGHTS, _INDEX))


def _find(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def require_safetensors(name: str, config: Any) -> None:
    """Asked for safetensors that are not there, transformers would start a conversion on the Hub."""
    if _find(name, "adapter_config.json"):
        raise BenchError(f"{name} holds an adapter; merge it into its base model first")
    entry = getattr(config, "transformers_weights", None) or (_WEIGHTS if _find(name, _WEIGHTS) else _INDEX)
    files = [entry]
    if entry.endswith(".json") and (index := _find(name, entry)):
        files = list(json.loads(Path(index).read_bytes())["weight_map"].values())
    if not all(file.endswith(".safetensors") for file in files):
        raise BenchError(f"{name} has no safetensors weights, and this command never unpickles a file")


@contextlib.contextmanager
def failing_as(what: str, config: Any = None) -> Iterator[None]:
    """Damaged or missing files surface as errors of many types, with advice after the first line."""
    try:
        yield
    except BenchError:
        raise
    except Exception as error:
        cause, *more = str(error).strip().splitlines() or [type(error).__name__]
        if cause.endswith(":") and more:  # A heading, such as a field's name, with the cause below it.
            cause = f"{cause} {more[0].strip()}"
        raise BenchError(f"{what}: {(config and field_behind(error, config)) or cause}") from error

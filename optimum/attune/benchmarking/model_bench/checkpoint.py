"""Loads a causal language model without running its code or unpickling its weights."""

import codecs
import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from . import BenchError

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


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
        if has_bom:
            return transformers.AutoConfig.for_model(**fields)
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_config(name: str) -> Any:
    """The configuration, if it is that of a model that can be measured."""
    config = read_config(name)
    kind = type(config)
    is_encoder = kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder or is_encoder:
        raise BenchError(f"{name} is a {config.model_type} model; only causal language models can be measured")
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
    with failing_as(f"cannot load the weights of {name}"):
        require_safetensors(name, config)
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype,
            attn_implementation=None,  # A configuration may name a kernel on the Hub.
            generation_config=transformers.GenerationConfig(),
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise BenchError(f"{name} lacks {len(missing)} of a causal language model's weights, such as {missing[0]}")
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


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
def failing_as(what: str) -> Iterator[None]:
    """Damaged or missing files surface as errors of many types, with advice after the first line."""
    try:
        yield
    except BenchError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise BenchError(f"{what}: {cause}") from error

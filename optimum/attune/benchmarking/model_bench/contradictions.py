"""Names what is wrong in an edited config.json: a field's value, or a size that the weights contradict."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.activations import ACT2FN

from . import BenchError

_ACTIVATION = re.compile(r"(\w+_)?(act|act_fn|activation|activation_fn|activation_function)")
_NUMBER = re.compile(r"\s*[-+]?(\d[\d_,]*\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def require_sound_fields(name: str, fields: dict[str, Any]) -> None:
    """Each field is held against its default, which shows what kind of value the model expects."""
    try:
        defaults = dict(_fields(transformers.CONFIG_MAPPING[fields["model_type"]]()))
    except Exception:  # The type is unknown, or its configuration has no defaults. Loading says which.
        return
    for field, value in _fields(fields):
        if isinstance(value, str) and (fault := _fault(field.rpartition(".")[2], value, defaults.get(field))):
            raise BenchError(f'config.json of {name}: {field} is "{value:.60}", {fault}')


def _fault(field: str, value: str, default: object) -> str | None:
    if isinstance(default, bool):
        return "which is text; write true or false, without quotes" if value.lower() in ("true", "false") else None
    if isinstance(default, int | float) and _NUMBER.fullmatch(value):
        return "which is text; write the number without quotes"
    # Some models know further names of their own, so only another spelling of a known one is sure to be a fault.
    is_activation = isinstance(default, str) and default in ACT2FN and _ACTIVATION.fullmatch(field)
    if is_activation and value not in ACT2FN and (known := value.strip().lower()) in ACT2FN:
        return f'which is not an activation of transformers; write "{known}"'
    return None


def field_behind(error: Exception, config: Any) -> str | None:
    """A name that a table lacks, such as an unknown activation, surfaces as a bare KeyError."""
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    if not isinstance(name, str):
        return None
    fields = [field for field, value in _fields(config) if isinstance(value, str) and value == name]
    return f'{fields[0]} is "{name:.60}" in config.json, a name that transformers does not know' if fields else None


def require_fitting_weights(name: str, model: Any, loading: dict[str, Any], what: str) -> None:
    """Given a model and the loading information that `from_pretrained` returned with it."""
    if mismatched := sorted(loading["mismatched_keys"]):
        key, saved, built = mismatched[0]
        raise BenchError(
            f"config.json of {name} contradicts its weights{_blame(_sizes_behind(model, key, saved))}: "
            f"{key} has the shape {list(saved)}, not {list(built)}"
        )
    for path, (built, saved) in _stacks_cut_short(model, loading["unexpected_keys"]).items():
        fields = [f"{field} is {built}" for field, size in _sizes(model.config) if size == built and "layer" in field]
        raise BenchError(
            f"config.json of {name} contradicts its weights{_blame(fields)}: "
            f"they have {saved} layers ({path}.0 to {path}.{saved - 1}), of which the model would use {built}"
        )
    if missing := sorted(loading["missing_keys"]):
        raise BenchError(f"{name} lacks {len(missing)} of {what}'s weights, such as {missing[0]}")


def _blame(fields: list[str]) -> str:
    return f" ({', or '.join(fields)})" if fields else ""


def _fields(config: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for field, value in vars(config).items() if isinstance(config, transformers.PretrainedConfig) else config.items():
        if isinstance(value, transformers.PretrainedConfig | dict):
            yield from _fields(value, f"{prefix}{field}.")
        else:
            yield f"{prefix}{field}", value


def _sizes(config: Any) -> list[tuple[str, int]]:
    return [(field, value) for field, value in _fields(config) if type(value) is int]


def _sizes_behind(model: Any, key: str, saved: torch.Size) -> list[str]:
    """The fields that set a weight's wrong dimensions: with the saved size in their place, an empty model has it."""
    built = model.state_dict()[key].shape
    blamed = []
    for field, size in _sizes(model.config):
        for axis, (right, wrong) in enumerate(zip(saved, built, strict=False)):
            if right == wrong or size < 1 or wrong % size or right * size % wrong:
                continue
            fitting = right * size // wrong
            if _shape_with(model, field, fitting, key)[axis : axis + 1] == (right,):
                blamed.append(f"{field} is {size} where they need {fitting}")
    return list(dict.fromkeys(blamed))


def _shape_with(model: Any, field: str, size: int, key: str) -> tuple[int, ...]:
    owner = config = copy.deepcopy(model.config)
    *parts, last = field.split(".")
    try:
        for part in parts:
            owner = getattr(owner, part)
        setattr(owner, last, size)
        with torch.device("meta"):
            return tuple(type(model)(config).state_dict()[key].shape)
    except Exception:  # No model has this size, so it is not the answer.
        return ()


def _stacks_cut_short(model: Any, unused: list[str]) -> dict[str, tuple[int, int]]:
    """The lists of layers that the weights go on past: how many the model has, and how many they have."""
    stacks = {path: len(it) for path, it in model.named_modules() if isinstance(it, torch.nn.ModuleList)}
    prefix = f"{model.base_model_prefix}."  # The weights may have been saved with a head, or without.
    lengths = {path.removeprefix(prefix): length for path, length in stacks.items()}
    # DeepSeek-V3 and its kin keep the layers that predict further tokens after the last.
    spare = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0) or 0
    found: dict[str, tuple[int, int]] = {}
    for key in unused:
        key = key.removeprefix(prefix)
        for index in re.finditer(r"\.(\d+)(?=\.)", key):
            path, count = key[: index.start()], int(index[1]) + 1
            if path in lengths and count > lengths[path] + spare:
                found[path] = max(found.get(path, (0, 0)), (lengths[path], count))
    return found

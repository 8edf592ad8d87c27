"""Loads a model of any kind for the command line, without running its code or unpickling its weights."""

from typing import Any

import torch
import transformers

from ..benchmarking.model_bench import BenchError
from ..benchmarking.model_bench.checkpoint import failing_as, has_safetensors, read_config, require_safetensors
from ..benchmarking.model_bench.contradictions import require_fitting_weights

# A configuration that names no known class gets the first of these that it has.
_HEADS = (
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)


def load(name: str, dtype: torch.dtype, with_weights: bool) -> Any:
    """The stock model of a Hub name or a folder, as the class that saved it."""
    config = read_config(name)
    model_class = _model_class(name, config)
    # A configuration may name a kernel on the Hub.
    options = {"dtype": dtype, "attn_implementation": None, "experts_implementation": None}
    if not with_weights:
        with failing_as(f"cannot build {name}", config):
            return model_class._from_config(config, **options)
    if getattr(config, "quantization_config", None):
        raise BenchError(f"{name} is quantized; use --random-weights, or load it and call attune.check in Python")
    try:
        with failing_as(f"cannot load the weights of {name}", config):
            require_safetensors(name, config)
            if not has_safetensors(name):
                raise BenchError(f"{name} has no safetensors weights, and this command never unpickles a file")
            model, loading = model_class.from_pretrained(
                name,
                config=config,
                generation_config=transformers.GenerationConfig(),
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # They are refused below, with their cause.
                **options,
            )
        require_fitting_weights(name, model, loading, model_class.__name__)
    except BenchError as error:
        raise BenchError(f"{str(error).rstrip('.')}; --random-weights needs the configuration only") from error
    return model


def _model_class(name: str, config: Any) -> Any:
    with failing_as(f"cannot find the class of {name}"):
        mappings = [getattr(transformers, head) for head in _HEADS]
        found = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
        heads = [head for entry in found for head in (entry if isinstance(entry, tuple) else (entry,))]
        for declared in config.architectures or ():
            head = next((head for head in heads if head.__name__ == declared), getattr(transformers, declared, None))
            if getattr(head, "config_class", None) is type(config):
                return head
    if not heads:
        raise BenchError(f"transformers has no model class for {name}, a {config.model_type} model")
    return heads[0]

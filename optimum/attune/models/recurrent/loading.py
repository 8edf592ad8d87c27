"""The base of every model class: it loads a checkpoint whole, or refuses it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel, initialization
from transformers.modeling_utils import load_state_dict

from .config import RecurrentConfig
from .layers import INITIAL_DEVIATION

Tensors = dict[str, Tensor]
_NAMED_AT_MOST = 8


class RecurrentPreTrainedModel(PreTrainedModel):
    base_model: Any
    supports_gradient_checkpointing = True
    _is_stateful = True
    _fresh_head: tuple[str, ...] = ()  # the tensors that a checkpoint may lack

    def __init__(self, config: RecurrentConfig) -> None:
        config._check()
        super().__init__(config)

    def _init_weights(self, module: nn.Module) -> None:
        # transformers makes torch's initialisers skip the tensors that it has loaded.
        if isinstance(module, nn.Linear) and INITIAL_DEVIATION in vars(module):
            initialization.normal_(module.weight, std=vars(module)[INITIAL_DEVIATION])
        elif isinstance(module, (nn.Linear, nn.Embedding)):
            super()._init_weights(module)
        elif reset := getattr(module, "reset_parameters", None):
            reset()

    def _fit_to(self, stored: Tensors) -> None:
        """Take from a checkpoint's names and shapes what its config does not say. The tensors may have no data."""

    def _converted(self, stored: Tensors) -> Tensors | None:
        """The tensors in this model's layout, or None if they are in it."""
        return None

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        load = PreTrainedModel._load_pretrained_model
        if expected_keys is not None:  # an adapter
            return load(model, state_dict, checkpoint_files, load_config, expected_keys)
        outline = _read(checkpoint_files, "meta") if state_dict is None else state_dict
        model._fit_to(outline)
        if (converted := model._converted(outline)) is not None:
            state_dict = model._converted(_read(checkpoint_files, "cpu")) if state_dict is None else converted
            checkpoint_files = None
        outcome = load(model, state_dict, checkpoint_files, load_config)
        model._refuse_gaps(outcome[0], load_config.ignore_mismatched_sizes)
        return outcome

    def _refuse_gaps(self, info: Any, ignore_mismatched_sizes: bool) -> None:
        missing = set(info.missing_keys) - set(self._fresh_head)
        for pair in self.all_tied_weights_keys.items():
            if not missing.issuperset(pair):
                missing.difference_update(pair)
        misshapen = [f"{name} is {list(got)}, not {list(wanted)}" for name, got, wanted in info.mismatched_keys]
        # Another task's head, or layers left off on purpose, change nothing. A stray tensor within a module would.
        prefix = f"{self.base_model_prefix}."
        modules = tuple(
            f"{name}.".removeprefix(prefix)
            for name, module in self.named_modules()
            if not isinstance(module, (PreTrainedModel, nn.ModuleList))
        )
        stray = [name for name in info.unexpected_keys if name.removeprefix(prefix).startswith(modules)]
        faults = {"missing": missing, "misshapen": [] if ignore_mismatched_sizes else misshapen, "unknown": stray}
        if lines := "".join(f"\n  {kind}: {_listed(names)}" for kind, names in faults.items() if names):
            raise ValueError(f"the checkpoint's tensors do not fit this {type(self).__name__}:{lines}")


def _read(files: list[str], device: str) -> Tensors:
    return {name: tensor for file in files for name, tensor in load_state_dict(file, map_location=device).items()}


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    rest = len(names) - _NAMED_AT_MOST
    return "; ".join(names[:_NAMED_AT_MOST]) + (f"; and {rest} more" if rest > 0 else "")

"""Trainers, pipelines and sentence-transformers: the models that they hold, and the switches that are safe there."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..backends import devices
from ..patches.foreign import PASSIVE, has_hooks, home, is_library_code
from ..patches.loss.forward import LOSS_ONLY
from ..patches.padding.reasons import ANY_SIZE
from ..patches.patcher import Patcher
from ..patches.state import Options, state_of

# These look at real tokens only. Feature extraction hands the padding out.
_PIPELINES = ("TextClassification", "ZeroShotClassification", "TokenClassification", "FillMask")
_SENTENCE_MODULES = ("Transformer", "Pooling", "Dense", "Normalize", "Dropout", "LayerNorm", "LogitScore")
_OTHERS = "; a trainer or a pipeline will do too"
_TRAINER_METHODS = ("prediction_step", "call_model_init", "floating_point_ops")


def root_of(target: object) -> nn.Module:
    """A module itself, or one that holds the models of a trainer or a pipeline under their attributes' names."""
    if isinstance(target, nn.Module):
        return target
    if not isinstance(getattr(target, "model", None), nn.Module):
        hint = "; load it first, as with attune.AutoModel.from_pretrained" if isinstance(target, str) else _OTHERS
        raise TypeError(f"model must be a torch.nn.Module, got {type(target).__name__}{hint}")
    root = nn.Module()
    root._modules["model"] = target.model  # type: ignore[attr-defined]
    for name, held in vars(target).items():
        members = (
            {f"{name}_{at}": it for at, it in enumerate(held)} if isinstance(held, (list, tuple)) else {name: held}
        )
        root._modules.update({key: it for key, it in members.items() if isinstance(it, nn.Module) and _is_model(it)})
    return root


def _is_model(module: nn.Module) -> bool:
    return any(isinstance(it, PreTrainedModel) for it in module.modules())


def defaults_for(target: Any, root: nn.Module) -> dict[nn.Module, Options]:
    """The options that hold for each of these modules, and all inside it, unless the user gives others."""
    defaults = dict.fromkeys(_sentence_encoders(root), Options(skip_padding=True))
    if type(target).__module__.startswith("transformers.pipelines.") and type(target).__name__.startswith(_PIPELINES):
        defaults[target.model] = Options(skip_padding=True)
    if _is_trainer(target):
        needs_no_logits = _reads_only_the_loss(target) and all(map(_passes_outputs_on, target.model.modules()))
        defaults[target.model] = Options(fuse_loss=needs_no_logits or None, fast_sampling=True)
    return defaults


def _sentence_encoders(root: nn.Module) -> Iterator[nn.Module]:
    """Those whose later modules all heed the mask."""
    for module in root.modules() if "sentence_transformers" in sys.modules else ():
        if isinstance(module, nn.Sequential) and type(module).forward.__module__.startswith("sentence_transformers."):
            kinds = [type(it) for it in module]
            is_known = all(
                it.__module__.startswith("sentence_transformers.") and it.__name__ in _SENTENCE_MODULES for it in kinds
            )
            if is_known and all(map(_is_unwatched, module)):
                yield module


def _is_unwatched(module: nn.Module) -> bool:
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return all(home(it).startswith(devices.IDLE_HOOKS) for it in hooks)


def _is_trainer(target: object) -> bool:
    file = sys.modules.get("transformers.trainer")
    return file is not None and isinstance(target, file.Trainer)


def _reads_only_the_loss(trainer: Any) -> bool:
    """A subclass that computes its own loss may want the logits."""
    stock = sys.modules["transformers.trainer"].Trainer
    is_stock = all(
        getattr(getattr(trainer, name), "__func__", None) is getattr(stock, name)
        for name in ("compute_loss", "training_step")
    )
    return is_stock and trainer.compute_loss_func is None and trainer.label_smoother is None


def _passes_outputs_on(module: nn.Module) -> bool:
    """Code around a language model may read its logits too, as a wrapper, a hook or PEFT's CPT does."""
    if not _is_model(module):
        return True
    learns_prompt = getattr(getattr(module, "active_peft_config", None), "is_prompt_learning", False)
    return is_library_code(type(module).forward) and not has_hooks(module, PASSIVE) and not learns_prompt


def serve_trainer(trainer: Any, patch_again: Callable[[Any], object], patcher: Patcher) -> None:
    if not _is_trainer(trainer):
        return
    for model in patcher.each(PreTrainedModel):  # Beside a trainer's own work, packing costs nothing.
        patcher.state(model).settings[ANY_SIZE] = True
    patcher.undo.callback(_put_back, trainer, {name: vars(trainer).get(name) for name in _TRAINER_METHODS})
    release_trainer(trainer)
    if _reads_only_the_loss(trainer) and type(trainer).prediction_step.__module__.startswith("transformers."):
        _wrap(trainer, "prediction_step", _predict)
    if type(trainer).floating_point_ops.__module__.startswith("transformers."):
        _wrap(trainer, "floating_point_ops", functools.partial(_count_operations, {}))
    if trainer.model_init is not None:
        _wrap(trainer, "call_model_init", functools.partial(_new_model, patch_again))


def release_trainer(trainer: Any) -> None:
    for name in _TRAINER_METHODS if _is_trainer(trainer) else ():
        if type(vars(trainer).get(name)) is _Wrapped:
            del vars(trainer)[name]


class _Wrapped(functools.partial):
    """A method of ours on a trainer."""


def _wrap(trainer: Any, name: str, wrapper: Callable[..., Any]) -> None:
    if name not in vars(trainer):
        vars(trainer)[name] = _Wrapped(wrapper, getattr(trainer, name))


def _put_back(trainer: Any, methods: dict[str, Any]) -> None:
    release_trainer(trainer)
    vars(trainer).update({name: it for name, it in methods.items() if it is not None})


def _predict(step: Any, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
    """An evaluation without metrics needs no logits."""
    models = (it for it in model.modules() if isinstance(it, PreTrainedModel))
    state = state_of(next(models, model)) if prediction_loss_only else None
    caches = {} if state is None else state.caches
    caches[LOSS_ONLY] = True
    try:
        return step(model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        caches.pop(LOSS_ONLY, None)


def _count_operations(known: dict[str, Any], count: Any, inputs: Any) -> int:
    """Trainer walks all parameters for this figure at every step. Once a run will do."""
    trainer = count.__self__
    tokens = inputs.get(getattr(trainer.model, "main_input_name", "input_ids")) if isinstance(inputs, Mapping) else None
    if not isinstance(tokens, Tensor) or not tokens.numel():
        return count(inputs)
    if known.get("run") is not trainer.state:
        known.update(run=trainer.state, per_token=count(inputs) // tokens.numel())
    return known["per_token"] * tokens.numel()


def _new_model(patch_again: Callable[[Any], object], make: Any, *args: Any, **kwargs: Any) -> Any:
    """With `model_init`, each run trains a new one."""
    trainer = make.__self__
    trainer.model = model = make(*args, **kwargs)
    patch_again(trainer)
    return model

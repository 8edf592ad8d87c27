"""A model's weights, on their way to a replay file and back."""

import contextlib
from collections.abc import Iterator
from typing import Literal, get_args

from torch import Tensor, nn

from .wrappers import is_sharded, plain_name

Choice = Literal["all", "trainable", "none"]


def require_choice(save_weights: object) -> None:
    if save_weights not in get_args(Choice):
        raise ValueError(f'save_weights must be "all", "trainable" or "none", not {save_weights!r}')


def chosen(model: nn.Module, choice: Choice = "all") -> dict[str, Tensor]:
    """By state-dict key. Tied weights come once, under the name that `named_parameters` gives them."""
    found: dict[str, Tensor] = {name: x for name, x in model.named_parameters() if choice == "all" or x.requires_grad}
    if choice == "all":
        for path, module in model.named_modules():
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    found[f"{path}.{name}".removeprefix(".")] = buffer
    return {plain_name(name): x for name, x in found.items() if choice != "none" and not x.is_meta}


def on_host(weights: dict[str, Tensor], keep: bool) -> dict[str, Tensor]:
    """Whole copies, where `keep` is set. All ranks must call it, since they gather sharded weights together."""
    copies, seen = {}, set()
    for name, weight in weights.items():
        whole = weight.detach().full_tensor() if is_sharded(weight) else weight.detach()  # type: ignore[attr-defined]
        if keep:
            memory = whole.untyped_storage().data_ptr()
            copies[name] = whole.to("cpu", copy=memory in seen or whole.untyped_storage().nbytes() != whole.nbytes)
            seen.add(memory)  # safetensors refuses tensors that share it.
    return copies


@contextlib.contextmanager
def lent(model: nn.Module, saved: dict[str, Tensor], trainable: list[str]) -> Iterator[None]:
    """Give the model these weights and trainable parameters, and afterwards its own again."""
    own = chosen(model)
    if missing := [name for name in (*trainable, *saved) if name not in own]:
        raise ValueError(f"the step was saved from another model: this {type(model).__name__} has no {missing[0]!r}")
    for name, weight in saved.items():
        if weight.shape != own[name].shape:
            shapes = f"{list(weight.shape)} in the file and {list(own[name].shape)} here"
            raise ValueError(f"the step was saved from another model: {name!r} has shape {shapes}")
    wanted = set(trainable)
    with contextlib.ExitStack() as stack:
        for name, weight in own.items():
            stack.callback(setattr, weight, "grad", weight.grad)
            stack.callback(weight.requires_grad_, weight.requires_grad)
            stack.callback(setattr, weight, "data", weight.data)
            stack.callback(setattr, weight, "grad", None)
            weight.grad = None
            if name in saved:
                weight.data = saved[name].to(weight.device)
            weight.requires_grad_(name in wanted)
        yield

"""Runs a recorded step again, and leaves the model as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from ..finding import Finding
from ..non_finite import first_non_finite
from . import files, values, weights
from .conditions import Conditions
from .finite import has_non_finite_gradient
from .recorder import REPLAYING
from .sharding import faults_kept_local
from .step import Backward, Step
from .wrappers import bare, is_sharded


def replay(model: nn.Module, path: str | os.PathLike[str], *, load_weights: bool = True) -> Finding | None:
    """Run a step that the NaN watch saved, and name the origin of its non-finite gradient. None if it has none.

    Args:
        model: Of the architecture that was watched. Its weights, gradients and mode, and the random state, are
            afterwards as they were.
        path: The step's file, as in `NonFiniteGradientError.path`.
        load_weights: Whether to run with the weights saved beside that file, or with the model's own.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"replay takes a model and then a path, but its first argument is a {type(model).__name__}")
    model, path = bare(model), Path(path)
    if any(map(is_sharded, model.parameters())):
        raise ValueError("a sharded model cannot replay a step: load it whole, in one process")
    body, tensors = files.read(path, files.STEP)
    step = Step(body["passes"], tensors, body["trainable"], at_zero_scale=body["at_zero_scale"])
    saved: dict[str, Tensor] = {}
    if load_weights and body["weights"]:
        beside = path.with_name(Path(body["weights"]).name)
        if not beside.exists():
            raise FileNotFoundError(
                f"the step's weights are missing: put {beside.name!r} beside it, or pass load_weights=False"
            )
        _, saved = files.read(beside, files.WEIGHTS)
    with weights.lent(model, saved, step.trainable):
        return diagnose(model, step)


def diagnose(model: nn.Module, step: Step) -> Finding | None:
    run = _Run(model, step)
    with run.leaving_no_trace():
        finding = first_non_finite(model, run)
    if finding is not None or not run.spoiled:
        return finding
    return Finding(
        kind="non-finite",
        path="",
        module_class=type(model).__name__,
        subject="loss",
        file=None,
        line=None,
        code="",
        cause=f"The model's results are sound, but the loss sent a non-finite gradient back into {run.spoiled[0]}.",
        remedy="Look at the code that computes the loss from the model's output, and at its targets.",
    )


def fails(model: nn.Module, step: Step) -> bool:
    """Whether the model itself gives a non-finite result. Unlike `diagnose`, it runs at full speed."""
    run = _Run(model, step)
    with run.leaving_no_trace():
        return any(not peak.isfinite() for peak in run()) or any(map(has_non_finite_gradient, model.parameters()))


class _Run:
    def __init__(self, model: nn.Module, step: Step) -> None:
        self._model, self._step, self._conditions = model, step, Conditions(model)
        self._outputs: dict[int, dict[str, Tensor]] = {}
        self._peaks: list[Tensor] = []
        self.spoiled: list[str] = []  # the outputs that were sent a non-finite gradient

    def __call__(self) -> list[Tensor]:
        """Run the passes, and return the largest value of each spoiled output."""
        last_use = {it["of"]: it for it in self._step.passes if it["kind"] == "backward"}
        with faults_kept_local(self._model):
            for it in self._step.passes:
                if it["kind"] == "forward":
                    args, kwargs = values.decode(it["inputs"], self._step.tensors, self._conditions.devices[0])
                    with self._conditions.applied(it["conditions"], self._step.tensors):
                        self._outputs[it["id"]] = _by_path(self._model(*args, **kwargs))
                else:
                    self._backward(it, is_last=it is last_use[it["of"]])
        return self._peaks

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(REPLAYING.reset, REPLAYING.set(True))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self._conditions.kept())
            for parameter in self._model.parameters():
                stack.callback(setattr, parameter, "grad", parameter.grad)
                parameter.grad = None
            yield

    def _backward(self, backward: Backward, is_last: bool) -> None:
        outputs = self._outputs.pop(backward["of"]) if is_last else self._outputs[backward["of"]]
        roots, gradients = [], []
        for path, key in (backward["gradients"] | backward["norms"]).items():
            saved, output, is_whole = self._step.tensors[key], outputs.get(path), path in backward["gradients"]
            if output is None or (is_whole and output.shape != saved.shape):
                shape = f" of shape {list(saved.shape)}" if is_whole else ""
                raise ValueError(f"the step was saved from another model: this one returns no {path!r}{shape}")
            # A gradient that came in non-finite hides where that began. Zeros still show a fault in the model.
            if is_spoiled := not saved.isfinite().all():
                self.spoiled.append(path)
                self._peaks.append(output.detach().real.amax())
            if is_spoiled or self._step.at_zero_scale:
                gradient = torch.zeros_like(output)
            else:
                gradient = saved.to(output, copy=True) if is_whole else _noise_like(output, float(saved))
            if output.requires_grad:
                roots.append(output)
                gradients.append(gradient)
        torch.autograd.backward(roots, gradients, retain_graph=not is_last)


def _by_path(output: object) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    values.replace_outputs(output, found.setdefault)
    return found


def _noise_like(output: Tensor, norm: float) -> Tensor:
    generator = torch.Generator(output.device).manual_seed(0)
    return torch.empty_like(output).normal_(0, norm / output.numel() ** 0.5, generator=generator)

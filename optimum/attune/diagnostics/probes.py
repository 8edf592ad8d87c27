"""The trials of a check. Each is one or two forward passes and a backward pass, in a sandbox of its own."""

import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .decays import Decays
from .faults import Fault
from .non_finite import Origins
from .overwrites import Overwrites
from .sandbox import Journal, sandbox, stand_in_parameters
from .sites import Site, Sites
from .subject import Inputs, Subject
from .tracing import Trace
from .weights import Weights

NOT_RUN = "not-run"
_OUT_OF_MEMORY = "can't allocate memory"  # the CPU's words for it


class Probe(NamedTuple):
    name: str
    forwards: Callable[["_Trial", Inputs], None]
    training: bool = True
    use_cache: bool | None = None


class Outcome(NamedTuple):
    faults: list[Fault]
    failure: Exception | None = None  # what kept the probe from running
    applies: bool = True


class _NoState(Exception):
    pass


def probes_for(subject: Subject) -> list[Probe]:
    caches = {", cache off": False, ", cache on": True} if subject.has_cache else {"": None}
    probes = [
        Probe(mode + suffix, _once, mode == "train", use_cache)
        for mode in ("train", "eval")
        for suffix, use_cache in caches.items()
    ]
    if subject.takes_state:
        probes.append(Probe("carried state", _in_segments, use_cache=subject.has_cache or None))
    return [*probes, Probe("two forwards under DDP", _twice)]


def run(subject: Subject, probe: Probe) -> Outcome:
    outcome = _attempt(subject, probe)
    if probe.forwards is _in_segments:
        if not outcome.applies:  # Gradient checkpointing turns the cache off in training.
            probe = probe._replace(training=False)
            outcome = _attempt(subject, probe)
        if outcome.failure is not None:  # Some caches go on by one token at a time only.
            second = _attempt(subject, probe._replace(forwards=functools.partial(_in_segments, with_halves=False)))
            outcome = second if second.failure is None else outcome
    return outcome


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, (MemoryError, torch.OutOfMemoryError)) or _OUT_OF_MEMORY in str(error)


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}".rstrip(": .")


def _once(trial: "_Trial", inputs: Inputs) -> None:
    trial.forward(inputs)


def _twice(trial: "_Trial", inputs: Inputs) -> None:
    constants = trial.subject.constants()
    trial.forward(_fresh(inputs))
    trial.overwrites.broadcast(trial.subject.broadcast_buffers(constants))
    trial.forward(inputs)


def _in_segments(trial: "_Trial", inputs: Inputs, with_halves: bool = True) -> None:
    first, *others = trial.subject.segments(inputs, with_halves)
    state = trial.forward(first)
    if not state and trial.subject.must_return_state:
        raise ValueError("forward takes a state, but returns none in a dict or last in a tuple; put one in `inputs`")
    if not state:
        raise _NoState
    for segment in others:
        state = trial.forward(segment | state)


def _fresh(inputs: Inputs) -> Inputs:
    """Copies that are no part of the caller's graph."""

    def copy(tensor: Tensor) -> Tensor:
        if tensor.is_leaf:
            return tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return tensor.detach().requires_grad_().clone()

    return tree_map_only(Tensor, copy, inputs)


def _attempt(subject: Subject, probe: Probe) -> Outcome:
    sites = Sites(subject.model)
    with torch.inference_mode(False), torch.enable_grad(), sandbox(subject.model, subject.inputs) as journal:
        inputs = _fresh(subject.inputs) | ({} if probe.use_cache is None else {"use_cache": probe.use_cache})
        stand_in_parameters(subject.model)
        with Trace(sites, journal).running():  # Some adapters merge into their weights here.
            subject.model.train(probe.training)
        outcome = _Trial(subject, sites, journal).run(probe, inputs)
    faults = [fault._replace(finding=replace(fault.finding, probes=(probe.name,))) for fault in outcome.faults]
    return outcome._replace(faults=faults)


class _Trial:
    def __init__(self, subject: Subject, sites: Sites, journal: Journal) -> None:
        self.subject = subject
        self.overwrites = Overwrites(sites)
        self._sites = sites
        self._origins, self._weights, self._decays = Origins(sites), Weights(sites, journal), Decays(sites)
        self._trace = Trace(sites, journal, self.overwrites, self._origins, self._weights, self._decays)
        self._losses: list[Tensor] = []
        self._backward_at: tuple[str, Site] | None = None

    def forward(self, inputs: Inputs) -> Inputs:
        """Call the model, add to the loss, and give the state that it would go on from."""
        output = self.subject.runner(**inputs)
        scores = self.subject.scores(output)
        if not scores:
            raise ValueError("nothing that the model returns takes a gradient")
        self._origins.inspect_result(scores)
        self._losses += map(_loss, scores)
        state = self.subject.state_in(output, inputs)
        for name, value in (*self.subject.state_in(None, inputs).items(), *state.items()):
            self.overwrites.name_state(name, value)
        return state

    def run(self, probe: Probe, inputs: Inputs) -> Outcome:
        errors, failure, in_forward = [], None, None
        try:
            with self._origins.watching_gradients(), self.overwrites.watching(), self._trace.running():
                probe.forwards(self, inputs)
                in_forward = self._origins.finding()
                self._backward()
        except _NoState:
            return Outcome([], applies=False)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors = [self._error(error)]
            failure = error if errors[0].finding.kind == NOT_RUN else None
            traceback.clear_frames(error.__traceback__)  # They hold the activations.
        finally:
            self._losses.clear()
        overwrites = self.overwrites.faults()
        # A gradient from overwritten values, or an overflow from a wrong decay, is only a symptom.
        non_finite = None if self._decays.faults else in_forward if overwrites else self._origins.finding()
        faults = [*overwrites, *self._weights.faults(), *self._decays.faults, *errors]
        return Outcome(faults + ([Fault(non_finite)] if non_finite else []), failure)

    def _backward(self) -> None:
        self._backward_at = ("backward", Site())
        nodes = [loss.grad_fn for loss in self._losses]
        seen = set(nodes)
        for node in nodes:
            if node is not None and node.next_functions:  # A leaf's node may outlive the check.
                node.register_prehook(self._noting(node.name(), self._trace.site_of(node)))
                nodes += (fresh := {parent for parent, _ in node.next_functions} - seen)
                seen |= fresh
        torch.autograd.backward(self._losses)

    def _noting(self, name: str, site: Site) -> Callable[[Any], None]:
        return lambda gradients: setattr(self, "_backward_at", (name, site))

    def _error(self, error: Exception) -> Fault:
        site = self._sites.here(reversed(list(traceback.walk_tb(error.__traceback__))))
        if self._backward_at is not None:
            kind, (subject, forward) = "backward-error", self._backward_at
            if site.module is None:
                site = forward if site.file is None else site._replace(module=forward.module)
            cause = f"The backward pass of this line raises {summary(error)}."
            remedy = "Mend what the error names, or compute this line with other operations."
        elif isinstance(error, RuntimeError) and _is_refused_write(str(error)):
            kind, subject = "in-place", "a write"
            cause = f"Autograd refuses this write: {summary(error)}."
            remedy = "Compute a new tensor instead of writing into this one."
        else:
            kind, subject = NOT_RUN, "forward"
            cause = f"This trial proves nothing, because its forward pass raises {summary(error)}."
            remedy = "If you use the model this way, mend what the error names, or check with inputs that suit it."
        return Fault(self._sites.finding(site, kind=kind, subject=subject, cause=cause, remedy=remedy))


def _is_refused_write(message: str) -> bool:
    return any(words in message for words in ("used in an in-place operation", "modified inplace"))


def _loss(scores: Tensor) -> Tensor:
    """Uneven weights, since the plain mean of a normalised output has no gradient. A token may be ruled out by -inf."""
    scores = torch.view_as_real(scores) if scores.is_complex() else scores
    scores = scores.flatten().float()
    weights = torch.arange(len(scores), device=scores.device).cos()
    return (scores.masked_fill(scores.isneginf(), 0) * weights).sum() / max(len(scores), 1)

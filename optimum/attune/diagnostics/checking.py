"""`check`: why a model's backward pass fails, and whether `patch` repairs it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ..api import patch
from ..patches.report import Report
from . import probes
from .faults import Fault, merged
from .finding import Finding
from .made_up import NeedsInputs, short_audio
from .probes import Outcome, Probe
from .sandbox import sandbox
from .sites import Sites
from .subject import Subject
from .tracing import Trace

_REPAIRED = "`attune.patch(model)` repairs it."


class Examination(NamedTuple):
    findings: list[Finding]
    probes: list[str]  # those that ran


def check(model: nn.Module, inputs: Mapping[str, Any] | None = None) -> list[Finding]:
    """Try a model's backward pass in several ways, and explain each fault. The list is empty if there is none.

    Weights, gradients, buffers, modes, attributes and the random state stay as they were, also on an error.

    Args:
        model: Any `nn.Module`, on one process.
        inputs: The keyword arguments of its `forward`. For a transformers model they are made up by default.

    Raises:
        ValueError: The model cannot be checked, or its forward pass fails on these inputs.
    """
    return examine(model, inputs).findings


def examine(model: nn.Module, inputs: Mapping[str, Any] | None = None) -> Examination:
    if inputs is None and isinstance(model, nn.Module):
        with short_audio(model) as is_short:
            try:
                return _examine(Subject(model, None))
            except NeedsInputs:
                if not is_short:  # Else it may be a Whisper that cannot be shortened.
                    raise
    return _examine(Subject(model, inputs))


def _examine(subject: Subject) -> Examination:
    model = subject.model
    attempts = {probe: probes.run(subject, probe) for probe in probes.probes_for(subject)}
    outcomes = {probe: outcome for probe, outcome in attempts.items() if outcome.applies}
    failures = [outcome.failure for outcome in outcomes.values() if outcome.failure is not None]
    if len(failures) == len(outcomes):
        which = "made-up inputs; pass your own as `inputs`" if subject.is_made_up else "these inputs"
        message = f"the forward pass of {type(model).__name__} raises {probes.summary(failures[0])}, on {which}"
        raise NeedsInputs(message) from failures[0]
    faults = _judged(subject, {probe: outcome.faults for probe, outcome in outcomes.items() if outcome.faults})
    ran = [probe.name for probe, outcome in outcomes.items() if outcome.failure is None]
    return Examination(merged(faults, [path for path, _ in model.named_modules()]), ran)


def _judged(subject: Subject, found: dict[Probe, list[Fault]]) -> list[Fault]:
    """Say of each fault whether `patch` repairs it, by patching in a sandbox and trying again."""
    faults = [fault for group in found.values() for fault in group]
    if not faults:
        return []
    with sandbox(subject.model) as journal:
        try:
            with Trace(Sites(subject.model), journal).running():
                report = patch(subject.model)
        except Exception as error:
            return [_advised(fault, f"`attune.patch` fails here with {probes.summary(error)}.") for fault in faults]
        patched = {probe: probes.run(subject, probe) for probe in found}
    known = {fault.identity for fault in faults}
    left = {fault.identity for probe, group in found.items() for fault in group if _stays(fault, patched[probe], known)}
    return [
        _advised(fault, _refusal(fault.finding, report))
        if fault.identity in left
        else fault._replace(finding=replace(fault.finding, patch_repairs=True, remedy=_REPAIRED))
        for fault in faults
    ]


def _stays(fault: Fault, patched: Outcome, known: set[tuple[str, str, str]]) -> bool:
    """A new fault of the same kind may be the old one in other code. A trial that now breaks off shows nothing."""
    doubtful = (fault.finding.kind, probes.NOT_RUN, "backward-error")
    return patched.failure is not None or any(
        other.identity == fault.identity or (other.finding.kind in doubtful and other.identity not in known)
        for other in patched.faults
    )


def _refusal(finding: Finding, report: Report) -> str:
    path = f"{finding.path}.{finding.subject}".lstrip(".")
    reason = next((entry.detail for entry in report.entries if entry.path == path and not entry.applied), None)
    return "`attune.patch` does not repair it" + (f" ({reason})." if reason else ".")


def _advised(fault: Fault, verdict: str) -> Fault:
    return fault._replace(finding=replace(fault.finding, remedy=f"{fault.finding.remedy} {verdict}"))

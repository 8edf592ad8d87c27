"""What one probe saw in one module, and how many such become a few findings."""

from dataclasses import replace
from typing import NamedTuple

from .finding import Finding


class Fault(NamedTuple):
    finding: Finding
    cause_key: object = None  # shared by faults with one cause; by default the class and the line

    @property
    def identity(self) -> tuple[str, str, str]:
        """What stays the same when `patch` replaces the code around a fault."""
        return self.finding.kind, self.finding.path, self.finding.subject


def merged(faults: list[Fault], paths: list[str]) -> list[Finding]:
    """One finding for each cause, placed at the first of `paths` that has it."""
    groups: dict[object, list[Finding]] = {}
    for finding, key in faults:
        key = (finding.module_class, finding.file, finding.line) if key is None else key
        groups.setdefault((finding.kind, key, finding.patch_repairs), []).append(finding)
    order = {path: index for index, path in enumerate(paths)}
    findings = []
    for group in groups.values():
        places = sorted({finding.path for finding in group}, key=order.__getitem__)
        findings.append(
            replace(
                next(finding for finding in group if finding.path == places[0]),
                subject=", ".join(dict.fromkeys(finding.subject for finding in group)),
                also_in=tuple(places[1:]),
                probes=tuple(dict.fromkeys(probe for finding in group for probe in finding.probes)),
            )
        )
    return findings

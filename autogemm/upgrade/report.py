"""The outcome of a check, and its formats."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any
from xml.etree import ElementTree

from autogemm.errors import AutogemmError
from autogemm.report.wording import count
from autogemm.tuning.machines import Node
from autogemm.upgrade.evidence import Evidence

STAGES = ("generator", "catalog", "build", "run")


@dataclass(frozen=True)
class Finding:
    stage: str
    kind: str  # one word, such as "renamed" or "spills"
    regression: bool
    message: str
    kernels: tuple[str, ...] = field(default=(), repr=False)  # all that it concerns; the message names one


@dataclass(frozen=True)
class Report:
    """`ok`, `findings`, `regressions`, `skipped`, `str` and the `to_` methods are public."""

    old: str
    new: str
    arch: str
    findings: tuple[Finding, ...]
    summaries: Mapping[str, str]  # what each stage that ran has covered
    skipped: Mapping[str, str]  # why each other stage did not run
    evidence: Evidence | None = field(default=None, repr=False, compare=False)  # of the new version
    nodes: Sequence[Node] = field(default=(), repr=False, compare=False)  # of the cluster, with their work

    @property
    def regressions(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.regression)

    @property
    def ok(self) -> bool:
        return not self.regressions

    def __bool__(self) -> bool:
        """So that `assert check_upgrade(...)` cannot pass by accident."""
        return self.ok

    def status(self, stage: str) -> str:
        if stage in self.skipped:
            return "skipped"
        return "failed" if any(finding.stage == stage for finding in self.regressions) else "passed"

    def _summary(self, stage: str) -> str:
        return f"did not run: {self.skipped[stage]}" if stage in self.skipped else self.summaries[stage]

    def _findings(self, stage: str) -> list[Finding]:
        return sorted((f for f in self.findings if f.stage == stage), key=lambda f: not f.regression)

    @property
    def _title(self) -> str:
        return f"CUTLASS {self.old} to {self.new}, for {self.arch}"

    @property
    def _verdict(self) -> str:
        return "No regressions" if self.ok else count(len(self.regressions), "regression")

    def __str__(self) -> str:
        lines = [self._title, ""]
        for stage in STAGES:
            lines.append(f"{stage:<9}  {self.status(stage):<7}  {self._summary(stage)}")
            lines += [f"  {_label(f)}: {_one_line(f.message)}" for f in self._findings(stage)]
        return "\n".join([*lines, "", f"{self._verdict}."])

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "old": self.old,
            "new": self.new,
            "arch": self.arch,
            "stages": [{"stage": s, "status": self.status(s), "summary": self._summary(s)} for s in STAGES],
            "findings": [{**asdict(finding), "kernels": list(finding.kernels)} for finding in self.findings],
        }

    def to_snapshot(self) -> str:
        """What was learned of the new version. In a file, it can be the old version of a later check."""
        if self.evidence is None:
            raise AutogemmError("there is no snapshot to save, since the new version's generator failed")
        return self.evidence.to_text()

    def to_markdown(self) -> str:
        lines = [f"## {_escaped(self._title)}", "", f"**{self._verdict}.**", ""]
        lines += ["| Stage | Status | Summary |", "|---|---|---|"]
        lines += [f"| {s} | {self.status(s)} | {_escaped(self._summary(s))} |" for s in STAGES]
        for stage in filter(self._findings, STAGES):
            lines += ["", f"### {stage.capitalize()}", ""]
            lines += [f"- **{_label(f)}:** {_escaped(f.message)}" for f in self._findings(stage)]
        return "\n".join(lines) + "\n"

    def to_junit(self) -> str:
        """A test case for each stage."""
        statuses = [self.status(stage) for stage in STAGES]
        counts = {
            "tests": str(len(STAGES)),
            "failures": str(statuses.count("failed")),
            "errors": "0",
            "skipped": str(statuses.count("skipped")),
        }
        root = ElementTree.Element("testsuites", counts)
        suite = ElementTree.SubElement(root, "testsuite", counts, name=_one_line(self._title))
        for stage, status in zip(STAGES, statuses, strict=True):
            case = ElementTree.SubElement(suite, "testcase", classname="check-upgrade", name=stage)
            regressions = [_one_line(f.message) for f in self._findings(stage) if f.regression]
            notes = [_one_line(f.message) for f in self._findings(stage) if not f.regression]
            if status == "skipped":
                ElementTree.SubElement(case, "skipped", message=_one_line(self.skipped[stage]))
            elif status == "failed":
                ElementTree.SubElement(case, "failure", message=regressions[0]).text = "\n".join(regressions)
            ElementTree.SubElement(case, "system-out").text = "\n".join([self._summary(stage), *notes])
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=False) + "\n"


def _label(finding: Finding) -> str:
    return "REGRESSION" if finding.regression else "note"


def _one_line(text: str) -> str:
    """Messages quote compilers and generators, whose control characters would spoil a terminal or XML."""
    return "".join(c if c.isprintable() else " " for c in text)


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~])", r"\\\1", _one_line(text))

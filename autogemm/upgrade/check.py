"""The four stages, in order."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from autogemm import device as devices
from autogemm.cache import locks
from autogemm.compiler.backends import package_version
from autogemm.cutlass_bridge import GeneratorError, Installation
from autogemm.device import Device
from autogemm.errors import InputError
from autogemm.families.cutlass import CutlassFamily, rules
from autogemm.report.wording import count
from autogemm.tuning.machines import Machines, Node
from autogemm.tuning.ray import machines_at
from autogemm.upgrade import cases, compare, gather, sides
from autogemm.upgrade.evidence import Evidence
from autogemm.upgrade.gather import Side
from autogemm.upgrade.report import STAGES, Finding, Report

Version = str | os.PathLike[str]

THRESHOLD_PERCENT = 3.0
_RACE_SECONDS = 0.25
_CONFIRMATION_SECONDS = 1.0


def check_upgrade(
    old: Version,
    new: Version,
    *,
    arch: str | None = None,
    compile: bool = True,
    threshold: float = THRESHOLD_PERCENT,
    ray: str | None = None,
    progress: Callable[[str], None] = lambda _: None,
    joined: Callable[[Sequence[Node]], None] = lambda _: None,
) -> Report:
    """What moving from one version of CUTLASS to another breaks, as `autogemm check-upgrade` tells it.

    old, new:  a checkout, an unpacked wheel, a wheel file, a version of nvidia-cutlass to download,
               git+URL@TAG, a snapshot, or "installed".
    arch:      by default that of a snapshot, or else of the GPU, or else sm_90a.
    compile:   False stops after the catalog, in seconds.
    threshold: the slowdown, in percent, that is a regression if it is also past the noise.
    ray:       "auto", "local" or "HOST:PORT", to build and time on a Ray cluster.
    progress:  is told of each long step, and `joined` of a cluster's nodes.

    In a test: `assert report.ok, str(report)`. Raises AutogemmError for input that cannot be used.
    """
    if not (isinstance(threshold, int | float) and 0 <= threshold < math.inf):
        raise InputError(f"threshold must be a percentage of 0 or more, such as 3, not {threshold!r}")
    arch = devices.parse_arch(arch) if arch else None
    with locks.adding():
        found = [sides.resolve(old), sides.resolve(new)]
        snapshots = [side for side in found if isinstance(side, Evidence)]
        arch = _arch(arch, snapshots)
        with machines_at(ray, arch, times=compile) as where:
            joined(where.nodes)
            device = _device(where.targets(arch), snapshots, progress)
            if compile and where.nodes and device.index is None:
                progress(f"Nothing will be run: the Ray cluster has no {device.arch} GPU that can be used")
            both = [_side(each, device) for each in found]
            return _Check(both, device, where, progress).report(compile, threshold / 100)


def _arch(arch: str | None, snapshots: list[Evidence]) -> str | None:
    for snapshot in snapshots:
        if (arch := arch or snapshot.arch) != snapshot.arch:
            raise InputError(f"a snapshot is of {snapshot.arch}, not {arch}; keep one for each architecture")
    return arch


def _device(targets: Sequence[Device], snapshots: list[Evidence], progress: Callable[[str], None]) -> Device:
    """A report is of one model of GPU: that on which a snapshot was timed, or else the first."""
    device = max(targets, key=lambda gpu: any(each.bench == _bench(gpu) for each in snapshots))
    if others := [f"{gpu.name} ({gpu.arch})" for gpu in targets if gpu != device]:
        progress(f"Checking on {device.name}, and not on {', '.join(others)}; --arch chooses")
    if not device.facts.cutlass_generations:
        raise InputError(f"{device.name} is older than sm_75; choose an architecture with --arch")
    return device


def _bench(device: Device) -> str:
    return f"{device.model} with torch {package_version('torch')}"


def _side(found: Installation | Evidence, device: Device) -> Side:
    if isinstance(found, Evidence):
        return Side(found)
    return Side(Evidence(found.identity + found.commit_note, device.arch), CutlassFamily(found))


class _Check:
    """A stage gathers the evidence that no snapshot holds, and compares. It may give a reason to stop."""

    def __init__(
        self, both: Sequence[Side], device: Device, where: Machines, progress: Callable[[str], None]
    ) -> None:
        self._both, self._device, self._where, self._progress = both, device, where, progress
        self._old, self._new = (side.evidence for side in both)
        self._old_family, self._new_family = (side.family for side in both)
        self._live = [side for side in both if side.family]
        self._cases: list[cases.Case] = []
        self._findings: list[Finding] = []
        self._summaries: dict[str, str] = {}

    def report(self, compiles: bool, threshold: float) -> Report:
        obstacle = self._generate() or self._catalog(compiles) or self._build() or self._run(threshold) or ""
        skipped = {stage: obstacle for stage in STAGES if stage not in self._summaries}
        subject = self._old.version, self._new.version, self._new.arch
        learned = None if "catalog" in skipped else self._new
        return Report(*subject, tuple(self._findings), self._summaries, skipped, learned, self._where.nodes)

    def _generate(self) -> str | None:
        self._progress("Running the generators")
        with ThreadPoolExecutor(2) as pool:
            old, new = (pool.submit(gather.enumerate_kernels, side, self._device) for side in self._both)
        try:
            old.result()
        except GeneratorError as error:
            raise InputError(f"the old version cannot serve as a baseline: {error}") from None
        if not self._old.operations:
            raise InputError(
                f"the old version cannot serve as a baseline: it has no kernel for {self._device.arch}, so "
                "nothing would be compared; give a later version, or write the snapshot again"
            )
        try:
            new.result()
        except GeneratorError as error:
            self._summaries["generator"] = f"it fails to {error.step}"
            self._findings.append(Finding("generator", error.step, True, str(error)))
            return "the generator failed"
        summary = "it imports, enumerates and emits" if self._new_family else "as in the snapshot"
        self._summaries["generator"] = summary
        return None

    def _catalog(self, compiles: bool) -> str | None:
        before, now = len(self._old.operations), len(self._new.operations)
        self._summaries["catalog"] = f"{count(before, 'kernel')} before, and {now:,} now"
        self._findings += compare.catalogs(self._old, self._new)
        return None if compiles else "compiling was turned off"

    def _build(self) -> str | None:
        if not self._new_family and not self._new.builds:
            return "the snapshot holds no builds"
        stored = cases.relied_on(self._device) if self._live else []
        if family := self._old_family or self._new_family:
            self._cases = list(dict.fromkeys([*self._sample(family), *stored]))
            labels = {case.candidate.kernel: str(case) for case in self._cases}
            self._progress(
                f"Building {count(len(labels), 'kernel')} with {count(len(self._live), 'version')}"
            )
            gather.build(self._live, labels, self._device, self._where)
        built, relied_on = len(self._new.builds), len({case.candidate.kernel for case in stored})
        self._summaries["build"] = f"{count(built, 'kernel')}, {relied_on} of them from stored results"
        self._findings += compare.builds(self._old, self._new)
        return None

    def _sample(self, family: CutlassFamily) -> list[cases.Case]:
        """A kernel that the search itself leaves out with the new version cannot break it."""
        offered = cases.search_space(family, self._device)
        new = (self._new_family or family).installation
        withdrawn = {case for case in offered if not rules.is_accepted(case.spec, new)}
        if names := tuple(sorted(map(str, withdrawn))):
            message = f"the search leaves out kernels that the new version refuses, such as {names[0]}"
            self._findings.append(Finding("build", "withdrawn", False, message, names))
        return cases.sample([case for case in offered if case not in withdrawn], self._device)

    def _run(self, threshold: float) -> str | None:
        if not self._new_family and not self._new.runs:
            return "the snapshot holds no runs"
        if self._live and self._device.index is None:
            return f"there is no {self._device.arch} GPU"
        if self._live:
            self._time(threshold)
        if not self._new.runs:
            return "no kernel compiled"
        self._summaries["run"] = f"{count(len(self._new.runs), 'problem')} on {self._new.bench}"
        self._findings += compare.runs(self._old, self._new, threshold)
        return None

    def _time(self, threshold: float) -> None:
        self._progress(f"Running {count(len(self._cases), 'problem')} on {self._device.name}")
        for side in self._live:
            side.evidence.bench = _bench(self._device)
        # A machine's other GPUs may be someone else's; a cluster's are ours.
        cards = self._where.cards(self._device) if self._where.nodes else [self._device]
        cards = gather.run_all(self._live, self._cases, self._where, cards, _RACE_SECONDS)
        # A card's clock wanders, so a slowdown has to show twice. A disturbance may have passed.
        findings = compare.runs(self._old, self._new, threshold)
        suspects = {finding.kernels[0] for finding in findings if finding.kind in ("slower", "noisy")}
        again = [case for case in self._cases if str(case) in suspects]
        gather.run_all(self._live, again, self._where, cards, _CONFIRMATION_SECONDS)

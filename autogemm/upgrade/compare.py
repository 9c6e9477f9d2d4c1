"""What differs between the evidence of two versions, and which differences are regressions."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from autogemm.cutlass_bridge import Operation
from autogemm.report.wording import count
from autogemm.upgrade.evidence import Build, Evidence, Run
from autogemm.upgrade.report import Finding

# Losing some kernels of such a group is a change. Losing all of them is a regression.
_GROUPS: tuple[Callable[[Operation], str], ...] = (
    lambda op: f"{op.a} x {op.b} with layout {op.layout} ({op.kind})",
    lambda op: f"the schedule {op.schedule}" + (" with Stream-K" if op.stream_k else ""),
)

# On a GPU that others use, a sample either meets their time slice or does not. A median then lands on
# either side, and can pass the noise by chance.
_DISTURBED, _BEYOND_DOUBT = 0.25, 4


def catalogs(old: Evidence, new: Evidence) -> Iterator[Finding]:
    before, after = ({op._replace(name=""): op.name for op in side.operations} for side in (old, new))
    for group in _GROUPS:
        remaining, lost = set(map(group, after)), defaultdict(list)
        for operation, name in before.items():
            if group(operation) not in remaining:
                lost[group(operation)].append(name)
        for what, names in sorted(lost.items()):
            message = f"{what} had {count(len(names), 'kernel')}, and now has none"
            yield Finding("catalog", "lost", True, message, tuple(sorted(names)))
    for dtype, number in old.tunable.items():
        if number and new.tunable.get(dtype) == 0:  # a snapshot may not have asked
            message = f"the tuner found {count(number, 'kernel')} for {dtype}, and now finds none"
            yield Finding("catalog", "lost", True, message)
    changes = {
        "removed": [name for op, name in before.items() if op not in after],
        "added": [name for op, name in after.items() if op not in before],
        "renamed": [f"{name} -> {after[op]}" for op, name in before.items() if after.get(op, name) != name],
    }
    for kind, names in changes.items():
        if names:
            message = f"{count(len(names), 'kernel')} {kind}, such as {min(names)}"
            yield Finding("catalog", kind, False, message, tuple(sorted(names)))


def builds(old: Evidence, new: Evidence) -> Iterator[Finding]:
    """Kernels that changed in the very same way share a finding: one broken header fails them all."""
    if old.nvcc and new.nvcc and old.nvcc != new.nvcc:
        message = f"nvcc changed too, from {old.nvcc} to {new.nvcc}, and may be the cause of what follows"
        yield Finding("build", "toolchain", False, message)
    changed = defaultdict(list)
    for symbol, build in new.builds.items():
        for change in _build_changes(old.builds.get(symbol), build):
            changed[change].append(build.label)
    for change, names in changed.items():
        subject = names[0] + (f" and {count(len(names) - 1, 'other')}" if len(names) > 1 else "")
        yield replace(change, message=f"{subject}: {change.message}", kernels=tuple(names))
    if _fails_in_both(old.builds, new.builds):
        cause = "no kernel compiles with either version" if new.builds else "the search offers no kernel"
        yield Finding("build", "empty", True, f"nothing was compared: {cause} for {new.arch}")


def _fails_in_both(old: Mapping[str, Build | Run], new: Mapping[str, Build | Run]) -> bool:
    """Of everything. Each such fault alone is only a note, and notes alone would pass."""
    return all(outcome.error and key in old and old[key].error for key, outcome in new.items())


def _build_changes(old: Build | None, new: Build) -> Iterator[Finding]:
    if new.error:
        is_new = old is None or not old.error
        text = "does not compile" if is_new else "compiles in neither"
        yield Finding("build", "compile", is_new, f"{text}: {new.error}")
    elif old is None:
        yield Finding("build", "baseline", False, "compiles, but has no earlier build to be compared with")
    elif old.error:
        yield Finding("build", "compile", False, "compiles now, and did not before")
    else:
        if new.spill_bytes != old.spill_bytes:
            text = f"spills went from {old.spill_bytes} to {new.spill_bytes} bytes"
            yield Finding("build", "spills", new.spill_bytes > old.spill_bytes, text)
        for warning in sorted(set(new.warnings) - set(old.warnings)):
            yield Finding("build", "warning", True, f"ptxas now warns: {warning}")
        if new.registers != old.registers:
            yield Finding(
                "build", "registers", False, f"registers went from {old.registers} to {new.registers}"
            )
        if new.shared_bytes != old.shared_bytes:
            text = f"shared memory went from {old.shared_bytes:,} to {new.shared_bytes:,} bytes"
            yield Finding("build", "shared_memory", False, text)


def runs(old: Evidence, new: Evidence, threshold: float) -> Iterator[Finding]:
    """`threshold` is a share, such as 0.03."""
    is_comparable = old.bench == new.bench
    if not is_comparable:
        have = f"ran on {old.bench}, not {new.bench}" if old.bench else "has no timings"
        yield Finding("run", "baseline", False, f"only correctness was checked: the old version {have}")
    for key, run in new.runs.items():
        if change := _run_change(old.runs.get(key), run, threshold, is_comparable):
            yield replace(change, message=f"{run.label}: {change.message}", kernels=(run.label,))
    if _fails_in_both(old.runs, new.runs):
        yield Finding("run", "empty", True, "nothing was compared: no kernel runs right with either version")


def _run_change(old: Run | None, new: Run, threshold: float, is_comparable: bool) -> Finding | None:
    if new.error:
        is_new = old is None or not old.error
        kind = "wrong" if new.error.startswith("wrong") else "failure"
        return Finding("run", kind, is_new, new.error if is_new else f"fails in both: {new.error}")
    if old and old.error:
        return Finding("run", "failure", False, f"is right now, and before was {old.error}")
    if not (is_comparable and old and all((old.time_us, old.torch_us, new.time_us, new.torch_us))):
        return None
    slowdown = (new.time_us / new.torch_us) / (old.time_us / old.torch_us) - 1
    in_one_race = old.torch_us == new.torch_us
    noise = old.noise + new.noise + (0 if in_one_race else old.torch_noise + new.torch_noise)
    if noise > _DISTURBED and abs(slowdown) < _BEYOND_DOUBT * noise:
        text = f"not compared, since the noise is {noise:.0%}; is the GPU in use?"
        return Finding("run", "noisy", False, text)
    if abs(slowdown) <= max(threshold, noise):
        return None
    kind = "slower" if slowdown > 0 else "faster"
    times = f"{old.time_us:.1f} to {new.time_us:.1f} µs" + ("" if in_one_race else ", judged against torch")
    return Finding("run", kind, slowdown > 0, f"{abs(slowdown):.1%} {kind} ({times}; noise {noise:.1%})")

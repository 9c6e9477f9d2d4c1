"""check-upgrade, on real wheels and on copies with planted faults. Its last stage runs on a stand-in."""

import contextlib
import json
import zipfile
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from command_line import python
from cutlass_copies import BUILT_ONCE, planted_copy, relabelled_copy, release

import autogemm
from autogemm import Problem, cli, device
from autogemm.cache import store
from autogemm.cache.results import Result, Trial
from autogemm.errors import InputError, ToolchainError
from autogemm.families.cutlass import CutlassFamily
from autogemm.kernel import Failure
from autogemm.tuning import client
from autogemm.upgrade import cases, check_upgrade, gather
from autogemm.upgrade.evidence import Build, Evidence

HOPPER = device.REFERENCE["sm_90a"]
WORKHORSE = cases.Workhorse(BUILT_ONCE, ("pingpong",), (64, 16))
SM90 = "def GenerateSM90(manifest, cuda_version):\n"


def quick(old, new):
    return check_upgrade(old, new, arch="sm_90a", compile=False)


def command(capsys, *words):
    status = cli.main(["check-upgrade", *map(str, words)])
    return status, *capsys.readouterr()


def sample_only(monkeypatch, workhorse):
    for name, value in {"WORKHORSES": (workhorse,), "OTHER_PROBLEMS": (), "MAIN_LOOPS": ()}.items():
        monkeypatch.setattr(cases, name, value)


def kinds(findings):
    return sorted(finding.kind for finding in findings)


def test_a_version_passes_against_itself():
    report = autogemm.check_upgrade("installed", "installed", arch="sm_90a", compile=False)
    assert report.ok
    assert report.findings == ()
    assert set(report.skipped) == {"build", "run"}


def test_a_renaming_between_real_wheels_is_no_regression():
    report = quick(release("3.8.0"), release("4.2.0"))
    assert report.ok, str(report)
    changed = {finding.kind: len(finding.kernels) for finding in report.findings}
    assert changed == {"renamed": 4124, "removed": 688, "added": 1700}


@pytest.mark.parametrize(
    ("step", "edit", "words"),
    [
        ("import", ("library.py", "import re", "import no_such"), "ModuleNotFoundError"),
        ("import", ("manifest.py", "class Manifest:", "class Manifest"), "SyntaxError"),
        ("enumerate", ("generator.py", SM90, SM90 + "  raise KeyError('planted')\n"), "KeyError: 'planted'"),
        ("emit", ("gemm_operation.py", "self.instance_emitter[", "self.gone["), "AttributeError"),
    ],
)
def test_a_broken_generator_is_named(tmp_path, step, edit, words):
    report = quick("installed", planted_copy(tmp_path, edit))
    (finding,) = report.regressions
    assert (finding.stage, finding.kind) == ("generator", step)
    assert words in finding.message
    assert f"({edit[0]}:" in finding.message
    assert set(report.skipped) == {"catalog", "build", "run"}


def test_a_dropped_family_is_named_in_every_format(tmp_path, capsys):
    definition = "def GenerateSM90_TensorOp_int8_WGMMA_gemm(manifest, cuda_version):\n"
    copy = planted_copy(tmp_path / "new", ("generator.py", definition, definition + "  return\n"))
    files = "--junit", tmp_path / "r.xml", "--markdown", tmp_path / "r.md"
    status, out, _ = command(capsys, "installed", copy, "--arch=sm_90a", "--no-compile", "--json", *files)
    report = json.loads(out)
    assert (status, report["ok"]) == (1, False)
    assert any("for int8, and now finds none" in f["message"] and f["regression"] for f in report["findings"])
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == ("1", "2")
    assert "int8" in suite.find("testcase[@name='catalog']/failure").text
    assert "| catalog | failed |" in (tmp_path / "r.md").read_text()


def test_the_tuner_misses_a_function_that_was_renamed(tmp_path):
    """CUTLASS's own library is as before."""
    function = "GenerateSM90_TensorOp_fp8_WGMMA_gemm_with_blockwise"
    report = quick("installed", planted_copy(tmp_path, ("generator.py", function, f"{function}_scales")))
    (finding,) = report.findings
    assert finding.regression
    assert finding.message.endswith("for block scales, and now finds none")


def test_a_layout_that_loses_all_its_kernels_is_a_regression(tmp_path):
    append = "    if self.filter(operation):"
    drop = "    if operation.A.layout.name != 'ColumnMajor' and self.filter(operation):"
    report = quick("installed", planted_copy(tmp_path, ("manifest.py", append, drop)))
    assert any(f.message.startswith("bf16 x bf16 with layout cr ") for f in report.regressions), str(report)


def test_a_snapshot_stands_in_for_its_version(tmp_path, capsys):
    snapshot = tmp_path / "baseline.json"
    words = "installed", "installed", "--arch=sm_80", "--no-compile", "--save-snapshot", snapshot
    assert command(capsys, *words)[0] == 0
    for pair in ((snapshot, "installed"), ("installed", snapshot), (snapshot, snapshot)):
        report = check_upgrade(*pair, compile=False)
        assert (report.arch, report.findings) == ("sm_80", ())
        assert report.to_snapshot() == snapshot.read_text()
    status, _, err = command(capsys, snapshot, "installed", "--arch=sm_90a")
    assert (status, "is of sm_80, not sm_90a" in err) == (2, True)


@pytest.mark.parametrize("arch", ["sm_87", "sm_103a", "sm_120a", "sm_130a"])
def test_a_gpu_with_no_typical_card_has_kernels_and_reads_its_snapshot(tmp_path, monkeypatch, arch):
    monkeypatch.setattr(device, "gpus", lambda: (replace(device.REFERENCE["sm_89"], arch=arch, index=0),))
    first = check_upgrade("installed", "installed", compile=False)
    assert len(first.evidence.operations) > 1000
    (tmp_path / "old.json").write_text(first.to_snapshot())
    assert check_upgrade(tmp_path / "old.json", "installed", compile=False) == first
    monkeypatch.setattr(device, "gpus", tuple)  # as on a runner with no GPU
    if arch == "sm_130a":
        with pytest.raises(InputError, match="arch must be one of"):
            check_upgrade(tmp_path / "old.json", "installed", compile=False)
    else:
        assert check_upgrade(tmp_path / "old.json", "installed", compile=False) == first


def test_a_baseline_with_no_kernels_is_refused(tmp_path, capsys):
    (tmp_path / "old.json").write_text(Evidence("4.2.0", "sm_120a").to_text())
    status, out, err = command(capsys, tmp_path / "old.json", "installed", "--no-compile")
    assert (status, out) == (2, "")
    assert "it has no kernel for sm_120a" in err
    hollow = planted_copy(tmp_path / "hollow", ("generator.py", SM90, SM90 + "  return\n"))
    with pytest.raises(InputError, match="nothing would be compared"):
        quick(hollow, hollow)


@pytest.fixture
def bad_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.whl").write_bytes(b"PK\x03\x04")
    head = {"kind": "autogemm-cutlass-snapshot", "format": 1}
    (tmp_path / "damaged.json").write_text(json.dumps(head))
    (tmp_path / "later.json").write_text(json.dumps({**head, "format": 99}))
    for name, member in (
        ("other.whl", "other/__init__.py"),
        ("slip.whl", "cutlass_library/source/include/../x"),
    ):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "")
    planted_copy(tmp_path / "broken", ("library.py", "import re", "import no_such"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("missing installed", "missing does not exist"),
        ("installed empty", "neither a checkout"),
        ("notes.txt installed", "neither a wheel nor a whole snapshot"),
        ("damaged.json installed", "is damaged"),
        ("later.json installed", "has format 99"),
        ("cut.whl installed", "not a whole wheel"),
        ("other.whl installed", "holds no cutlass_library"),
        ("slip.whl installed", "points outside"),
        ("0.0.1 installed", "cannot download nvidia-cutlass 0.0.1"),
        ("broken installed", "cannot serve as a baseline"),
        ("installed installed --threshold=nan", "threshold must be"),
        ("installed installed --arch=sm_70", "arch must be"),
        ("installed installed --junit=nowhere/r.xml", "its folder does not exist"),
    ],
)
def test_unusable_input_exits_with_2(bad_inputs, capsys, words, cause):
    status, out, err = command(capsys, *words.split(), "--no-compile")
    assert (status, out) == (2, "")
    assert cause in err.splitlines()[-1]


@pytest.mark.slow
def test_real_wheels_build(monkeypatch):
    sample_only(monkeypatch, WORKHORSE)
    report = check_upgrade(release("3.8.0"), release("4.2.0"), arch="sm_90a")
    assert report.ok, str(report)
    assert "compile" not in kinds(report.findings), str(report)
    (build,) = report.evidence.builds.values()
    assert build.registers > 0
    assert build.shared_bytes > 200_000
    if device.target("sm_90a").index is None:
        assert "did not run: there is no sm_90a GPU" in str(report)


@pytest.mark.slow
def test_a_header_that_does_not_compile_is_named(monkeypatch, tmp_path):
    sample_only(monkeypatch, WORKHORSE)
    copy = planted_copy(tmp_path, ("cute/config.hpp", "#pragma once", '#pragma once\n#include "planted.h"'))
    (finding,) = check_upgrade("installed", copy, arch="sm_90a").regressions
    assert (finding.stage, finding.kind) == ("build", "compile")
    assert "config.hpp" in finding.message
    assert "planted.h: No such file" in finding.message


class Bench:
    """Stands in for nvcc and the GPU. The first version to be built is the old one, unless it is alone."""

    def __init__(self):
        self.build = Build("", registers=168, shared_bytes=1000)
        self.failure, self.times, self.noise, self.clock = None, [100.0], 0.002, 1.0

    def compile(self, sides, labels, *_):
        for side in sides:
            is_new = side is sides[-1]
            for kernel, label in labels.items():
                side.evidence.builds[kernel.symbol] = replace(
                    self.build if is_new else Bench().build, label=label
                )
                side.binaries[kernel] = "new" if is_new else "old"

    def trial(self, _problem, trial):
        return replace(trial, failure=self.failure if trial.binary == "new" else None)

    def race(self, _problem, trials, _seconds):
        new = self.times.pop(0) if len(self.times) > 1 else self.times[0]
        times = {"old": 100.0, "new": new, None: 90.0}
        return [replace(t, time_us=times[t.binary] * self.clock, noise=self.noise) for t in trials]

    def check(self, old="installed", **options):
        return check_upgrade(old, "installed", **options)


@pytest.fixture
def bench(monkeypatch):
    bench = Bench()
    sample_only(monkeypatch, cases.WORKHORSES[0])
    monkeypatch.setattr(store, "everything", list)
    monkeypatch.setattr(device, "gpus", lambda: (replace(HOPPER, index=0),))
    monkeypatch.setattr(gather, "build", bench.compile)
    monkeypatch.setattr(client, "borrow", lambda *_: contextlib.nullcontext(bench))
    return bench


@pytest.mark.parametrize(
    ("change", "regressions", "notes"),
    [
        ({"spill_bytes": 24}, ["spills"], []),
        ({"warnings": ("wgmma.mma_async instructions are serialized",)}, ["warning"], []),
        ({"registers": 200, "shared_bytes": 2000}, [], ["registers", "shared_memory"]),
    ],
)
def test_what_ptxas_says_is_compared(bench, change, regressions, notes):
    bench.build = replace(bench.build, **change)
    report = bench.check()
    assert kinds(report.regressions) == regressions
    assert kinds(report.findings) == regressions + notes


@pytest.mark.parametrize(
    ("times", "noise", "options", "found"),
    [
        ([110.0], 0.002, {}, ["slower"]),
        ([102.0], 0.002, {}, []),
        ([102.0], 0.002, {"threshold": 1}, ["slower"]),
        ([110.0], 0.06, {}, []),
        ([110.0, 100.0], 0.002, {}, []),
        ([80.0], 0.002, {}, ["faster"]),
        ([301.0], 0.92, {}, ["noisy"]),
        ([100.0], 0.2, {}, ["noisy"]),
        ([301.0], 0.2, {}, ["slower"]),
    ],
)
def test_a_slowdown_must_pass_the_threshold_and_the_noise_twice(bench, times, noise, options, found):
    bench.times, bench.noise = times, noise
    report = bench.check(**options)
    assert kinds(report.findings) == found
    assert bool(report) == (found != ["slower"])


def test_a_wrong_result_is_a_regression_and_lack_of_memory_is_no_verdict(bench):
    bench.failure = Failure("wrong", "3 elements are wrong")
    (finding,) = bench.check().regressions
    assert (finding.stage, finding.kind) == ("run", "wrong")
    assert "128x256x64 cooperative" in finding.message
    bench.failure = Failure("resources", "out of memory")
    with pytest.raises(ToolchainError, match="could not finish"):
        bench.check()


def test_a_race_that_fails_is_laid_on_the_version_that_fails_alone(bench):
    def failing(is_at_fault):
        return lambda _, trials, seconds=0: Failure("crash", "SIGSEGV") if is_at_fault(trials) else trials

    bench.race = failing(lambda trials: any(trial.binary == "new" for trial in trials))
    (finding,) = bench.check().findings
    assert finding.regression and finding.message.endswith("crash: SIGSEGV")
    bench.race = failing(lambda trials: len(trials) > 1)
    with pytest.raises(ToolchainError, match="could not be timed: SIGSEGV"):
        bench.check()


def test_a_check_in_which_nothing_compiles_fails(bench, tmp_path, capsys):
    bench.build = replace(bench.build, error="unsupported gpu architecture")
    (tmp_path / "old.json").write_text(bench.check().to_snapshot())
    status, out, _ = command(capsys, tmp_path / "old.json", "installed")
    assert status == 1
    assert "nothing was compared: no kernel compiles with either version" in out


def test_a_check_in_which_nothing_runs_fails(bench, tmp_path):
    bench.failure = Failure("wrong", "3 elements are wrong")
    (tmp_path / "old.json").write_text(bench.check().to_snapshot())
    report = bench.check(tmp_path / "old.json")
    assert [(f.stage, f.kind) for f in report.regressions] == [("run", "empty")]


def test_a_check_with_nothing_to_build_fails(bench, monkeypatch):
    monkeypatch.setattr(cases, "WORKHORSES", ())
    assert [(f.stage, f.kind) for f in bench.check().regressions] == [("build", "empty")]


@pytest.mark.parametrize(("minor", "rows", "notes"), [(2, {"64", "128"}, []), (3, {"128"}, ["withdrawn"])])
def test_the_sample_leaves_out_what_the_search_does_with_the_new_version(
    bench, monkeypatch, tmp_path, minor, rows, notes
):
    monkeypatch.setattr(cases, "OTHER_PROBLEMS", (Problem(256, 512, 512, dtype="e4m3", scaling="block"),))
    monkeypatch.setattr(cases, "MAIN_LOOPS", ("block-scaled",))
    report = check_upgrade(relabelled_copy(tmp_path / "old", 2), relabelled_copy(tmp_path / "new", minor))
    assert (report.ok, kinds(report.findings)) == (True, notes)
    labels = [build.label for build in report.evidence.builds.values()]
    assert {label.partition("x")[0] for label in labels if "block" in label} == rows


def test_a_download_leaves_setuptools_working_for_inductor():
    script = "from autogemm import cli; cli.main(['check-upgrade', '0.0.1', 'installed']); import setuptools"
    ran = python("-c", script, PIP_NO_INDEX=1)
    assert ran.status == 0 and "cannot download" in ran.err, ran


def test_a_snapshot_is_timed_against_torch(bench, tmp_path):
    (tmp_path / "old.json").write_text(bench.check().to_snapshot())
    bench.clock = 1.2  # a slower day for every kernel
    assert bench.check(tmp_path / "old.json").findings == ()
    bench.times, bench.build = [110.0], replace(bench.build, spill_bytes=8)
    report = bench.check(tmp_path / "old.json")
    assert kinds(report.regressions) == ["slower", "spills"]
    (tmp_path / "new.json").write_text(report.to_snapshot())
    assert check_upgrade(tmp_path / "old.json", tmp_path / "new.json").findings == report.findings


def test_the_winners_of_stored_results_are_checked(bench, monkeypatch):
    problem = Problem(48, 1024, 2048, dtype="fp16")
    winner = Trial(next(CutlassFamily().candidates(problem, HOPPER)), "key", 5.0)
    results = [Result(problem, HOPPER.name, arch, (winner,)) for arch in ("sm_90a", "sm_80")]
    monkeypatch.setattr(store, "everything", lambda: [(HOPPER.model, result) for result in results])
    bench.times = [120.0]
    report = bench.check()
    assert "2 kernels, 1 of them from stored results" in str(report)
    assert any(f"{winner.candidate} for {problem}" in f.message for f in report.regressions)

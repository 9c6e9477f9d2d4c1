"""GPUs that are not here: what they are offered, and that it compiles for them."""

import json
from dataclasses import replace

import check_gpu
import pytest
import spills

from autogemm import Problem, device, families
from autogemm.compiler.builder import Builder
from autogemm.device.arch import ARCHS

FUTURE = replace(device.REFERENCE["sm_120a"], name="NVIDIA X1", arch="sm_190a", index=0)


def build(problem, gpu):
    (kernel,) = spills.best_ranked("triton", problem, gpu)
    with Builder(gpu) as builder:
        return builder.submit([families.registry()["triton"].source(kernel)])[0].result()


@pytest.mark.parametrize(
    ("arch", "sort", "m"),
    [
        ("sm_75", "fp16", 4096),
        ("sm_80", "gelu", 4096),
        ("sm_86", "int4", 16),
        ("sm_87", "along-k", 4096),
        ("sm_89", "fp8-block", 16),
        ("sm_100a", "gated", 4096),
        ("sm_103a", "int8", 4096),
        ("sm_110a", "nvfp4", 16),
        ("sm_120a", "routed", 16),
        ("sm_121a", "grouped-fp8", 4096),
    ],
)
def test_the_best_ranked_portable_kernel_fits_and_does_not_spill(arch, sort, m):
    gpu = device.target(arch)
    built = build(Problem(m, 4096, 4096, **spills.SORTS[sort]), gpu)
    assert spills.fault(built, gpu) is None
    assert built.resources.registers > 0


@pytest.mark.parametrize("arch", ARCHS)
def test_every_architecture_has_a_canonical_kernel_of_one_family(arch):
    problem, gpu = Problem(8, 64, 64, dtype="fp16", batch_invariant=True), device.target(arch)
    offered = [c for family in families.select().values() for c in family.offers(problem, gpu)]
    canonical = [candidate.kernel.family for candidate in offered if candidate.is_canonical]
    assert canonical == ["hopper" if arch == "sm_90a" else "triton"]


def test_a_newer_gpu_gets_one_notice(monkeypatch, caplog):
    monkeypatch.setattr(
        device, "find_gpus", lambda: (FUTURE, replace(FUTURE, index=1), device.REFERENCE["sm_89"])
    )
    device.gpus.__wrapped__()
    (notice,) = caplog.messages
    assert "does not know NVIDIA X1 (sm_190a)" in notice and "sm_89" in notice


def test_a_gpu_that_no_compiler_knows_gets_ptx_for_its_driver():
    binary = build(Problem(16, 512, 4096), FUTURE)
    code, second = binary.path.read_bytes(), binary.launch["helpers"]["reduce"]["offset"]
    for ptx, name in ((code[:second], binary.symbol), (code[second:], f"{binary.symbol}_reduce")):
        assert b".target sm_89" in ptx and f".entry {name}(".encode() in ptx and ptx.index(0) == len(ptx) - 1


def test_an_owners_check_leaves_out_fp8_where_there_is_none():
    with_fp8, without = (dict(check_gpu.steps(device.target(arch), "quick")) for arch in ("sm_89", "sm_80"))
    assert {"differential tests", "benchmarks/portable.csv int4"} <= set(without) < set(with_fp8)
    assert all("fp8" in name for name in set(with_fp8) - set(without))


def test_an_owners_check_goes_on_after_a_failure_and_records_it(monkeypatch, tmp_path):
    planted = {"first": ["-c", "raise SystemExit('no kernel')"], "second": ["-c", "print('fine')"]}
    monkeypatch.setattr(check_gpu, "steps", lambda *_: planted.items())
    assert not check_gpu.check(FUTURE, "quick", tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text())["steps"] == {
        "first": {"passed": False, "output": "no kernel\n"},
        "second": {"passed": True, "output": "fine\n"},
    }

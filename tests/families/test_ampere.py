"""The ampere family, as far as nvcc can judge it. tests/gpu/test_differential.py runs its kernels."""

import ctypes
import json
from dataclasses import replace
from pathlib import Path

import pytest
import spills

from autogemm import Problem, device, families
from autogemm.compiler.builder import Builder
from autogemm.device.arch import ARCHS
from autogemm.families.ampere import AmpereFamily
from autogemm.kernel import ABI_VERSION, Kernel
from autogemm.problem.formats import Format
from autogemm.runtime import abi

FAMILY, A100 = AmpereFamily(), device.REFERENCE["sm_80"]


def layer(m=16, **fields):
    return Problem(m, 4096, 4096, **fields)


def kernels(problem, gpu=A100):
    return {candidate.kernel.name: candidate.kernel for candidate in FAMILY.offers(problem, gpu)}


def build(source, gpu):
    with Builder(gpu) as builder:
        return builder.submit([source])[0].result()


@pytest.mark.parametrize(
    ("arch", "problem"),
    [
        ("sm_80", layer(64, weights="int4", group_size=32, zero_points=True)),
        ("sm_86", layer(64, dtype="fp16", layout="rrr", epilogue="gelu(acc + row0), acc + full1")),
        ("sm_89", layer(weights="nvfp4", op="gated_linear")),
        ("sm_90a", layer(weights="e4m3", parts=(2048, 1024, 1024), epilogue="bias")),
        ("sm_100a", layer(op="grouped_mm", batch=8, weights="int4_affine", group_size=32)),
        ("sm_120a", layer(op="grouped_mm", batch=8, top=2, epilogue="silu(acc) * up")),
    ],
    ids=str,
)
def test_the_best_ranked_kernel_builds_with_no_spill(arch, problem):
    gpu = device.REFERENCE[arch]
    (kernel,) = spills.best_ranked("ampere", problem, gpu)
    built = build(FAMILY.source(kernel), gpu)
    assert spills.fault(built, gpu) is None
    assert built.resources.registers > 0 and not built.resources.warnings


def test_before_hopper_it_asks_for_no_cluster_and_counts_its_workspace():
    source = FAMILY.source(kernels(layer())["skinny_16x64x128_w2x2_s4"])
    runtime = Path(__file__).with_name("counting_runtime.h").read_text()
    runtime += "#define cudaDeviceGetAttribute(value, ...) (*(value) = 108, cudaSuccess)\n"
    built = build(replace(source, preamble=runtime + source.preamble), A100)

    def prepare(splits, k=4096):
        plan = abi.Plan(ABI_VERSION, 16, 4096, k, 1, (4096,), splits, 1)
        plan.a, plan.b[0], plan.out[0] = (0, 4096, 1), (0, 1, 4096), (0, 4096, 1)
        status = ctypes.CDLL(str(built.path))[f"{built.symbol}_prepare"](ctypes.byref(plan), bytes(256))
        return status or (plan.blocks, plan.workspace_bytes)

    assert prepare(1) == (108, 0)
    assert prepare(3) == (108, 3 * 16 * 4096 * 4 + 4096 // 64 * 8)  # sums, and a counter for each tile
    assert prepare(1, k=4095) == (108, (16 + 4096) * 4096 * 2)  # both are repacked, to end in zeros
    assert [prepare(0), prepare(9), prepare(3, k=256)] == [abi.UNSUPPORTED] * 3


@pytest.mark.parametrize("arch", [name for name in ARCHS if name != "sm_75"])
def test_each_architecture_has_a_kernel_for_every_format(arch):
    experts = {"op": "grouped_mm", "batch": 8, "top": 2, "epilogue": "silu(acc + row0) * (up + row1)"}
    for name, each in Format.known.items():
        smallest = min(size for size in each.groups if size > 0)
        assert kernels(layer(weights=name, group_size=smallest, **experts), device.REFERENCE[arch]), name


@pytest.mark.parametrize(
    ("problem", "arch"),
    [
        (layer(), "sm_75"),
        (layer(129), "sm_80"),
        (layer(layout="rcc"), "sm_80"),
        (layer(dtype="tf32"), "sm_80"),
        (layer(norm="rms"), "sm_80"),
        (layer(batch_invariant=True), "sm_80"),
    ],
    ids=str,
)
def test_it_offers_nothing_for_what_it_cannot_do_or_gain_on(problem, arch):
    assert not kernels(problem, device.REFERENCE[arch])


def test_rows_count_for_each_expert():
    assert kernels(layer(1000, op="grouped_mm", batch=64, top=8))


def test_no_warp_straddles_two_parts():
    offered = kernels(Problem(16, 1096, 512, parts=(768, 48, 280))).values()
    assert {kernel.config["tile"]["columns"] for kernel in offered} == {16}


def test_names_tell_kernels_apart_and_a_stored_config_renders_the_same_source():
    problem = layer(weights="int4", epilogue="bias")
    assert len(kernels(problem)) == len({candidate.kernel for candidate in FAMILY.offers(problem, A100)})
    kernel = next(iter(kernels(problem).values()))
    stored = Kernel(kernel.family, kernel.name, json.loads(json.dumps(kernel.config)))
    assert FAMILY.source(stored) == FAMILY.source(kernel)


def test_on_hopper_a_search_takes_it_only_by_name(monkeypatch):
    hopper = device.REFERENCE["sm_90a"]
    assert set(families.to_search(A100)) - set(families.to_search(hopper)) == {"ampere"}
    assert list(families.to_search(hopper, "hopper,ampere")) == ["hopper", "ampere"]
    monkeypatch.setenv("AUTOGEMM_FAMILIES", "ampere")
    assert list(families.to_search(hopper)) == ["ampere"]

"""The kernels that check-upgrade builds, held against a sweep of what the search offers."""

import functools
import itertools

import pytest

from autogemm import Problem, device
from autogemm.families.cutlass import CutlassFamily
from autogemm.families.cutlass.spec import Spec
from autogemm.upgrade import cases

FAMILY = CutlassFamily()
ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a"]
SHAPES = [(3, 1024, 4096), (48, 512, 8192), (200, 4096, 1024), (3072, 3072, 4096), (1024, 1022, 1028)]
OPTIONS = [
    *({"layout": layout} for layout in ("rcr", "rrr", "crr", "ccc")),
    {"dtype": "fp16", "out_dtype": "fp32", "epilogue": "s0 * acc * one0 + full1 * col2 + row3"},
    {"dtype": "tf32"},
    {"dtype": "tf32", "layout": "rrr"},
    {"dtype": "int8"},
    *({"dtype": "e4m3", "scaling": scaling} for scaling in ("tensor", "row", "block")),
    {"dtype": "e5m2", "b_dtype": "e4m3", "fast_accum": True},
    {"dtype": "e4m3", "b_dtype": "e5m2"},
    {"op": "grouped_mm", "batch": 4},
    {"op": "grouped_mm", "batch": 4, "dtype": "e4m3", "scaling": "block"},
    {"dtype": "e4m3", "scaling": "mxfp8"},
    *({"dtype": "e2m1", "scaling": scaling} for scaling in ("mxfp4", "nvfp4", "nvfp4_global")),
]


@functools.cache
def sample(arch):
    gpu = device.target(arch)
    return cases.sample(cases.search_space(FAMILY, gpu), gpu)


def choices(problem, kernel):
    """Read from the stored config, and not through the sample's own idea of a feature."""
    spec = Spec.from_config(kernel.config)
    sort = spec.is_3x and (problem.op, problem.scaling == "block", spec.is_microscaled)
    for name in ("schedule", "cluster", "stream_k", "swapped"):
        yield sort, name, getattr(spec, name)
    yield sort, "rows", spec.tile[0]
    for name in ("dtype", "b_dtype", "out_dtype", "scaling", "generation", "has_rare_width"):
        yield spec.is_3x, name, getattr(spec, name)
    yield spec.is_3x, "narrowest", spec.tile[1] == 8
    yield from ((spec.is_3x, "layout", pair) for pair in enumerate(spec.layout))
    yield from ((spec.is_3x, "input", node.kind) for node in problem.scaled_expression.inputs)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_sample_has_every_choice_of_the_search_in_few_kernels(arch):
    problems = [Problem(*shape, **options) for shape, options in itertools.product(SHAPES, OPTIONS)]
    kernels = {c.kernel: p for p in problems for c in FAMILY.offers(p, device.target(arch))}
    offered = {choice for kernel, problem in kernels.items() for choice in choices(problem, kernel)}
    sampled = {choice for case in sample(arch) for choice in choices(case.problem, case.candidate.kernel)}
    assert len(offered) > 25
    assert offered - sampled == set()
    assert len(sample(arch)) <= 35


def test_the_sample_keeps_the_kernels_that_the_first_snapshots_hold():
    keys = (
        "6eb07f6a b242245a 2f75d55c 9e004821 a663b1b6 d92c0482 f3ab7c48 60cc6c5c 091e199b 548a1022 7cdc7256"
    )
    assert " ".join(case.key[:8] for case in sample("sm_90a")[:11]) == keys

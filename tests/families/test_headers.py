"""The C++ that kernels share: what it asks of the CUDA runtime, and the GPUs that it builds for."""

import ctypes
from dataclasses import replace
from pathlib import Path

from autogemm import Problem, device, templates
from autogemm.compiler.builder import Builder
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import ABI_VERSION, Failure, Source
from autogemm.runtime import abi

HOPPER, FAMILY = device.REFERENCE["sm_90a"], HopperFamily()


def build(source, gpu=HOPPER):
    with Builder(gpu) as builder:
        built = builder.submit([source])[0].result()
    assert not isinstance(built, Failure), built
    return built


def source_of(name, **fields):
    offered = FAMILY.offers(Problem(16, 4096, 4096, **fields), HOPPER)
    return FAMILY.source(next(each.kernel for each in offered if each.kernel.name == name))


def test_prepare_asks_the_runtime_once_for_each_device_and_cluster():
    source, runtime = source_of("skinny_8x16x256_18stages"), Path(__file__).with_name("counting_runtime.h")
    built = build(replace(source, preamble=runtime.read_text() + source.preamble))
    library = ctypes.CDLL(str(built.path))
    gpu, queries, error = (
        ctypes.c_int.in_dll(library, name) for name in ("current_device", "queries", "next_error")
    )

    def prepare(m, splits=1):
        plan = abi.Plan(ABI_VERSION, m, 4096, 4096, 1, (4096,), splits, 1)
        plan.a, plan.b[0], plan.out[0] = (0, 4096, 1), (0, 1, 4096), (0, 4096, 1)
        queries.value = 0
        status = library[f"{built.symbol}_prepare"](ctypes.byref(plan), bytes(256))
        return status, plan.blocks, queries.value

    error.value = 2
    assert prepare(1) == (2, 0, 1)  # a failure is not remembered
    assert [prepare(m) for m in (1, 2, 999)] == [(0, 120, 2), (0, 120, 0), (0, 120, 0)]
    assert [prepare(m, splits=7) for m in (1, 2)] == [(0, 119, 2), (0, 119, 0)]
    assert prepare(1, splits=9) == (abi.UNSUPPORTED, 0, 0)
    assert prepare(1, splits=0)[0] == abi.UNSUPPORTED  # Stream-K
    gpu.value = 1
    assert [prepare(m) for m in (1, 2)] == [(0, 60, 2), (0, 60, 0)]
    gpu.value = 0
    assert prepare(3) == (0, 120, 0)


def test_a_profiler_shows_what_a_kernel_is():
    source = source_of("skinny_16x64x256_7stages", weights="nvfp4", op="gated_linear", norm="layer")
    assert " layer_norm_gated_gemm_bf16_nvfp4_skinny_16x64x256_7stages(const __grid_constant__" in source.text


def test_the_common_headers_need_no_hopper_instruction():
    text = """
    using namespace autogemm;
    __global__ void autogemm_portable(PairOf<bf16>* pairs) {
      wait_for_previous_kernel(), let_next_kernel_start();
      pairs[0] = (pairs[1] - pairs[2]) * pairs[3];
    }
    template __global__ void autogemm::repack<uint16_t>(Matrix, Matrix);
    """
    source = Source("autogemm_portable", text, preamble=templates.including("common"))
    assert build(source, device.REFERENCE["sm_80"]).resources.registers > 0

"""Builds the best-ranked kernels of each sort of GEMM for each architecture. Needs no GPU.

Prints a line for each kernel. Exits with 1 if one fails to build, or needs local or too much shared memory.

With Triton 3.9, nvcc 13.0 and CUTLASS 4.2, no ampere or triton kernel of these sorts spills on any
architecture; RoPE over heads of 256, which is not among them, spills 64 bytes on sm_80. CUTLASS's have been
built only as a sample, in which block scales on sm_110a spill 28 bytes. Its other sorts and architectures
have only been enumerated.
"""

import argparse
import ctypes
import sys
from collections.abc import Iterator

from autogemm import Problem, device, families
from autogemm.cache.binaries import Binary
from autogemm.compiler.builder import Builder, Outcome
from autogemm.device import Device
from autogemm.device.arch import ARCHS
from autogemm.kernel import Kernel
from autogemm.tuning.cost import estimate_us

BUILT = ("hopper", "ampere", "triton", "cutlass")
GROUPS = {"op": "grouped_mm", "batch": 8}
SORTS = {
    "bf16": {},
    "fp16": {"dtype": "fp16", "layout": "rrr"},
    "gelu": {"epilogue": "bias,gelu"},
    "residual": {"epilogue": "residual"},
    "gated": {"op": "gated_linear"},
    "gated-kept": {"op": "gated_linear", "epilogue": "silu(acc) * up, up, acc"},
    "column-sums": {"layout": "rrr", "epilogue": "gelu_grad(acc, full0), col_sum(gelu_grad(acc, full0))"},
    "row-sums": {"epilogue": "(acc + full0) * row1, acc + full0, row_sum((acc + full0) * (acc + full0))"},
    "rope": {"epilogue": "acc * head0[128] + swap_halves(acc, 128) * head1[128]"},
    "fp32": {"dtype": "fp32"},
    "tf32": {"dtype": "tf32"},
    "int8": {"dtype": "int8"},
    "fp8": {"dtype": "e4m3", "scaling": "row"},
    "fp8-block": {"dtype": "e4m3", "scaling": "block"},
    "mxfp8": {"scaling": "mxfp8", "epilogue": "bias"},
    "mxfp4": {"scaling": "mxfp4"},
    "nvfp4-global": {"scaling": "nvfp4_global", "epilogue": "bias"},
    "int4": {"weights": "int4"},
    "nvfp4": {"weights": "nvfp4", "op": "gated_linear"},
    "grouped": GROUPS,
    "grouped-fp8": {**GROUPS, "dtype": "e4m3", "scaling": "block"},
    "routed": {**GROUPS, "top": 2, "epilogue": "silu(acc) * up"},
    "along-k": {**GROUPS, "along_k": True, "layout": "crr"},
}


def best_ranked(family: str, problem: Problem, gpu: Device, count: int = 1) -> list[Kernel]:
    offered = families.registry()[family].offers(problem, gpu)
    ranked = sorted(offered, key=lambda candidate: estimate_us(problem, gpu, candidate))
    return list(dict.fromkeys(candidate.kernel for candidate in ranked))[:count]


def shared_bytes(binary: Binary) -> int:
    """The hopper and ampere families' kernels assert their own as they compile."""
    if binary.launch:
        return binary.launch["shared_bytes"]
    dynamic = getattr(ctypes.CDLL(str(binary.path)), f"{binary.symbol}_shared_bytes", int)()
    return dynamic + binary.resources.static_shared_bytes


def fault(built: Outcome, gpu: Device) -> str | None:
    if not isinstance(built, Binary):
        return f"does not build: {built.detail}"
    if built.resources.spill_bytes:
        return f"spills {built.resources.spill_bytes} bytes"
    if built.resources.stack_bytes:
        return f"keeps {built.resources.stack_bytes} bytes in local memory"
    return (
        f"needs {need} bytes of shared memory" if (need := shared_bytes(built)) > gpu.shared_memory else None
    )


def survey(gpu: Device, options: argparse.Namespace) -> Iterator[tuple[str, Kernel, Outcome]]:
    cases = [
        (f"{sort} M={m}", kernel)
        for family in options.families
        for sort in options.sorts
        for m in options.m
        for kernel in best_ranked(family, Problem(m, 4096, 4096, **SORTS[sort]), gpu, options.count)
    ]
    with Builder(gpu) as builder:
        builds = builder.submit(families.registry()[kernel.family].source(kernel) for _, kernel in cases)
        for (label, kernel), build in zip(cases, builds, strict=True):
            yield label, kernel, build.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--archs", nargs="+", default=list(ARCHS), choices=ARCHS)
    add("--families", nargs="+", default=BUILT[1:], choices=BUILT)
    add("--sorts", nargs="+", default=list(SORTS), choices=SORTS)
    add("--m", nargs="+", type=int, default=[16, 4096], help="N and K are 4096")
    add("--count", type=int, default=1, help="of kernels for each problem")
    options, faults, total = parser.parse_args(), 0, 0
    for arch in options.archs:
        gpu = device.target(arch)
        for label, kernel, built in survey(gpu, options):
            wrong = fault(built, gpu)
            faults, total = faults + bool(wrong), total + 1
            verdict = wrong or f"{built.resources.registers} registers, {shared_bytes(built)} shared bytes"
            print(f"{arch:8} {label:18} {kernel.family:8} {kernel.name:40} {verdict}", flush=True)
    print(f"{total - faults} of {total} kernels are sound")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()

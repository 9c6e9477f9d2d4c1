"""What the launcher of Triton's kernels asks of the driver."""

import ctypes
from dataclasses import replace

import pytest
import torch

from autogemm import Problem, families
from autogemm.compiler.builder import Builder
from autogemm.device import REFERENCE, driver
from autogemm.errors import UnsupportedError
from autogemm.kernel import Knobs
from autogemm.runtime import host, launchers
from autogemm.tuning import samples

GPU, PROBLEM = REFERENCE["sm_80"], Problem(5, 200, 1024, epilogue="s0 * acc")
NAME = "gemm_bf16_triton_16x64x128_w4_s4"  # as a profiler shows it


@pytest.fixture
def binary():
    family = families.registry()["triton"]
    kernel = next(c.kernel for c in family.offers(PROBLEM, GPU) if c.kernel.name.startswith("16x64"))
    with Builder(GPU) as builder:
        return builder.submit([family.source(kernel)])[0].result()


@pytest.fixture
def launches(monkeypatch):
    """Gives the function, the grid and the parameters of each launch of one call."""
    names, images, seen = [], [], []

    def call(function, *arguments):
        if function == "cuModuleLoadData":
            images.append(arguments[1])
        elif function == "cuModuleGetFunction":
            assert (
                images[-1].startswith(b"\x7fELF")
                and b".text." + arguments[2] in images[-1].split(b"\x7fELF")[1]
            )
            names.append(arguments[2].decode())
            arguments[0]._obj.value = len(names)

    def launch(_index, function, x, y, *rest):
        values = [ctypes.c_int64.from_address(address).value for address in rest[-2]]
        seen.append((names[function.value - 1], (x, y), values))

    def run(binary, splits):
        operands = samples.sample(PROBLEM, torch.device("cpu"))
        launchers.bind_binary(binary, PROBLEM, Knobs(splits), operands.placement())([1, 2, 3], [0.0])
        return [
            (name, grid, dict(zip(binary.launch["parameters"], x, strict=False))) for name, grid, x in seen
        ]

    monkeypatch.setattr(driver, "call", call)
    monkeypatch.setattr(driver, "launch", launch)
    monkeypatch.setattr(host, "current_stream", lambda _: 0)
    monkeypatch.setattr(launchers, "gpus", lambda: (GPU,))
    monkeypatch.setattr(launchers, "_function", launchers._function.__wrapped__)
    return run


def test_a_split_is_two_launches_that_share_a_workspace(binary, launches):
    (first, first_grid, given), (second, second_grid, same) = launches(binary, 3)
    assert (first, first_grid, second, second_grid) == (NAME, (4, 3), f"{NAME}_reduce", (6, 1))
    assert given == same and given["workspace"]
    assert [given[field] for field in ("a", "b.0", "out.0", "m", "n", "splits")] == [1, 2, 3, 5, 200, 3]


def test_a_launch_description_of_the_first_release_runs_unsplit(binary, launches):
    old = replace(
        binary, launch={k: v for k, v in binary.launch.items() if k not in ("helpers", "persistent")}
    )
    assert [(name, grid) for name, grid, _ in launches(old, 1)] == [(NAME, (4, 1))]
    with pytest.raises(UnsupportedError):
        launches(old, 2)

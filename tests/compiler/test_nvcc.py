"""Which nvcc is chosen, and which is installed."""

import os
import sys
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest
from fake_cuda import fake_nvcc
from packaging.requirements import Requirement

from autogemm import device
from autogemm.compiler import nvcc
from autogemm.compiler.builder import Builder
from autogemm.device import driver
from autogemm.errors import ToolchainError
from autogemm.kernel import Source

H100, B200 = (replace(device.REFERENCE[arch], index=0) for arch in ("sm_90a", "sm_100a"))


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch, empty_cache):
    """With no nvcc. Call it to give it a GPU and a driver."""
    (tmp_path / "site/nvidia").mkdir(parents=True)
    (tmp_path / "site/nvidia/__init__.py").touch()  # hides the real wheels
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.delenv("AUTOGEMM_NVCC", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.pathsep.join(str(tmp_path / name / "bin") for name in ("first", "second")))
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setattr(nvcc, "TOOLKIT_PARENTS", (tmp_path / "local",))

    def install(gpu, version):
        monkeypatch.setattr(device, "gpus", lambda: (gpu,))
        monkeypatch.setattr(driver, "cuda_version", lambda: version)

    install(H100, (13, 0))
    return install


def test_nvcc_is_found_in_each_of_its_places_in_turn(tmp_path):
    with pytest.raises(ToolchainError, match="nvcc was not found; pip install"):
        nvcc.find()
    assert nvcc.remembered_version() is None
    places = ("local/cuda-13.0", "local/cuda", "conda", "site/nvidia/cu13", "second", "first", "home")
    for number, place in enumerate(places):
        assert fake_nvcc(tmp_path / place, f"13.0.{number}") == nvcc.find().path
        assert nvcc.remembered_version() == f"13.0.{number}"


def test_the_first_that_suits_the_driver_and_the_gpu_is_chosen(machine, tmp_path):
    fake_nvcc(tmp_path / "home", "11.8.0")
    fake_nvcc(tmp_path / "first", "13.1.0")
    fake_nvcc(tmp_path / "second", "12.4.0", archs="sm_80 sm_90")
    fake_nvcc(tmp_path / "local/cuda-12.9", "12.9.0")
    for gpu, version, expected in (
        (H100, (13, 0), "13.1.0"),
        (H100, (12, 2), "12.4.0"),
        (B200, (12, 8), "12.9.0"),
    ):
        machine(gpu, version)
        assert nvcc.find().version == nvcc.remembered_version() == expected
    assert nvcc.find(device.REFERENCE["sm_80"]).version == "13.1.0"  # nothing will run here


@pytest.mark.parametrize(
    ("gpu", "version", "installed", "words"),
    [
        (H100, (12, 8), "13.0.88", "for CUDA 12.8, cannot run; set CUDA_HOME to a CUDA 12 toolkit.*580"),
        (H100, (11, 8), "12.4.0", "cannot run; install an NVIDIA driver"),
        (B200, (13, 0), "12.4.0", "cannot build for sm_100a; pip install"),
        (H100, (13, 0), "11.8.0", "needs 12.3 or later; pip install"),
    ],
)
def test_a_misfit_is_named_with_its_remedy(gpu, version, installed, words, machine, tmp_path):
    machine(gpu, version)
    fake_nvcc(tmp_path / "first", installed, archs="sm_90")
    with pytest.raises(ToolchainError, match=words), Builder(gpu) as builder:
        builder.key(Source("kernel", ""))


def test_a_setting_wins_or_is_refused(machine, tmp_path, monkeypatch):
    fake_nvcc(tmp_path / "home", "12.8.0")
    monkeypatch.setenv("AUTOGEMM_NVCC", str(fake_nvcc(tmp_path / "chosen", "13.0.88")))
    assert nvcc.find().version == "13.0.88"
    machine(H100, (12, 8))
    with pytest.raises(ToolchainError, match=r"AUTOGEMM_NVCC cannot be used.*cannot run; correct it"):
        nvcc.find()
    monkeypatch.setenv("AUTOGEMM_NVCC", "/no/nvcc")
    with pytest.raises(ToolchainError, match="not a program"):
        nvcc.find()


@pytest.mark.parametrize("pinned_by_torch", ["12.6.3", "12.8.1", "13.0.3"])
def test_no_extra_makes_pip_replace_torch(pinned_by_torch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for need in map(Requirement, extras["nvcc"] + extras["nvcc12"]):
        assert need.name != "cuda-toolkit" or pinned_by_torch in need.specifier

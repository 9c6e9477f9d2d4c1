import json
from dataclasses import replace

import pytest
from command_line import GPU, python, run
from fake_cuda import fake_driver

from autogemm import device
from autogemm.cli import env
from autogemm.compiler import smoke


def checks_of(ran):
    return {check["name"]: check for check in json.loads(ran.out)["checks"]}


@pytest.fixture
def sound_gpu(monkeypatch):
    """Kernels are really built, and only seem to run."""
    monkeypatch.setattr(device, "gpus", lambda: (replace(GPU, index=0),))
    monkeypatch.setattr(env, "_torch", lambda: "2.11.0")
    monkeypatch.setattr(smoke, "run", lambda *_: None)


def test_a_broken_include_path_fails_the_check_until_it_is_mended(sound_gpu, tmp_path, monkeypatch):
    assert run("env").status == 0
    (tmp_path / "atomic").write_text("#error not the real one")
    monkeypatch.setenv("CPATH", str(tmp_path))
    ran = run("env", "--json")
    assert (ran.status, ran.err) == (1, "autogemm: error: these checks failed: nvcc kernel\n")
    assert "not the real one; try without CPATH" in checks_of(ran)["nvcc kernel"]["detail"]


def test_each_fault_is_named_with_its_fix(monkeypatch):
    monkeypatch.setattr(device, "gpus", lambda: ())
    monkeypatch.setattr(device, "find_gpus", lambda: ())
    monkeypatch.setenv("AUTOGEMM_NVCC", "/no/such/nvcc")
    monkeypatch.setenv("AUTOGEMM_MODE", "chilly")
    status, out, _ = run("env")
    assert status == 1
    for words in ("gpu problem none", "nvcc problem AUTOGEMM_NVCC is /no", "settings problem AUTOGEMM_MODE"):
        assert words in " ".join(out.split())


def test_a_server_needs_no_compiler_and_its_cache_is_not_written(sound_gpu, empty_cache, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_NVCC", "/no/such/nvcc")
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    ran = run("env", "--json")
    assert ran.status == 0 and not checks_of(ran)["nvcc"]["ok"] and not checks_of(ran)["nvcc"]["needed"]
    assert not empty_cache.exists()


def test_kernels_are_run_and_not_just_built(tmp_path):
    ran = python("-m", "autogemm", "env", "--json", **fake_driver(tmp_path))
    checks = checks_of(ran)
    assert ran.status == 1 and checks["nvcc"]["ok"] and not checks["torch"]["ok"]
    assert "with a driver for CUDA 13.0" in checks["gpu"]["detail"]
    assert "does not run on Fake H100" in checks["nvcc kernel"]["detail"]
    assert checks["triton kernel"]["detail"] == "built for sm_90a, and ran on Fake H100"


def test_a_driver_that_does_not_start_is_not_taken_for_a_missing_gpu(tmp_path):
    settings = {**fake_driver(tmp_path, status=803), "AUTOGEMM_NVCC": "/no/nvcc"}
    ran = python("-m", "autogemm", "env", "--json", **settings)
    assert "reboot" in checks_of(ran)["gpu"]["detail"]
    assert ran.err.count("no GPU can be used") == 1

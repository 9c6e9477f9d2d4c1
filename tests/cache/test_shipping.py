"""Tune, export, import and serve, with the planted family's real binaries."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from command_line import ON_CPU, python, run
from shipping import NO_PROCESSES, crown, run_example, serving_settings

from autogemm import Problem
from autogemm.cache.bundle import needs, unmet, unpack
from autogemm.device import CPU

PLANTED = Path(__file__).parents[1] / "planted"
PROBLEM = Problem(48, 32, 24, dtype="fp32")

SERVE = (
    NO_PROCESSES
    + """
weight = torch.randn(32, 24)
for m in (48, 37, 500):
    x = torch.randn(m, 24)
    try:
        torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T, atol=1e-4, rtol=1e-4)
        print(m, "right")
    except autogemm.AutogemmError as error:
        print(m, type(error).__name__)
"""
)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AUTOGEMM_CACHE_DIR", str(folder / "cache"))
        patch.setenv("PYTHONPATH", str(PLANTED), prepend=os.pathsep)
        tuned = python("-c", ON_CPU, "tune", "48x32x24", "--dtype", "fp32", "--families", "planted", "--json")
        assert tuned.json["results"][0]["measured"]
        crown(CPU.model, PROBLEM, "planted")
        assert run("export", folder / "tuned.zip").status == 0
    shutil.rmtree(folder / "cache")
    return folder / "tuned.zip"


@pytest.mark.parametrize(("mode", "untuned"), [("frozen", "right"), ("strict", "NotTunedError")])
def test_a_bundle_serves_from_a_moved_read_only_cache(bundle, mode, untuned, planted, empty_cache, tmp_path):
    assert run("import", bundle).status == 0
    cache = empty_cache.rename(tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in (cache, *cache.rglob("*"))}
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    try:
        served = python("-c", SERVE, **serving_settings(cache, mode, tmp_path / "nowhere"))
    finally:
        subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert served.out.splitlines() == ["48 right", "37 right", f"500 {untuned}"], served.err
    assert served.err.count("runs on planted none, tuned at M=48") == 2
    assert {path: path.stat().st_mtime_ns for path in (cache, *cache.rglob("*"))} == before


def test_a_frozen_tune_only_prints(bundle, planted, empty_cache, tmp_path):
    assert run("import", bundle).status == 0
    frozen = serving_settings(empty_cache, "frozen", tmp_path / "nowhere")
    command = ("-c", f"{ON_CPU}; exit(status)", "tune", "--dtype", "fp32", "--families", "planted")
    assert "planted none" in python(*command, "48x32x24", **frozen).out
    assert python(*command, "8x8x8", **frozen).refused(1, "AUTOGEMM_MODE is frozen")


def test_the_example_runs_a_bundled_kernel(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED_GPU_NAME", CPU.name)
    ran = run_example(bundle, tmp_path, "-cudart=none", PLANTED / "host_runtime.cpp")
    assert (ran.returncode, ran.stdout) == (0, "48x32x24 fp32 rcr on planted none: correct\n"), ran.stderr

    (library,) = tmp_path.glob("binaries/*.so")
    needed = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    assert "glibc 2." in str(dict(needs(unpack(bundle)))) and not unmet(unpack(bundle))
    assert not any(name in needed for name in ("libtorch", "libpython", "libcudart"))

    symbol = (tmp_path / "include/autogemm_kernels.h").read_text().split("\nint ")[1].split("_prepare")[0]
    idle = f"int {symbol}_prepare() {{ return 0; }} int {symbol}_run() {{ return 0; }}"
    subprocess.run(["gcc", "-shared", "-xc", "-", "-o", library], input=idle, text=True, check=True)
    ran = subprocess.run([tmp_path / "run_kernel", tmp_path], capture_output=True, text=True)
    assert ran.returncode == 1 and "WRONG" in ran.stdout

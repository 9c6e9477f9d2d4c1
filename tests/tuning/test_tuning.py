"""The whole pipeline, on the CPU: the planted family, nvcc, the worker process and the store."""

import json
import os
import shutil
import signal
import tempfile
import time

import children
import psutil
import pytest
import torch

import autogemm
from autogemm import Problem, cache, families
from autogemm.cache import binaries, locks, store
from autogemm.cache.lookup import lookup
from autogemm.device import CPU, REFERENCE
from autogemm.errors import CacheError, InputError, NotTunedError
from autogemm.problem.span import Span
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import api, client, toolchain

PROBLEM = Problem(129, 136, 64, dtype="fp32")
TUNE = """
import json
from autogemm import Problem
from autogemm import device
from autogemm.problem.span import Span
from autogemm.tuning import api, search
search._SAVE_EVERY_SECONDS, seen = 0, [None]
span = Span.exactly(Problem(129, 136, 64, dtype="fp32"))
(result,) = api.run([span], device.CPU, effort="quick", observer=seen.append)
print(json.dumps([seen[-1].timed if seen[-1] else 0, result.to_json()]))
"""


@pytest.fixture(autouse=True)
def untuned(planted, no_results, monkeypatch, tmp_path):
    """Binaries and the worker stay from test to test. The lock on timing is this test's own."""
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def tune(monkeypatch):
    """Gives the result, and how many candidates were tried for it."""

    def run(flaws="none", problem=PROBLEM, effort="quick", **options):
        monkeypatch.setenv("PLANTED_FLAWS", flaws)
        seen = []
        (result,) = api.run([Span.exactly(problem)], CPU, effort=effort, observer=seen.append, **options)
        return result, seen[-1].timed if seen else 0

    return run


def prebuild(tune, flaws):
    """So that candidates are tried in the order given."""
    tune(flaws, compile_only=True)


def workers():
    running = filter(children.is_running, psutil.Process().children())
    return [process for process in running if "autogemm.tuning.worker" in "".join(process.cmdline())]


def test_bad_candidates_are_recorded_and_tuning_ends_well(tune, monkeypatch):
    fates = {
        "skips_last_tile": ("wrong", "elements are wrong"),
        "imprecise": ("wrong", "elements are wrong"),
        "writes_past_the_end": ("wrong", "outside its output"),
        "writes_to_its_input": ("wrong", "its inputs"),
        "faults": ("crash", "SIGSEGV"),
        "spins": ("hang", "no answer"),
        "does_not_compile": ("compile", "no_such_function"),
        "declines": ("unsupported", "does not take"),
    }
    flaws = ",".join(
        ["none", *fates, "slow"]
    )  # the sound kernel leaves right answers for the next to pass on
    monkeypatch.setattr(client, "HANG_SECONDS", 4)
    prebuild(tune, flaws)
    result, _ = tune(flaws)
    failures = {str(trial.candidate): trial.failure for trial in result.trials if trial.failure}
    assert {name: failure.cause for name, failure in failures.items()} == {n: f[0] for n, f in fates.items()}
    assert all(fates[name][1] in failure.detail for name, failure in failures.items())
    assert {str(trial.candidate) for trial in result.finalists} == {"torch", "none", "slow"}
    assert result.best_generated["kernel"] == "none"
    assert tune(flaws) == (result, 0)


def test_a_wider_request_extends_the_record(tune):
    tune("slow")
    wider, tried = tune("slow,none", effort="full")
    assert (tried, len(wider.trials), wider.searched) == (1, 2, {"planted": "full"})
    assert tune("slow,none", effort="default") == (wider, 0)
    assert tune(families="aten")[0].kernel == "torch"
    assert store.load(CPU.model, PROBLEM) == wider


def test_a_new_toolchain_tunes_again_and_loses_nothing(tune, monkeypatch):
    old, _ = tune()
    tools = toolchain.current()
    monkeypatch.setattr(toolchain, "current", lambda _: {**tools, "torch": "99.0"})
    assert not tune(budget=0.01)[0].measured
    assert lookup(CPU.model, PROBLEM).result == old
    new, tried = tune()
    assert (tried, new.earlier, new.toolchain["torch"]) == (1, (old,), "99.0")


def test_a_search_made_without_a_tool_is_made_again_when_it_returns(tune, monkeypatch):
    first, _ = tune()
    tools = toolchain.current()
    with monkeypatch.context() as patch:
        patch.setattr(toolchain, "current", lambda _: {**tools, "nvcc": None})
        assert tune() == (first, 0)
        tune(effort="full")
    assert tune(effort="full")[1] == 1


def test_a_damaged_library_is_made_again(tune):
    key = tune()[0].trials[0].binary
    path = binaries.load(key).path
    path.unlink()  # not truncated in place, since the worker has it mapped
    path.write_bytes(b"\x7fELF")
    result, tried = tune("none,slow", effort="default")
    assert tried == 2 and result.best_generated["kernel"] == "none"
    assert binaries.load(key)


def test_the_budget_is_kept_while_a_build_stalls(tune, watched_nvcc, monkeypatch):
    tune(problem=PROBLEM.with_m(8))  # starts the worker
    watched_nvcc.before_each("sleep 600")
    started = time.monotonic()
    result, _ = tune(f"none,never_built_{time.time_ns()}", budget=3)
    assert time.monotonic() - started < 3 + 2
    assert result.measured and not result.searched
    assert tune("none,slow")[1] == 1


def test_the_budget_is_kept_while_a_kernel_spins(tune):
    prebuild(tune, "none,spins")
    tune(problem=PROBLEM.with_m(8))
    started = time.monotonic()
    result, _ = tune("none,spins", budget=3)
    assert time.monotonic() - started < 3 + 2
    assert not result.measured
    assert [str(trial.candidate) for trial in store.load(CPU.model, PROBLEM).trials] == ["none"]


def test_nobody_times_while_another_process_does(tune, tmp_path):
    tune(problem=PROBLEM.with_m(8))
    with locks.gpu(CPU):
        if os.geteuid() == 0:  # the lock's file may be another user's
            os.chown(tmp_path / "autogemm-cpu.lock", 12345, -1)
        assert tune(budget=2)[1] == 0
    assert tune(budget=60)[1] == 1


def test_a_worker_that_died_while_idle_costs_no_candidate(tune):
    tune(problem=PROBLEM.with_m(8))
    for worker in workers():
        worker.kill()
        children.wait_until(lambda worker=worker: worker.status() == psutil.STATUS_ZOMBIE)
    time.sleep(0.2)  # for its other threads
    result, _ = tune()
    assert result.best_generated and result.searched


def test_of_four_ranks_one_tunes_and_all_use_its_choice():
    ranks = [children.start(TUNE, PLANTED_FLAWS="none,twin") for _ in range(4)]
    tried, results = zip(*(json.loads(children.output_of(rank)) for rank in ranks), strict=True)
    assert sorted(tried) == [0, 0, 0, 2]
    assert results[0]["measured"] and all(result == results[0] for result in results)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_tune_leaves_no_orphan_and_the_next_resumes(number, tune):
    prebuild(tune, "none,spins")
    process = children.start(TUNE, PLANTED_FLAWS="none,spins")
    children.wait_until(store.path(CPU.model, Span.exactly(PROBLEM)).exists)
    time.sleep(0.3)  # the worker is now inside the kernel, where it would not see its socket close
    children.stop_leaving_no_orphans(process, number)
    result, tried = tune("none,slow")
    assert (tried, len(result.finalists)) == (1, 3)


def test_a_first_call_tunes_and_leaves_the_callers_state(torch_never_wins, launches):
    x, weight = torch.randn(129, 64), torch.randn(136, 64)
    before = x.clone(), weight.clone(), torch.get_rng_state()
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T, rtol=1e-4, atol=1e-4)
    assert launches == [PROBLEM]
    assert all(map(torch.equal, before, (x, weight, torch.get_rng_state())))


def test_a_tuned_m_is_served_with_nvcc_gone(tune, torch_never_wins, launches, monkeypatch, caplog):
    tune(problem=Problem(1999, 8, 8, dtype="fp32"))
    monkeypatch.setenv("AUTOGEMM_NVCC", "/no/nvcc")
    weight = torch.randn(8, 8)
    for m, has_warned in ((1999, False), (100, True)):
        x = torch.randn(m, 8)
        torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)
        autogemm.wait()
        assert ("cannot tune" in caplog.text) == has_warned
    assert [problem.m for problem in launches] == [1999]


def test_frozen_and_strict_modes_serve_but_never_tune(tune, torch_never_wins, launches, monkeypatch):
    tune()
    weight = torch.randn(136, 64)
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    for m in (8, 129):
        autogemm.linear(torch.randn(m, 64), weight)
    assert launches == [PROBLEM]
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    Gemm.forget_routes()
    with pytest.raises(NotTunedError, match="8x136x64"):
        autogemm.linear(torch.randn(8, 64), weight)
    with pytest.raises(NotTunedError, match="unset it"):
        tune(problem=PROBLEM.with_m(8))


def test_a_library_that_others_can_write_to_is_neither_run_nor_blamed(tune, empty_cache):
    prebuild(tune, "none")
    (library,) = empty_cache.glob("binaries/*.so")
    library.chmod(0o666)
    with pytest.raises(CacheError, match="other users can write"):
        tune()
    library.chmod(0o644)
    assert not store.load(CPU.model, PROBLEM)


def test_a_read_only_cache_still_serves_and_says_why_it_cannot_tune(tune, tmp_path):
    # root may write anywhere, unless the child gives that up.
    prefix = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.geteuid() == 0)
    if prefix and not shutil.which("setpriv"):
        pytest.skip("needs setpriv, or a user other than root")
    result, _ = tune()
    copy = tmp_path / "read-only"
    shutil.copytree(cache.root() / "tables" / CPU.model, copy / "tables" / CPU.model)
    (copy / "binaries").mkdir(mode=0o755)
    binary = binaries.load(result.trials[0].binary)
    for file in (binary.path, binaries.entry_path(binary.key)):
        shutil.copy(file, copy / "binaries")
    for path in (copy, *copy.rglob("*")):
        path.chmod(0o555)
    stored = children.start(TUNE, prefix=prefix, AUTOGEMM_CACHE_DIR=str(copy))
    assert json.loads(children.output_of(stored)) == [0, result.to_json()]
    _, err = children.start(
        TUNE.replace("129", "8"), prefix=prefix, AUTOGEMM_CACHE_DIR=str(copy)
    ).communicate()
    assert "CacheError: cannot write" in err.splitlines()[-1]


def test_with_no_gpu_the_best_few_are_built_and_nothing_is_stored():
    gpu = REFERENCE["sm_80"]
    (result,) = api.run([Span.exactly(Problem(16, 64, 64))], gpu, families="triton")
    assert (result.measured, result.family, result.time_us) == (False, "triton", None)
    assert all(binaries.load(trial.binary) for trial in result.trials)
    assert store.load(gpu.model, result.problem) is None


def test_with_no_gpu_a_quick_effort_builds_no_slow_family(monkeypatch, empty_cache):
    slow = type(families.registry()["planted"])
    monkeypatch.setattr(slow, "device_kind", "cuda")
    monkeypatch.setattr(slow, "builds_slowly", True)

    def built(effort):
        (result,) = api.run(
            [Span.exactly(PROBLEM)], REFERENCE["sm_80"], effort=effort, families="triton,planted"
        )
        return {trial.candidate.kernel.family for trial in result.trials if trial.binary}

    assert built("quick") == {"triton"}
    assert built("default") == {"triton", "planted"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"problems": "16x16"}, "not a shape"),
        ({"problems": [(16, 16, 16)]}, "tune takes Problems"),
        ({"effort": "most"}, "effort must be"),
        ({"budget": -1}, "budget must be"),
        ({"families": "cublas"}, "unknown family"),
        ({"families": 3}, "unknown family"),
    ],
)
def test_a_bad_request_is_named(arguments, cause):
    with pytest.raises(InputError, match=cause):
        autogemm.tune(**{"problems": "16x16x16", **arguments})

"""The real Inductor and the real tuner, on the CPU, with the planted family.

Every kernel is really built, verified and timed. A shared CPU's timings decide nothing reliably, so each
race then gets fixed times: the family beats torch below LARGE rows, and the `fastest` fixture sets the rest.
"""

import shutil
from dataclasses import replace

import pytest
import torch
from compiling import LARGE
from torch._inductor import config

from autogemm import cache, log
from autogemm.inductor.codegen import call
from autogemm.inductor.select import choices, race
from autogemm.tuning import api, client


@pytest.fixture
def fresh_compiler(monkeypatch, tmp_path_factory):
    """Kernels are kept between tests, and results and graphs are not."""
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor-store"))
    for folder in ("races", "tables"):
        shutil.rmtree(cache.root() / folder, ignore_errors=True)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    monkeypatch.setattr(choices, "_leaves_room", lambda *_: False)  # a CPU has no templates to race
    torch._dynamo.reset()
    log.warn_once.cache_clear()
    call._runners.clear()
    with (
        config.patch({"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


@pytest.fixture
def fixed_times(monkeypatch, tuner_in_a_thread):
    def fixed(problem, trial):
        if trial.failure:
            return trial
        return replace(
            trial, noise=0.0, time_us=2.0 if not trial.binary else 1.0 if problem.m < LARGE else 3.0
        )

    monkeypatch.setattr("autogemm.runtime.ranges._HOST_US", 0.5)
    verify, final = client.Worker.trial, client.Worker.race
    monkeypatch.setattr(client.Worker, "trial", lambda self, p, *rest: fixed(p, verify(self, p, *rest)))
    monkeypatch.setattr(client.Worker, "screen", lambda _, p, trials: [fixed(p, x) for x in trials])
    monkeypatch.setattr(
        client.Worker, "race", lambda self, p, trials, *_: [fixed(p, x) for x in final(self, p, trials, 0.01)]
    )


@pytest.fixture
def tunings(monkeypatch, planted, tuner_in_a_thread):
    """The spans of each search of the tuner, with each exact one as its problem."""
    calls, run = [], api.run_each

    def noting(work, *args, **more):
        if not more.get("compile_only"):
            calls.extend([span.problem if span.exact else span for span in spans] for spans in work.values())
        return run(work, *args, **more)

    monkeypatch.setattr(api, "run_each", noting)
    return calls


@pytest.fixture
def fastest(monkeypatch, planted):
    """Sets the contender that wins every race, and gives the list of those races."""
    measure, races = race.measure, []

    def rig(name):
        def rigged(*args):
            races.append(measure(*args))
            return {each: 1.0 if each == name else 100.0 for each in races[-1]}

        monkeypatch.setattr(race, "measure", rigged)
        return races

    return rig

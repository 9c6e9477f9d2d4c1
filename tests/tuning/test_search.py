"""The search, with timings replayed from tables: made-up ones, and some that a GPU recorded."""

import json
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import pytest

from autogemm import Problem
from autogemm.cache.binaries import Binary
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.families.hopper import HopperFamily
from autogemm.kernel import Candidate, Failure, Kernel, Knobs
from autogemm.tuning.cost import estimate_us
from autogemm.tuning.search import Evaluator, Search
from autogemm.tuning.shortlist import PRESETS, shortlist

BLANK = Result(Problem(64, 64, 64), "GPU", "sm_90a")
EFFORT = replace(PRESETS["quick"], refined=1, finalists=2)

# The hopper family's screenings, in microseconds, from the full search of benchmarks/effort.py.
RECORDED = json.loads((Path(__file__).parent / "recorded/h200.json").read_text())
H200 = Device("NVIDIA H200", "sm_90a", 132, 227 << 10, 60 << 20, 4814, 1.98)


class Replay(Evaluator):
    """Each table maps a candidate's name to its time or its Failure."""

    def __init__(self, screened, raced=None):
        self._screened, self.tried = {"torch": 10, **screened}, []
        self._raced = self._screened | (raced or {})

    def trial(self, problem, trial):
        self.tried += [str(trial.candidate)] * bool(trial.binary)
        outcome = self._screened[str(trial.candidate)]
        return replace(trial, **{"failure" if isinstance(outcome, Failure) else "time_us": outcome})

    def race(self, problem, trials, seconds=0):
        outcomes = [self._raced[str(trial.candidate)] for trial in trials]
        failure = next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None)
        return failure or [replace(trial, time_us=us) for trial, us in zip(trials, outcomes, strict=True)]


def entry(name, variants=(), key=None):
    build = Future()
    build.set_result(Binary(key or name, "file", name))
    return Candidate(Kernel("ours", name, {"name": name}), variants=variants), build


def search(entries, evaluator, start=BLANK, has_time=lambda: True, effort=EFFORT):
    entries = [entry(item) if isinstance(item, str) else item for item in entries]
    run = Search(start, effort, evaluator, has_time=has_time, save=lambda _: None, on_trial=lambda _: None)
    run.run([candidate for candidate, _ in entries], {each.kernel: build for each, build in entries})
    return run


def test_the_race_decides_and_torch_is_in_it():
    result = search("abc", Replay({"a": 5, "b": 6, "c": 7}, raced={"a": 12, "b": 11})).result
    assert [str(trial.candidate) for trial in result.finalists] == ["torch", "b", "a"]
    assert result.best_generated == {"family": "ours", "kernel": "b", "time_us": 11}


def test_only_the_fastest_have_their_variants_tried():
    evaluator, variants = Replay({"a": 6, "b": 5, "b swizzle=4": 4}), (Knobs(swizzle=4),)
    assert search([entry("a", variants), entry("b", variants)], evaluator).result.kernel == "b swizzle=4"


def test_a_wider_search_repeats_nothing_and_must_beat_the_holder_in_a_race():
    first = search("ab", Replay({"a": 8, "b": Failure("wrong", "")})).result
    evaluator = Replay({"c": 6, "d": 7}, raced={"a": 5})  # the card has cooled since a was screened
    assert search("abcd", evaluator, first).result.kernel == "a"
    assert evaluator.tried == ["c", "d"]


def test_a_candidate_with_a_new_binary_is_verified_again():
    first = search("a", Replay({"a": 8})).result
    assert (
        search([entry("a", key="new")], Replay({"a": Failure("wrong", "")}), first).result.kernel == "torch"
    )


def test_a_kernel_that_crashes_only_in_the_race_is_found_out():
    result = search("ab", Replay({"a": 5, "b": 6}, raced={"a": Failure("crash", "")})).result
    assert (result.kernel, result.failures) == ("b", {"crash": 1})


def test_a_passing_failure_is_reported_and_not_kept(caplog):
    run = search("ab", Replay({"a": Failure("resources", "no memory"), "b": 6}))
    assert (run.result.kernel, run.result.failures, run.is_complete) == ("b", {}, False)
    assert "no memory" in caplog.text


def test_where_torch_is_wrong_it_cannot_win(caplog):
    result = search("a", Replay({"a": 20, "torch": Failure("wrong", "9 elements")})).result
    assert ([str(trial.candidate) for trial in result.finalists], result.is_torch_wrong) == (["a"], True)
    assert "torch's own call is wrong" in caplog.text
    assert search("a", Replay({"a": 20}), result).result.kernel == "torch"


def test_where_torch_cannot_run_no_kernel_is_tried():
    evaluator = Replay({"a": 5, "torch": Failure("crash", "")})
    run = search("a", evaluator)
    assert (evaluator.tried, run.result.trials, run.is_complete) == ([], (), False)


@pytest.mark.parametrize("cause", ["launch", "crash", "hang"])
def test_a_failure_counts_only_once_a_kernel_of_its_family_has_run(cause, caplog):
    failure = Failure(cause, "the cause")
    run = search("ab", Replay({"a": failure, "b": failure}))
    assert (run.result.trials, run.result.measured, run.is_complete) == ((), False, False)
    assert caplog.text.count("the cause") == 1
    run = search("ab", Replay({"a": failure, "b": 6}))
    assert (run.result.failures, run.is_complete) == ({cause: 1}, True)


def test_when_time_runs_out_what_was_screened_still_races():
    evaluator = Replay({"a": 6, "b": 5})
    run = search("ab", evaluator, has_time=lambda: not evaluator.tried)
    assert (run.result.kernel, run.is_complete) == ("a", False)


@pytest.mark.parametrize("record", RECORDED, ids=lambda record: "{m}x{n}x{k}".format(**record["problem"]))
def test_a_quick_search_comes_near_the_best_of_a_recorded_full_one(record):
    problem, times, quick = Problem(**record["problem"]), record["times"], PRESETS["quick"]
    estimates = {c: estimate_us(problem, H200, c) for c in HopperFamily().candidates(problem, H200)}
    chosen = shortlist(estimates, min(estimates.values()), quick, False, lambda _: False)
    names = {str(Candidate(c.kernel, knobs)) for c in chosen for knobs in (c.knobs, *c.variants)}
    evaluator = Replay(dict.fromkeys(names, Failure("unsupported", "not recorded")) | times)
    entries = [(candidate, entry(candidate.kernel.name)[1]) for candidate in chosen]
    result = search(entries, evaluator, replace(BLANK, problem=problem), effort=quick).result
    assert result.best_generated["time_us"] <= 1.02 * min(us for name, us in times.items() if name != "torch")
    assert len(evaluator.tried) < len(times)

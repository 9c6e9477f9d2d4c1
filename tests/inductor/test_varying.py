"""Sizes that vary, through the real tuner: eager calls, dynamic graphs, bundles and the settings for them."""

import json
import subprocess
import zipfile
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from command_line import run
from compiling import LARGE, OURS, K, N, check, run_and_get_code, tensors

import autogemm
from autogemm import Problem
from autogemm.cache import binaries, store, untuned
from autogemm.cache.series import Series, split
from autogemm.device import CPU
from autogemm.inductor import tuning
from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest, race
from autogemm.problem.span import Span
from autogemm.runtime import journal, serving
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import api, awaited

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "planted", "fixed_times")

PROBLEM = Problem(1, N, K, dtype="fp32")


@pytest.fixture(autouse=True)
def few_rows(monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MAX_M", "96")
    monkeypatch.setattr(journal, "_entries", {})
    monkeypatch.setattr(journal, "totals", journal.Totals())


def linear(m):
    x, weight = tensors((m, K), (N, K))
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T)


def test_only_a_first_call_waits_and_then_the_cells_that_were_met_are_tuned(tunings, launches, capsys):
    for m in (6, 6, 20, 1, 33, 48, 70, 500):
        linear(m)
    assert tunings == [[PROBLEM.with_m(6)]] and [problem.m for problem in launches] == [6, 6]
    assert autogemm.summary().pending == 4  # the last lies past AUTOGEMM_MAX_M

    assert autogemm.wait()
    assert sorted((span.first, span.last) for span in tunings[1]) == [(1, 1), (17, 32), (33, 48), (65, 96)]
    for m in (20, 1, 33, 48, 70, 500):
        linear(m)
    assert [problem.m for problem in launches] == [6, 6, 20, 1, 33, 48]  # torch wins from LARGE
    assert capsys.readouterr().err.count("autogemm: tuning") == len(tunings) == 2

    fates = {entry.problem.m: (entry.runs, entry.speedup, entry.reason) for entry in autogemm.summary()}
    assert fates[33] == ("planted none", 2, "")
    assert (fates[70], fates[500]) == (("torch", None, "no kernel beat it"), ("torch", None, "not tuned"))
    whole, *rows = str(summary := autogemm.summary()).splitlines()
    assert summary.saved_seconds == pytest.approx(6e-6) and summary.tuning_seconds > 0
    assert "of GPU time saved" in whole and whole.endswith("0 ranges pending")
    assert "1..33x12x8 fp32 rcr  planted none  2.00×" in rows[1]


def test_a_new_size_in_a_known_range_reads_no_table_and_its_own_result_goes_before(launches, monkeypatch):
    api.run([Span(PROBLEM, "m", 1, 32)], CPU, effort="quick")
    (own,) = api.run([Span.exactly(PROBLEM.with_m(30))], CPU, effort="quick")
    store.save(CPU.model, replace(own, finalists=(own.baseline,)))
    linear(17)
    with monkeypatch.context() as patch:
        patch.setattr(store, "read", pytest.fail)
        linear(20)
    linear(30)
    assert [problem.m for problem in launches] == [17, 20]


def test_a_backward_pass_never_waits_and_its_cells_are_tuned_too(tunings, launches):
    def step(tokens):
        (x,) = tensors((tokens, K), requires_grad=True)
        launches.clear()
        ours, theirs = (
            torch.autograd.grad(f(x, weight).sin().sum(), (x, weight)) for f in (autogemm.linear, F.linear)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        return len(launches)

    (weight,) = tensors((N, K), requires_grad=True)
    assert (step(20), len(tunings)) == (1, 1)
    assert autogemm.wait() and step(20) == 3
    assert sorted(each.span.varies for each in split(x for _, x in store.everything())[1]) == ["k", "m"]


@pytest.mark.parametrize(
    ("varies", "function", "shapes"),
    [
        ("k", lambda a, b: a.T @ b, lambda size: ((size, N), (size, K))),
        ("batch", torch.bmm, lambda size: ((size, 4, K), (size, K, N))),
    ],
)
def test_one_graph_serves_every_k_or_batch(varies, function, shapes, tunings, launches):
    first = tensors(*shapes(5))
    for x in first:
        torch._dynamo.mark_dynamic(x, 0, min=2, max=16)
    compiled = torch.compile(function, backend=compile_graph)
    compiled(*first)
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in (2, 9, 16):
            compiled(*tensors(*shapes(size)))
        assert len(tunings) == 1 and autogemm.wait()
        tunings.clear(), launches.clear()
        for size in (2, 9, 16):
            torch.testing.assert_close(compiled(*tensors(*shapes(size))), function(*tensors(*shapes(size))))
    assert ([getattr(problem, varies) for problem in launches], tunings) == ([2, 9, 16], [])


def test_a_recompile_for_a_dynamic_size_tunes_and_races_nothing(tunings, fastest, launches):
    races, (w, b) = fastest(contest.FUSED), tensors((N, K), (N,))
    compiled = torch.compile(lambda x: F.linear(x, w, b).relu(), backend=compile_graph)
    for m in (6, 20):
        (x,) = tensors((m, K))
        torch.testing.assert_close(compiled(x), F.linear(x, w, b).relu())
    assert (len(tunings), len(races)) == (1, 1)
    assert autogemm.wait()
    compiled(x)
    assert (launches[-1].m, launches[-1].epilogue) == (20, "relu(acc + row0)")


@pytest.mark.parametrize("is_dynamic_at_once", [False, True])
@pytest.mark.parametrize("is_a_librarys", [False, True])
def test_many_dynamic_rows_keep_no_fusion_that_a_library_won(
    is_a_librarys, is_dynamic_at_once, fastest, monkeypatch
):
    def nearest(model, problem, find=contest.lookup.any_size):
        result = find(model, problem)
        return replace(result, finalists=(replace(result.winner, binary=None),)) if is_a_librarys else result

    monkeypatch.setattr(contest.lookup, "any_size", nearest)
    monkeypatch.setattr("autogemm.tuning.cost._FEW_ROWS", 2)
    fastest(contest.FUSED)
    w, b = tensors((N, K), (N,))
    compiled = torch.compile(lambda x: F.linear(x, w, b).relu(), backend=compile_graph)
    for m in (20,) if is_dynamic_at_once else (6, 20):
        (x,) = tensors((m, K))
        torch._dynamo.mark_dynamic(x, 0) if m == 20 else None
        y, code = run_and_get_code(compiled, x)
        torch.testing.assert_close(y, F.linear(x, w, b).relu())
        assert ("relu(acc" in code[-1]) == (m == 6 or not is_a_librarys)

    monkeypatch.setattr("autogemm.tuning.cost._FEW_ROWS", 64)
    torch._dynamo.reset()
    assert "relu(acc" in run_and_get_code(compiled, x)[1][-1]


def test_a_fusions_gain_is_over_the_code_that_it_replaced(monkeypatch):
    monkeypatch.setattr(race, "measure", lambda *_: {contest.FUSED: 10.0, contest.UNFUSED: 12.5})
    check(lambda x, w: F.linear(x, w).relu(), *tensors((6, K), (N, K)))
    assert [entry.speedup for entry in autogemm.summary() if entry.problem.epilogue] == [1.25]


def test_a_static_graph_takes_a_tables_kernel(tunings):
    api.run([Span(PROBLEM, "m", 1, 16)], CPU, effort="quick")
    tunings.clear()
    assert OURS in check(F.linear, *tensors((11, K), (N, K))) and not tunings


def test_with_no_budget_torch_runs_everything(tunings, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_BUDGET", "0")
    linear(6)
    assert OURS not in check(lambda x, w: F.linear(x, w).relu(), *tensors((7, K), (N, K))) and not tunings


def test_a_compile_shares_one_budget_and_the_costliest_goes_first(monkeypatch):
    asked = []
    monkeypatch.setenv("AUTOGEMM_BUDGET", "50")
    monkeypatch.setattr(awaited, "_tune", lambda spans, _, budget, *__: asked.append((spans, budget)))
    monkeypatch.setattr(serving, "server", serving.Server(512))  # it tunes again after its races
    x, small, large = tensors((6, K), (N, K), (4 * N, K))
    torch._dynamo.mark_dynamic(x, 0)
    check(lambda *all: ((all[0] @ all[1].T).relu(), (all[0] + 1) @ all[2].T), x, small, large)
    (_, first), (spans, second), *_ = asked
    assert [span.problem.n for span in spans] == [4 * N, N] and second < first <= 50


def test_a_compile_after_dynamos_reset_has_a_budget_of_its_own(monkeypatch):
    left = []

    def spend(graph, _):
        left.append(tuning.seconds_left())
        with tuning.spending():
            pass
        left.append(tuning.seconds_left())
        return graph

    monkeypatch.setenv("AUTOGEMM_BUDGET", "50")
    for _ in range(2):
        torch._dynamo.reset()  # which numbers the compiles from 0 again
        torch.compile(lambda x: x + 1, backend=spend)(torch.ones(1))
    assert left[0] == left[2] == 50 > max(left[1::2])


@pytest.mark.parametrize(
    ("name", "value"), [("AUTOGEMM_BUDGET", "-1"), ("AUTOGEMM_BUDGET", "1m"), ("AUTOGEMM_MAX_M", "0")]
)
def test_a_bad_setting_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    assert run("tune", "8x8x8").refused(2, name)


def test_what_is_recorded_is_what_tune_takes(tunings, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "record")
    untuned.path().unlink(missing_ok=True)
    for m in (6, 6, 20, 21):
        linear(m)
    check(lambda x, w, b: F.linear(x[:, 1:], w, b), *tensors((5, K + 1), (N, K), (N,)))
    listed = run("tune", untuned.path(), "--dry-run", "--json").json["problems"]
    assert [(each["m"], each["epilogue"], each["alignment"], each.get("varies")) for each in listed] == [
        (6, "", [16, 16, 16], None),
        (5, "acc + row0", [4, 16, 16], None),
        (96, "", [16, 16, 16], "m"),
    ]
    assert not tunings


def stored():
    return Series(tuple(store.ranges(CPU.model, Span(PROBLEM, "m", 1, 96))))


@pytest.fixture
def tabled():
    return Series(tuple(api.run([Span(PROBLEM, "m", 1, 96)], CPU, effort="quick")))


def test_a_bundle_carries_a_table_to_a_strict_server(tabled, launches, tmp_path, monkeypatch):
    assert "1 table and 1 kernel" in run("export", tmp_path / "tuned.zip").out
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "server"))
    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    assert "1 result added" in run("import", tmp_path / "tuned.zip").out
    assert "1 already there" in run("import", tmp_path / "tuned.zip").out
    run("cache", "prune")
    Gemm.forget_routes()
    linear(17), linear(LARGE + 1)
    assert [problem.m for problem in launches] == [17] and stored() == tabled
    with pytest.raises(autogemm.AutogemmError, match="not tuned"):
        linear(97)


def test_an_import_fills_the_cells_that_a_local_table_lacks(tabled, tmp_path):
    run("export", tmp_path / "tuned.zip")
    for each in tabled.ranges[:3]:
        store.remove(CPU.model, each)
    assert "1 replaced" in run("import", tmp_path / "tuned.zip").out
    assert stored() == tabled
    assert binaries.is_present(tabled.ranges[0].winner.binary)


def test_c_chooses_from_the_table(tabled, tmp_path):
    run("export", tmp_path / "tuned.zip")
    zipfile.ZipFile(tmp_path / "tuned.zip").extractall(tmp_path)
    (tmp_path / "main.c").write_text("""
#include <stdio.h>
#include "include/autogemm_kernels.h"
int main(void) {
  const int asked[][2] = {{1, 8}, {17, 8}, {48, 8}, {70, 8}, {500, 8}, {17, 16}};
  for (int i = 0; i < 6; ++i) {
    const autogemm_kernel* found = autogemm_choose(&autogemm_kernels[0], asked[i][0], asked[i][1], 1);
    printf("%d ", found ? found->m : 0);
  }
}
""")
    subprocess.run(["gcc", "-Wall", "-Werror", "main.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", text=True).split() == ["1", "32", "48", "0", "0", "0"]


def test_show_and_report_have_the_table(tabled, tmp_path):
    rows = [line.split() for line in run("show", f"20x{N}x{K}").out.splitlines()]
    assert ["1-48", "2.00×", "to", "2.00×", "planted", "none"] in rows and ["49-96", "torch"] in rows
    assert run("show", "--json").json["tables"] == json.loads(json.dumps([tabled.to_json()]))
    assert run("show", f"97x{N}x{K}").refused(1, "no result is stored")
    run("report", "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "at M from 1 to 96" in page and page.count("<svg") == 1

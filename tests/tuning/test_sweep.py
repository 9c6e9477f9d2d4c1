"""Tables, on a made-up GPU whose kernels' times are staircases and whose torch rises smoothly."""

import math
from dataclasses import replace

import pytest
from scripted import ScriptedMachines

from autogemm import Problem
from autogemm.cache import cards, store
from autogemm.cache.bundle.contents import Bundle, merge
from autogemm.cache.lookup import lookup
from autogemm.cache.series import Series
from autogemm.device import Device
from autogemm.families import Launcher, LibraryFamily
from autogemm.kernel import Candidate, Failure, Kernel, Tiling
from autogemm.problem.span import Span, cells, octaves
from autogemm.settings import BRIEF
from autogemm.tuning import toolchain
from autogemm.tuning.goal import Goal
from autogemm.tuning.search import Evaluator
from autogemm.tuning.session import Session
from autogemm.tuning.sweep import MARGIN

pytestmark = pytest.mark.usefixtures("empty_cache")

GPU = Device("Made-up H200", "sm_90a", 132, 227 << 10, 60 << 20, 4814, 1.98, index=0)
SPAN = Span(Problem(24, 5120, 3584), "m", 1, 4096)
TILES = {f"{m}x{n}": (m, n) for m, n in ((16, 40), (64, 40), (128, 80), (128, 160), (128, 256))}


class Tiles(LibraryFamily):
    def candidates(self, problem, device):
        return [
            Candidate(Kernel("tiles", name, {"name": name}), tiling=Tiling(*TILES[name], 64))
            for name in TILES
        ]

    def launcher(self, candidate, problem, matrices):
        return Launcher(print)


def true_us(problem, name):
    if name == "torch":
        return (11.5 + problem.m * 0.052) * problem.k / 3584 * problem.batch
    m, n = TILES[name]
    waves = math.ceil(math.ceil(problem.m / m) * math.ceil(problem.n / n) * problem.batch / GPU.sm_count)
    return (3 + waves * max(7, m * n * 0.00122)) * problem.k / 3584


class Scripted(Evaluator):
    def __init__(self, fault=lambda problem, name: None, noise=0.0):
        self.fault, self.noise, self.verified = fault, noise, set()

    def trial(self, problem, trial):
        name = trial.candidate.kernel.name
        self.verified.add((problem, name))
        if failure := self.fault(problem, name):
            return replace(trial, failure=failure)
        return replace(trial, time_us=true_us(problem, name))

    def race(self, problem, trials, seconds=0):
        return [
            replace(x, time_us=true_us(problem, x.candidate.kernel.name), noise=self.noise) for x in trials
        ]


def sweep(span=SPAN, evaluator=None, effort="quick"):
    where = ScriptedMachines(evaluator or Scripted())
    session = Session([GPU], {"tiles": Tiles()}, effort, None, lambda _: None, where)
    return Series(tuple(session.tune([span])))


def winners(table):
    return {each.kernel for each in table.ranges}


def lacks(table, span):
    return store.lacking(span, list(table.ranges), bool)


def test_cells_tile_the_sizes_and_end_at_edges_of_tiles():
    found = list(cells(1, 20000))
    assert [first for first, _ in found] == [1, *(last + 1 for _, last in found[:-1])]
    assert all(last % (64 if last > 256 else 8) == 0 for _, last in found[1:])
    assert list(cells(100, 129)) == [(97, 128), (129, 160)]


def test_no_size_loses_and_many_gain():
    table, gains = sweep(), []
    for m in range(1, 4097):
        name = next(each.kernel for each in table.ranges if m <= each.span.last)
        gains.append(true_us(SPAN.at(m), "torch") / true_us(SPAN.at(m), name))
    assert min(gains) == 1 and sum(gain > 1 + MARGIN for gain in gains) > len(gains) / 4
    assert len(winners(table)) > 3


def test_the_store_serves_from_it_and_not_past_it():
    sweep()
    assert lookup(GPU.model, SPAN.at(1)).result.kernel == "16x40"
    assert lookup(GPU.model, SPAN.at(4096)).result.is_finished
    assert lookup(GPU.model, SPAN.at(4097)).result is None


def test_a_winner_is_verified_at_both_ends_of_its_range():
    evaluator = Scripted()
    won = [each for each in sweep(evaluator=evaluator).ranges if not each.winner.is_torch]
    ends = {(SPAN.at(m), each.kernel) for each in won for m in (each.span.first, each.span.last)}
    assert won and ends <= evaluator.verified


def test_a_lead_within_the_noise_goes_to_torch():
    assert winners(sweep(evaluator=Scripted(noise=0.4))) == {"torch"}


class Skewed(Scripted):
    """Every kernel has this speed-up over torch, by M."""

    def __init__(self, speedup):
        super().__init__()
        self.speedup = speedup

    def race(self, problem, trials, seconds=0):
        return [replace(x, time_us=10 * self.speedup(problem.m) if x.is_torch else 10) for x in trials]


@pytest.mark.parametrize(
    ("at_first", "at_last", "is_taken"), [(1.3, 0.998, True), (1.01, 1.01, False), (1.3, 0.99, False)]
)
def test_a_kernel_must_lead_on_average_and_lose_nowhere(at_first, at_last, is_taken):
    sweep(replace(SPAN, first=9, last=16), Skewed(lambda m: at_first if m == 9 else at_last))
    assert lookup(GPU.model, SPAN.at(12)).result.winner.is_torch is not is_taken


def test_a_kernel_that_leads_only_late_in_a_cell_gets_that_part():
    table = sweep(replace(SPAN, first=97, last=128), Skewed(lambda m: m / 112))
    assert [(x.span.first, x.span.last, not x.winner.is_torch) for x in table.ranges] == [
        (97, 120, False),
        (121, 128, True),
    ]


def test_a_spike_in_torchs_time_wins_a_kernel_none_of_the_dip_after_it():
    sweep(replace(SPAN, first=1025, last=1280), Skewed(lambda m: 1.26 if m < 1060 else 0.95 + (m > 1200) / 8))
    assert lookup(GPU.model, SPAN.at(1091)).result.winner.is_torch


def test_a_dip_in_torchs_time_within_a_cell_is_left_to_torch():
    sweep(replace(SPAN, first=449, last=512), Skewed(lambda m: 0.96 if 464 <= m <= 480 else 1.05))
    assert lookup(GPU.model, SPAN.at(479)).result.winner.is_torch


def test_a_kernel_that_is_wrong_at_one_size_loses_all_its_ranges():
    assert "16x40" in winners(sweep(replace(SPAN, last=8)))
    evaluator = Scripted(lambda problem, name: name == "16x40" and problem.m == 9 and Failure("wrong", "off"))
    table = sweep(evaluator=evaluator)
    assert "16x40" not in winners(table) and not lacks(table, SPAN)


def test_where_torch_is_wrong_a_kernel_needs_no_lead():
    table = sweep(evaluator=Scripted(lambda _, name: name == "torch" and Failure("wrong", "off")))
    assert "torch" not in winners(table) and lookup(GPU.model, SPAN.at(100)).result.is_torch_wrong


def test_too_little_memory_ends_a_table_and_the_next_run_goes_on(caplog):
    table = sweep(
        evaluator=Scripted(lambda problem, _: problem.m > 300 and Failure("resources", "out of memory"))
    )
    assert table.span.last == 256 and "out of memory" in caplog.text
    evaluator = Scripted()
    assert sweep(evaluator=evaluator).span.last == 4096
    assert min(problem.m for problem, _ in evaluator.verified) == 257


def test_a_finished_table_is_not_swept_again():
    first, evaluator = sweep(), Scripted()
    assert sweep(evaluator=evaluator) == first and not evaluator.verified


def test_a_stale_range_serves_until_it_is_renewed_and_a_renewal_resumes(monkeypatch):
    old, tools = sweep(), toolchain.current()
    monkeypatch.setattr(toolchain, "current", lambda _: {**tools, "torch": "99"})
    part = sweep(SPAN, Scripted(lambda problem, _: problem.m > 300 and Failure("resources", "full")))
    assert all(x.toolchain["torch"] == "99" if x.span.last <= 256 else x in old.ranges for x in part.ranges)
    assert not lacks(part, SPAN)
    evaluator = Scripted()
    assert {each.toolchain["torch"] for each in sweep(SPAN, evaluator).ranges} == {"99"}
    assert min(problem.m for problem, _ in evaluator.verified) == 257


def test_a_search_at_one_size_and_the_range_around_it_are_both_kept():
    (own,) = sweep(Span.exactly(SPAN.at(1))).ranges
    table = sweep(replace(SPAN, last=8))
    assert [(x.span.first, x.span.last) for x in table.ranges] == [(1, 1), (2, 8)]
    assert lookup(GPU.model, SPAN.at(1)).result == own and len(own.trials) > 1


@pytest.mark.parametrize(
    "span",
    [
        Span(Problem(2048, 5120, 77, layout="crr"), "k", 1, 512),
        Span(Problem(16, 5120, 3584, batch=2), "batch", 1, 8),
    ],
    ids=str,
)
def test_other_sizes_vary_too(span):
    assert not lacks(sweep(span), span)
    problem = span.at(span.last - 1)
    assert lookup(GPU.model, problem).result.problem == span.at(span.last)
    assert lookup(GPU.model, problem.replace(n=4096)).result is None


@pytest.mark.parametrize(
    "damage", [('"size":8,', '"size":99,'), ('"varies":"m"', '"varies":"n"'), ("{", "[")]
)
def test_a_damaged_range_is_said_and_made_again(damage, caplog):
    whole, path = sweep(), store.path(GPU.model, replace(SPAN, first=2, last=8))
    path.write_text(path.read_text().replace(*damage, 1))
    assert lookup(GPU.model, SPAN.at(5)).result is None and "is damaged" in caplog.text
    assert sweep() == whole


def test_torch_wins_no_cell_that_was_lost_after_the_plan_was_made(monkeypatch):
    """Another rank had filled the table by then, so nothing was built."""
    answers = iter([SPAN.cells(), [], SPAN.cells()])
    monkeypatch.setattr(Goal, "undone", lambda *_: next(answers))
    assert not sweep().ranges


def test_a_card_of_unknown_rates_is_measured_before_any_candidate_is_ranked(empty_cache):
    unknown, were_known = replace(GPU, name="Made up"), []

    class Watched(Tiles):
        def candidates(self, problem, device):
            were_known.append(cards.load(device) is not None)
            return super().candidates(problem, device)

    where = ScriptedMachines(Scripted())
    Session([unknown], {"tiles": Watched()}, "quick", None, lambda _: None, where).tune([SPAN])
    assert were_known and all(were_known)


def test_a_brief_search_takes_octaves_loses_at_no_size_and_comes_near_a_quick_one():
    brief = sweep(evaluator=(few := Scripted()), effort=BRIEF)
    assert not lacks(brief, SPAN) and all(each.is_brief for each in brief.ranges)
    assert any(len(each.span.cells()) > 1 for each in brief.ranges)
    for each in brief.ranges:
        for problem in map(SPAN.at, range(each.span.first, each.span.last + 1)):
            assert true_us(problem, each.winner.candidate.kernel.name) <= 1.005 * true_us(problem, "torch")
    quick = sweep(evaluator=(many := Scripted()))
    assert not lacks(quick, SPAN) and not any(each.is_brief for each in quick.ranges)
    assert len(few.verified) < len(many.verified)

    def total_us(table):
        sized = (
            (SPAN.at(m), each) for each in table.ranges for m in range(each.span.first, each.span.last + 1)
        )
        return sum(true_us(problem, each.winner.candidate.kernel.name) / problem.m for problem, each in sized)

    assert total_us(brief) < 1.005 * total_us(quick)
    assert sweep(evaluator=(none := Scripted()), effort=BRIEF) == quick and not none.verified


def test_a_wider_search_of_one_cell_leaves_no_gap_in_a_brief_octave():
    wide = next(x.span for x in sweep(effort=BRIEF).ranges if len(x.span.cells()) > 1)
    table = sweep(wide.cells()[0])
    assert not lacks(table, SPAN)
    assert all(each.is_brief != (wide.first <= each.span.first <= wide.last) for each in table.ranges)


def test_a_brief_octave_serves_until_all_its_cells_are_searched_anew():
    brief = sweep(effort=BRIEF)
    wide = next(x.span for x in brief.ranges if len(x.span.cells()) > 1)
    short = Scripted(lambda problem, _: Failure("resources", "no memory") if problem.m == wide.last else None)
    assert sweep(wide, short) == brief


def test_cells_join_up_to_each_power_of_two_and_not_across_a_gap():
    some = [cell for cell in replace(SPAN, last=320).cells() if cell.last != 192]
    ends = [(each.first, each.last) for each in octaves(some)]
    assert ends == [
        (1, 1),
        (2, 8),
        (9, 16),
        (17, 32),
        (33, 64),
        (65, 128),
        (129, 160),
        (193, 256),
        (257, 320),
    ]


@pytest.mark.parametrize("replace_local", [False, True])
@pytest.mark.parametrize("is_ours_brief", [False, True])
def test_an_import_takes_a_brief_octave_whole_or_not_at_all(
    is_ours_brief, replace_local, tmp_path, monkeypatch
):
    wide = next(x.span for x in sweep(effort=BRIEF).ranges if len(x.span.cells()) > 1)
    sides = [(wide, None, BRIEF), (wide.cells()[0], None, "quick")][:: -1 if is_ours_brief else 1]
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "theirs"))
    theirs = Bundle({}, {}, results=[(GPU.model, each) for each in sweep(*sides[0]).ranges])
    monkeypatch.setenv("AUTOGEMM_CACHE_DIR", str(tmp_path / "ours"))
    ours = sweep(*sides[1]).ranges
    merge(theirs, replace_local)
    is_replaced = replace_local and not is_ours_brief
    wanted = [result for _, result in theirs.results] if is_replaced else [*ours]
    assert store.ranges(GPU.model, wide) == wanted

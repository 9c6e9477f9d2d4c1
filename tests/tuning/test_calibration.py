"""A card's own rates. The cards are made up, and sustain about what is published for their namesakes."""

import contextlib
import time
from dataclasses import replace

import pytest

from autogemm import Problem, cache
from autogemm.cache import cards, upkeep
from autogemm.device import CPU, REFERENCE, Device
from autogemm.families.triton import TritonFamily
from autogemm.kernel import Failure
from autogemm.tuning import calibration, cost
from autogemm.tuning.beside.paused import Paused
from autogemm.tuning.machines import Deadline, Machines
from autogemm.tuning.search import Evaluator

pytestmark = pytest.mark.usefixtures("empty_cache")

H20 = Device("NVIDIA H20", "sm_90a", 78, 227 << 10, 60 << 20, 4023, 1.98, index=0)
RTX_3090 = Device("NVIDIA GeForce RTX 3090", "sm_86", 82, 99 << 10, 6 << 20, 936, 1.70, index=0)
LARGE, THIN = Problem(8192, 8192, 8192), Problem(1, 16384, 16384)


class Card(Machines, Evaluator):
    """It is its own worker. `spoil` changes the times of each race."""

    def __init__(self, device, tflops, gbps, spoil=lambda twins: twins):
        self.device, self._rates, self._spoil, self.asked = device, (tflops, gbps), spoil, []

    def evaluator(self, device, interrupt):
        self.asked.append("open")
        return contextlib.nullcontext(self)

    def trial(self, problem, trial):
        self.asked.append("trial")
        tflops, gbps = self._rates
        return replace(trial, time_us=max(problem.flops / tflops / 1e6, problem.bytes_moved / gbps / 1e3))

    def race(self, problem, trials, seconds):
        self.asked.append("race")
        return self._spoil([Card(self.device, *self._rates).trial(problem, trial) for trial in trials])

    def calibrate(self):
        calibration.calibrate([self.device], self, Deadline())
        return self


def next_process():
    cards._found.clear()
    calibration._tried.clear()


@pytest.mark.parametrize(
    ("device", "tflops", "gbps", "tensor_flop"),
    [(H20, 140, 3400, 1024), (RTX_3090, 62, 700, 512), (RTX_3090, 77, 880, 512)],
)
def test_the_rates_are_measured_once_for_a_model_and_bound_the_floor(device, tflops, gbps, tensor_flop):
    assert cost.floor_us(LARGE, device) < 0.8 * LARGE.flops / tflops / 1e6
    Card(device, tflops, gbps).calibrate()
    next_process()
    assert not Card(other := replace(device, index=1), 1, 1).calibrate().asked
    assert (cost.rates(other).tensor_flop, cost.rates(other).bandwidth_gbs) == (
        tensor_flop,
        device.bandwidth_gbs,
    )
    assert 0.9 < cost.floor_us(LARGE, other) / (LARGE.flops / tflops / 1e6) < 1


def test_a_card_that_its_power_holds_to_little_over_half_its_peak_keeps_that_peak():
    Card(device := replace(H20, name="NVIDIA H800", sm_count=132), 590, 3400).calibrate()
    assert cost.rates(device).tensor_flop == 4096
    assert 0.9 < cost.floor_us(LARGE, device) / (LARGE.flops / 590e6) < 1


def test_the_real_worker_gives_both_rates(planted, monkeypatch):
    monkeypatch.setattr(calibration, "needs_measuring", lambda _: True)
    monkeypatch.setattr(calibration, "_MOST_NOISE", 1e9)
    for name in ("PRODUCT", "STREAM"):
        monkeypatch.setattr(calibration, name, Problem(64, 64, 64, dtype="fp16"))
    calibration.calibrate([CPU], Machines(), Deadline())
    assert cards.load(CPU)


@pytest.mark.parametrize("reported", [100, 4023])
def test_a_bandwidth_that_belies_the_drivers_takes_its_place(reported):
    Card(device := replace(H20, bandwidth_gbs=reported), 140, 500).calibrate()
    assert 0.8 < cost.floor_us(THIN, device) / (THIN.bytes_moved / 500e3) < 1


def test_no_estimate_is_faster_than_the_card():
    def fastest():
        return min(cost.estimate_us(LARGE, H20, each) for each in TritonFamily().offers(LARGE, H20))

    before = fastest()
    Card(H20, 140, 3400).calibrate()
    assert before < LARGE.flops / (1024 * 78 * 1980) < fastest()


@pytest.mark.parametrize(("device", "tflops", "tops"), [(RTX_3090, 70, 284), (H20, 140, 296)])
def test_int8_has_its_published_rate(device, tflops, tops):
    Card(device, tflops, 800).calibrate()
    rate = cost.tensor_rate(Problem(64, 64, 64, dtype="int8"), device, cost.rates(device))
    assert rate * device.sm_count * device.clock_ghz / 1e3 == pytest.approx(tops, rel=0.1)


def test_what_a_graph_needs_is_the_same_before_and_after():
    small = Problem(256, 256, 256)
    before = cost.can_repay(small, H20), cost.least_us(LARGE, H20)
    Card(H20, 10, 100).calibrate()
    assert (cost.can_repay(small, H20), cost.least_us(LARGE, H20)) == before


@pytest.mark.parametrize(
    "device",
    [
        *(
            replace(H20, name=f"NVIDIA {x}")
            for x in ("H200", "H100 80GB HBM3", "GH200 480GB", "A100-SXM4-80GB")
        ),
        REFERENCE["sm_86"],
        CPU,
    ],
    ids=lambda device: device.name,
)
def test_a_card_that_is_known_or_absent_is_never_measured(device):
    before = cost.rates(device)
    assert not Card(device, 10, 100).calibrate().asked
    cards.save(device, cards.Sustained(10, 100))
    assert cost.rates(device) == before


def test_a_slice_of_a_known_card_is_measured():
    assert Card(replace(H20, name="NVIDIA H100 80GB HBM3 MIG 1g.10gb"), 90, 350).calibrate().asked


@pytest.mark.parametrize(
    "spoil",
    [
        lambda twins: [replace(twin, noise=0.05) for twin in twins],
        lambda twins: [twins[0], replace(twins[1], time_us=1.2 * twins[1].time_us)],
        lambda _: Failure("resources", "out of memory"),
    ],
)
def test_a_spoiled_timing_is_not_stored_and_the_next_process_tries_again(spoil):
    Card(H20, 70, 1700, spoil).calibrate()
    assert not cards.load(H20) and not Card(H20, 140, 3400).calibrate().asked
    next_process()
    Card(H20, 140, 3400).calibrate()
    assert cards.load(H20).tflops == pytest.approx(140)


@pytest.mark.parametrize("is_outlasted", [False, True])
def test_beside_a_program_only_a_timing_within_its_pause_counts(is_outlasted):
    card = Card(H20, 140, 3400)

    @contextlib.contextmanager
    def pause(_seconds):
        card.asked.append("pause")
        yield time.monotonic() + (-1 if is_outlasted else 1000)

    card.evaluator = lambda *_: contextlib.nullcontext(Paused(card, pause))
    assert card.calibrate().asked[:3] == ["trial", "pause", "race"]
    assert card.asked.count("pause") == card.asked.count("race")
    assert (cards.load(H20) is None) == is_outlasted


@pytest.mark.parametrize("content", ["{", '{"format": 2, "tflops": 0, "gbps": 1}', '{"format": 2}'])
def test_a_damaged_entry_is_measured_again(content):
    Card(H20, 10, 100).calibrate()
    (entry,) = upkeep.files("cards")
    entry.write_text(content)
    next_process()
    assert cost.rates(H20).tensor_flop == 4096
    Card(H20, 140, 3400).calibrate()
    assert cost.rates(H20).tensor_flop == 1024 and entry.parent == cache.root() / "cards"

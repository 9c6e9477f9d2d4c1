import pytest

from autogemm.tuning.timer import summarise


def test_a_jump_of_the_clock_does_not_pick_the_winner():
    """The first is 2% faster throughout, but the clock fell just before its turn in the middle round."""
    rounds = [[98, 100]] * 4 + [[98 * 1.15, 100]] + [[98 * 1.15, 100 * 1.15]] * 4
    first, second = summarise(rounds)
    assert first.time_us / second.time_us == pytest.approx(0.98)


def test_noise_is_what_the_clock_does_not_explain():
    steady = summarise([[10 * level, 20 * level] for level in (1, 1.1, 1.2, 1.3, 1.4)])
    jittery = summarise([[10 + jitter, 20 - jitter] for jitter in (-2, -1, 0, 1, 2)])
    assert [timing.time_us for timing in steady] == pytest.approx([12, 24])
    assert max(timing.noise for timing in steady) < 1e-9 < 0.05 < min(timing.noise for timing in jittery)

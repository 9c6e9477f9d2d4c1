"""Seeded random calls on every route that a CPU has. tests/gpu/test_routes_gpu.py makes thousands."""

import pytest
from routes import faults

pytestmark = pytest.mark.usefixtures("no_results")


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_every_route_gives_the_same_values_or_the_same_refusal(first, planted, launches):
    assert [fault for seed in range(first, first + 40) for fault in faults(seed, "cpu", "aot_eager")] == []
    assert launches


def test_the_backend_does_too(planted):
    assert [fault for seed in range(120, 128) for fault in faults(seed, "cpu", "autogemm")] == []

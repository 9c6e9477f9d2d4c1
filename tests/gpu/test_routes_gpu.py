"""Seeded random calls on every route. ROUTE_CASES sets how many; pytest-xdist shares them out."""

import os

import pytest
from routes import faults

pytestmark = pytest.mark.gpu

CASES, TOGETHER = int(os.environ.get("ROUTE_CASES", 200)), 25


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("first", range(0, CASES, TOGETHER))
def test_every_route_gives_the_same_values_or_the_same_refusal(first, launches):
    found = [fault for seed in range(first, first + TOGETHER) for fault in faults(seed, "cuda", "autogemm")]
    assert not found, "\n".join(found)
    assert launches

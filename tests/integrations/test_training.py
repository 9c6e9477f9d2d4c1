"""A whole run of training, with every fusion that is found."""

import pytest
import torch
from training import llama, losses

from autogemm.inductor.backend import compile_graph
from autogemm.inductor.select import contest

pytest_plugins = ["compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_compiler", "fixed_times")


def test_a_small_llama_follows_stocks_losses(fastest, launches):
    fastest(contest.FUSED)
    stock, ours = (llama(16, 1, "cpu") for _ in range(2))
    ours.compile(backend=compile_graph)
    expected, found = (losses(model, 3, 16, 3e-3) for model in (stock, ours))
    assert expected[-1] < expected[0] - 1 and any("silu_grad" in problem.epilogue for problem in launches)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)

"""`ray="local"`, on this machine's GPUs."""

import pytest
import torch
from ray_nodes import TOKEN

import autogemm
from autogemm import device
from autogemm.cache import binaries

pytestmark = pytest.mark.gpu


def test_what_a_local_cluster_tunes_serves_this_process(empty_cache, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)  # or Ray would save one in the home folder
    results = autogemm.tune("16x4096x4096", effort="quick", ray="local")
    assert {result.gpu for result in results} == {gpu.name for gpu in device.gpus()}
    for result in results:
        assert result.measured and result.best_generated and not result.failures
        assert all(binaries.is_present(trial.binary) for trial in result.finalists)

    monkeypatch.setenv("AUTOGEMM_MODE", "strict")
    x, weight = (torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16) for rows in (16, 4096))
    torch.testing.assert_close(autogemm.linear(x, weight), x @ weight.T, atol=0.5, rtol=0.02)

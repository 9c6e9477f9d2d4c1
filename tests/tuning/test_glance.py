"""The short search that a first compile waits for."""

from unittest import mock

import pytest

from autogemm import Problem, device
from autogemm.problem.span import Span
from autogemm.tuning import api
from autogemm.tuning.beside.messages import Request
from autogemm.tuning.beside.tuner import Tuner


@pytest.mark.parametrize(("arch", "has_ampere"), [("sm_90a", False), ("sm_80", True)])
def test_it_leaves_out_a_family_that_is_outclassed(monkeypatch, arch, has_ampere):
    monkeypatch.setattr(api, "run_each", run := mock.Mock())
    spans = [Span.exactly(Problem(16, 4096, 4096))]
    Tuner(None, device.REFERENCE[arch])._search(Request("build", spans, is_awaited=True, hurries=True))
    run.assert_called_once()
    assert ("ampere" in run.call_args.kwargs["families"]) == has_ampere

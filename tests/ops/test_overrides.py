"""The tensor functions under torch.fx and `__torch_function__`, and in the place of torch's own."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from random_calls import Caller
from routes import choose_without_timing, tune_at_once, wrongness
from torch.overrides import TorchFunctionMode

import autogemm

LEGAL = [call for seed in range(60) if (call := Caller(seed, "cpu").call()).expected is not None]
CALLS = [call for call in LEGAL if call.out is None and not call.autocast]
X, WEIGHT = torch.randn(3, 4), torch.randn(5, 4)


@pytest.fixture(params=["kernel", "torch wins", "no family"])
def served(request, monkeypatch, no_results):
    if request.param != "no family":
        request.getfixturevalue("planted")
        tuner = choose_without_timing if request.param == "kernel" else lambda *_: None
        tune_at_once(monkeypatch, tuner)
    return request.param


def test_the_calls_cover_every_function():
    assert len({call.function for call in CALLS}) == 8


class Calling(torch.nn.Module):
    def __init__(self, call):
        super().__init__()
        self.call = call
        self.weights = torch.nn.ModuleList(x for x in call.args if isinstance(x, autogemm.QuantizedWeight))

    def forward(self, x):
        return self.call.function(x, *self.call.args[1:], **self.call.kwargs)


def test_torch_fx_records_each_as_one_node():
    for call in CALLS:
        traced = torch.fx.symbolic_trace(Calling(call))
        assert [node.target for node in traced.graph.nodes if node.op == "call_function"] == [call.function]
        assert wrongness(call, traced(call.args[0]), None) is None


def test_a_mode_sees_the_function_and_may_replace_torchs_with_it(served, launches):
    seen = []

    class Replacing(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return (autogemm.linear if function is F.linear else function)(*args, **(kwargs or {}))

    with Replacing():
        results = autogemm.linear(X, WEIGHT), F.linear(X, WEIGHT)
    assert seen == [autogemm.linear, F.linear] and len(launches) == 2 * (served == "kernel")
    torch.testing.assert_close(results, (X @ WEIGHT.T,) * 2)


def test_a_subclass_sees_torchs_operations_and_may_send_them_back(served):
    seen = []

    class Weight(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            if function is F.linear:
                return autogemm.linear(*args)
            return super().__torch_function__(function, types, args, kwargs)

    torch.testing.assert_close(autogemm.linear(X, WEIGHT.as_subclass(Weight)), X @ WEIGHT.T)
    assert seen.count(F.linear) == 1


@pytest.mark.parametrize("served", ["torch wins", "no family"], indirect=True)
def test_in_the_place_of_torchs_own_none_calls_itself(served, monkeypatch, request):
    importlib.import_module("torch._inductor.lowering")  # it names its kernels after torch's functions
    request.addfinalizer(torch._dynamo.trace_rules.clear_lru_cache)  # it may list them while they are ours
    replacements = {
        autogemm.matmul: [(torch, "matmul"), (torch, "mm"), (torch, "bmm"), (torch, "_int_mm")],
        autogemm.addmm: [(torch, "addmm"), (torch, "baddbmm")],
        autogemm.linear: [(F, "linear")],
        autogemm.scaled_mm: [(torch, "_scaled_mm")],
        autogemm.grouped_mm: [(torch, "_grouped_mm")],
    }
    replacements[autogemm.matmul].append((torch.Tensor, "__matmul__"))
    for function, places in replacements.items():
        for place in places:
            monkeypatch.setattr(*place, function)
    for call in CALLS:
        assert wrongness(call, call.function(*call.args, **call.kwargs), None) is None
    layer = torch.nn.Linear(4, 5)
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager", fullgraph=True)(X), layer(X))


def test_a_row_count_that_depends_on_data_compiles_whole():
    def model(x, keep):
        rows = x[keep]
        return autogemm.linear(rows, WEIGHT, WEIGHT[None, :, 0], residual=autogemm.matmul(rows, WEIGHT.T))

    keep = torch.tensor([True, False, True])
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(X, keep), model(X, keep))

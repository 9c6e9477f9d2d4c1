"""Packed experts against a stand-in for vLLM's layer. test_vllm.py has vLLM's own loader and methods."""

import contextlib
import gc
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from closeness import assert_close, randn
from quantized_checkpoints import words, written
from torch import nn

from autogemm.errors import InputError
from autogemm.inductor.select import race
from autogemm.integrations.vllm import engine, packed_experts, repacking, rivals, schemes
from autogemm.runtime import serving
from autogemm.tuning import awaited

E, H, I, TOP = 4, 128, 64, 2  # noqa: E741
SHAPES = {"w13_": (2 * I, H), "w2_": (H, I)}


class Modular:
    is_monolithic = staticmethod(lambda: False)


class Monolithic:
    is_monolithic = staticmethod(lambda: True)


@pytest.fixture(autouse=True)
def times(monkeypatch, empty_cache, interpreted):
    """Of vLLM's kernel in the races to come, in which ours takes 1."""
    found = []

    def measure(_timer, contenders, _device):
        return dict(zip(contenders, (1.0, found.pop(0) if found else 2.0), strict=True))

    for module, names in {
        "config": {"get_current_vllm_config": dict},
        "forward_context": {"set_forward_context": lambda *_: contextlib.nullcontext()},
        "model_executor.layers.fused_moe.config": {"FUSED_MOE_UNQUANTIZED_CONFIG": None},
        "model_executor.layers.fused_moe.modular_kernel": {"FusedMoEExpertsModular": Modular},
    }.items():
        monkeypatch.setitem(sys.modules, f"vllm.{module}", SimpleNamespace(**names))
    monkeypatch.setattr(race, "measure", measure)
    monkeypatch.setattr(awaited, "tune_missing", lambda *_: True)  # the interpreter has won at each size
    monkeypatch.setattr(rivals, "_version", lambda: "0")
    monkeypatch.setattr(rivals, "_SAMPLED", (1,))
    monkeypatch.setattr(serving, "server", serving.Server(4))
    monkeypatch.setattr(packed_experts, "_PIECE_BYTES", 3 * H * I)  # three experts, and then one
    return found


def route(_x, logits):
    top, ids = logits.float().topk(TOP)
    return top.softmax(-1), ids.int()


class AutoGPTQMoEMethod:
    """As a kernel does, it spoils the checkpoint's tensors, pads a size, and holds its layer."""

    experts_cls, skip_forward_padding, has_unpadded_output, gain = Modular, False, False, 1
    is_monolithic = property(lambda self: self.experts_cls.is_monolithic())

    def __init__(self):
        self.processed = []

    def process_weights_after_loading(self, layer):
        self.layer, layer.moe_config.hidden_dim = layer, 2 * H
        self.processed.append(weakref.ref(layer.w13_qweight.zero_()))

    def apply(self, layer, x, topk_weights, topk_ids, shared_experts, shared_experts_input):
        ids = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids].where(topk_ids >= 0, -1)
        w1, w2, b1, b2 = (each[ids] for each in layer.plain)
        gate, up = (torch.einsum("th,tkih->tki", x.float(), w1) + b1).chunk(2, -1)
        rows = torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, w2) + b2
        return (rows * (topk_weights * (ids >= 0) * self.gain)[..., None]).sum(1).bfloat16()

    def apply_monolithic(self, layer, x, logits):
        return AutoGPTQMoEMethod.apply(self, layer, x, *route(x, logits), None, None)


def load(layer, scale=0.1):
    """Its biases count only if the checkpoint has them."""
    weights, biases = [], []
    for prefix, shape in SHAPES.items():
        tensors, values = zip(*(written(randn(*shape, scale=scale), "gptq") for _ in range(E)), strict=True)
        stacks = {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}
        for name, x in (stacks | {"bias": randn(E, shape[0])}).items():
            layer.register_parameter(prefix + name, nn.Parameter(x, requires_grad=False))
            getattr(layer, prefix + name).is_transposed = True
        weights.append(torch.stack(values))
        biases.append(getattr(layer, f"{prefix}bias") * (f"{prefix}bias" in layer._loaded_expert_biases))
    layer.plain = *weights, *biases


def build(**changes):
    """`changes` are by their paths from the layer, with two underscores between the names."""
    ranks = SimpleNamespace(dp_size=1, pcp_size=1, sp_size=1, enable_eplb=False)
    sizes = {"hidden_dim": H, "intermediate_size_per_partition": I, "router_logits_dtype": torch.bfloat16}
    silu, layer = SimpleNamespace(value="silu"), nn.Module()
    layer.moe_config = SimpleNamespace(moe_parallel_config=ranks, activation=silu, has_bias=False, **sizes)
    vars(layer).update(global_num_experts=E, top_k=TOP, expert_map=None, params_dtype=torch.bfloat16)
    vars(layer).update(apply_router_weight_on_input=False, _loaded_expert_biases=set())
    layer.quant_method = AutoGPTQMoEMethod()
    for path, value in changes.items():
        *holders, name = path.split("__")
        holder = layer
        for each in holders:
            holder = getattr(holder, each)
        setattr(holder, name, value)
    load(layer)
    runner = nn.ModuleDict({"routed_experts": layer})
    runner.router = SimpleNamespace(select_experts=route)
    return runner, layer


def start(model, layer):
    """Tells whether the layer is ours."""
    packed_experts.offer(model)
    layer.quant_method.process_weights_after_loading(layer)
    engine.end()
    return bool(repacking.taken(model))


def assert_right(layer, tokens=5):
    x = randn(tokens, H)
    weights, ids = route(x, torch.rand(tokens, layer.global_num_experts))
    ids[-1] = -1
    given = {"topk_weights": weights, "topk_ids": ids, "shared_experts": None, "shared_experts_input": None}
    expected = AutoGPTQMoEMethod.apply(layer.quant_method, layer, x, **given)
    assert_close(layer.quant_method.apply(layer=layer, x=x, **given), expected, 0.02)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"_loaded_expert_biases": {"w13_bias", "w2_bias"}},
        {"global_num_experts": 6, "expert_map": torch.tensor([-1, 2, 0, -1, 3, 1]).int()},
        {"quant_method__experts_cls": Monolithic},
    ],
    ids=["plain", "biases", "some of the experts", "a kernel that routes"],
)
def test_the_faster_packing_serves_every_size(changes, interpreted):
    model, layer = build(**changes)
    assert start(model, layer) and not layer.quant_method.is_monolithic
    interpreted.clear()
    assert_right(layer, 9)
    assert [(problem.m, problem.weights) for problem in interpreted] == [(18, "int4")] * 2
    assert sum(each.nbytes for each in layer.parameters()) < E * 3 * H * I  # weights, at under a byte each


def test_a_start_tunes_for_the_weights_that_a_router_gives(interpreted, monkeypatch):
    model, layer = build()
    torch.set_default_dtype(torch.bfloat16)  # as it is while vLLM loads
    try:
        start(model, layer)
    finally:
        torch.set_default_dtype(torch.float32)
    tuned = {problem.signature for problem in interpreted}
    assert_right(layer)
    assert {problem.signature for problem in interpreted} == tuned


def test_vllms_packing_stays_where_its_kernel_is_faster_on_the_whole(times):
    times += [1.2, 0.8]
    model, layer = build()
    assert not start(model, layer) and not layer.w13_qweight.any()


def test_vllms_packing_stays_where_the_values_differ(caplog):
    assert not start(*build(quant_method__gain=1.1)) and "its values differ from ours" in caplog.text


def test_vllms_packing_stays_where_there_is_no_room_to_make_ours(monkeypatch, caplog):
    def fail(*_):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(schemes, "compressed", fail)
    assert not start(*build()) and "out of memory" in caplog.text


def test_the_race_leaves_the_layers_sizes_and_holds_no_copy():
    model, layer = build()
    gc.disable()
    try:
        start(model, layer)
        assert [each() for each in layer.quant_method.processed] == [None]
    finally:
        gc.enable()
    assert layer.moe_config.hidden_dim == H


def test_other_weights_load_into_our_packing_and_no_other_does():
    model, layer = build()
    assert start(model, layer)
    load(layer, 0.05)
    layer.quant_method.process_weights_after_loading(layer)
    assert_right(layer)
    load(layer)
    layer.w13_scales.data = layer.w13_scales[:, :1]
    with pytest.raises(InputError, match=r"cannot load .* start vLLM on these weights"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("size", [32, 256])
@pytest.mark.parametrize("scheme", ["awq", "compressed"])
def test_dummy_weights_get_the_packing_that_real_ones_will_need(scheme, size):
    def read(top):
        codes, zeros = torch.randint(top, (E, 72, 256)), torch.randint(top, (E, 72, 256 // size))
        scales, places = randn(*zeros.shape), (0, 4, 1, 5, 2, 6, 3, 7)
        if scheme == "awq":
            weight = schemes.awq(words(codes.mT, 4, places), words(zeros.mT, 4, places), scales.mT)
        else:
            tensors = {"weight_packed": words(codes, 4), "weight_zero_point": words(zeros.mT, 4).mT}
            weight = schemes.compressed(
                tensors | {"weight_scale": scales, "weight_shape": torch.tensor([72, 256])}
            )
        expected = (codes.unflatten(2, (-1, size)) - zeros[..., None]) * scales[..., None]
        assert_close(weight.dequantize(torch.float32), expected.flatten(2).float())
        return weight.packing, weight.words.shape

    assert read(2) == read(8) == read(16)


@pytest.mark.parametrize("is_ours", [False, True])
def test_a_model_with_our_packing_is_reloaded_by_layers(is_ours, times):
    times += [2.0 if is_ours else 0.5] * 2
    model, layer = build()
    model._ckpt_param_names = frozenset()
    start(model, layer)
    repacking.forbid_direct_reloads(model)
    assert hasattr(model, "_ckpt_param_names") != is_ours


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("moe_config__swiglu_limit", 1e9),
        ("moe_config__activation", SimpleNamespace(value="swigluoai")),
        ("moe_config__moe_parallel_config__dp_size", 2),
        ("moe_config__moe_parallel_config__sp_size", 2),
        ("moe_config__moe_parallel_config__enable_eplb", True),
        ("apply_router_weight_on_input", True),
        ("quant_method__has_unpadded_output", True),
        ("quant_method__actorder", "group"),
        ("quant_method__quant_config", SimpleNamespace(desc_act=True)),
        ("quant_method__quant_config", SimpleNamespace(is_sym=False)),
    ],
)
def test_what_a_layer_declares_stays_vllms_though_no_value_shows_it(path, value, interpreted):
    assert not start(*build(**{path: value})) and not interpreted


def test_a_model_that_is_written_for_vllms_kernels_keeps_them():
    runner, layer = build()
    assert not start(type("Model", (nn.Sequential,), {"__module__": "vllm.models.some.model"})(runner), layer)

"""`accelerate` on plain weights, with the planted family's real kernels."""

import copy
import functools
import io

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import hooks
from children import output_of, start
from closeness import error
from routes import tune_at_once
from tiny_models import build, gradients, logits, tokens
from torch import nn

import autogemm

CLOSE = {"rtol": 1e-3, "atol": 1e-4}
GATED = "gated MLP, silu"


@pytest.fixture
def kernels(planted, no_results, launches, monkeypatch):
    """The launches, where a kernel wins at every size. In a real race, torch would beat the planted one."""
    tune_at_once(monkeypatch)
    return launches


def twins(kind="llama", **changes):
    stock = build(kind, **changes)
    model = copy.deepcopy(stock)
    return stock, model, autogemm.accelerate(model)


def ops(launched):
    return [problem.op for problem in launched]


@pytest.mark.parametrize(
    ("kind", "plain", "gated"), [("llama", 11, 2), ("phi3", 7, 2), ("gpt2", 9, 0), ("mixtral", 9, 0)]
)
def test_every_layer_runs_a_kernel_and_gives_the_same_logits(kind, plain, gated, kernels):
    stock, model, report = twins(kind)
    torch.testing.assert_close(logits(model), logits(stock), **CLOSE)
    assert (ops(kernels).count("matmul"), ops(kernels).count("gated_linear")) == (plain, gated)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert repr(model) == repr(stock)
    assert autogemm.accelerate(model) == report
    assert ("experts" in report.changed.values()) == (kind == "mixtral")


def test_generate_gives_the_same_text(kernels):
    stock, model, _ = twins()
    assert torch.equal(*(each.generate(tokens(), max_new_tokens=4) for each in (model, stock)))
    assert {problem.m for problem in kernels} == {2, 16}


def test_training_keeps_gradients_and_tied_weights(kernels):
    stock, model, _ = twins(tie_word_embeddings=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model.train()), gradients(stock.train()), **CLOSE)
    assert {problem.layout for problem in kernels} == {"rcr", "rrr", "crr"}


def test_autocast_gives_torchs_dtypes(kernels):
    stock, model, _ = twins()
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = logits(model), logits(stock)
        of_ours, of_theirs = gradients(model), gradients(stock)
    assert ours.dtype == theirs.dtype == torch.bfloat16
    assert error(ours, theirs) < 0.02
    assert all(error(of_ours[name], of_theirs[name]) < 0.05 for name in of_theirs)


@pytest.mark.parametrize("child", ["gate_proj", "up_proj", "act_fn", "down_proj", ""])
def test_a_hook_inside_a_gated_mlp_still_runs(child, kernels):
    stock, model, _ = twins()
    for each in (stock, model):
        each.model.layers[0].mlp.get_submodule(child).register_forward_hook(lambda _, __, y: 2 * y)
    torch.testing.assert_close(logits(model), logits(stock), **CLOSE)
    assert ops(kernels).count("gated_linear") == (2 if child in ("down_proj", "") else 1)


def test_an_activation_that_is_replaced_afterwards_is_obeyed(kernels):
    stock, model, _ = twins()
    for each in (stock, model):
        each.model.layers[0].mlp.act_fn = nn.Tanh()
    torch.testing.assert_close(logits(model), logits(stock), **CLOSE)


def test_the_hooks_of_a_device_map_call_our_kernels(kernels):
    layer, x = nn.Linear(128, 128, bias=False).requires_grad_(False), torch.randn(16, 128)
    expected = hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu", offload=True))(x)
    autogemm.accelerate(layer)
    torch.testing.assert_close(layer(x), expected, **CLOSE)
    assert len(kernels) == 1


@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_trains_and_merges(adapters_first, kernels):
    def adapt(model):
        torch.manual_seed(2)
        targets = ["q_proj", "gate_proj"]
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))

    stock, model = adapt(build()), adapt(build()) if adapters_first else build()
    report = autogemm.accelerate(model)
    model = model if adapters_first else adapt(model)
    assert len(report.left) == 8 * adapters_first
    torch.testing.assert_close(logits(model), logits(stock), **CLOSE)
    assert ops(kernels) == ["matmul"] * 15
    torch.testing.assert_close(gradients(model), gradients(stock), **CLOSE)
    torch.testing.assert_close(logits(model.merge_and_unload()), logits(stock), **CLOSE)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_modules_whose_forward_has_no_name_stay_as_they_are():
    class Partial(nn.Module):
        forward = functools.partial(torch.relu)

    x, compiled = (
        torch.randn(3, 8),
        [torch.jit.script(nn.Linear(8, 8)), torch.jit.trace(nn.Tanh(), torch.ones(8))],
    )
    model = nn.Sequential(*compiled, Partial(), nn.Linear(8, 8))
    expected = model(x)
    assert [*autogemm.accelerate(model).changed] == ["3"]
    torch.testing.assert_close(model(x), expected)


def test_copies_and_saved_forms_are_whole_and_apart(kernels, tmp_path):
    stock, model, _ = twins()
    torch.save(model, file := io.BytesIO())
    model.save_pretrained(tmp_path)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for parameter in model.parameters():
        parameter.detach().zero_()
    for each in (*copies, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        torch.testing.assert_close(logits(each), logits(stock), **CLOSE)
    assert ops(kernels).count("gated_linear") == 4


SHARDED = """
import sys, torch, autogemm
from torch.distributed.fsdp import fully_shard
from routes import tuning_at_once
from tiny_models import build, dequantize_into, gradients
(tuning := tuning_at_once()).__enter__()
def quantized():
    autogemm.accelerate(model := build(dtype=torch.bfloat16), weights="int4")
    return model
rank, meeting = int(sys.argv[1]), sys.argv[2]
torch.distributed.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
mesh, expected = torch.distributed.init_device_mesh("cpu", (2,)), gradients(build())
for is_sharded_first in (False, True):
    model = build()
    if not is_sharded_first:
        autogemm.accelerate(model)
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
    assert not autogemm.accelerate(model).left
    actual = {name: each.full_tensor() for name, each in gradients(model).items()}
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
for stays_packed in (False, True):
    expected = gradients(dequantize_into(build(dtype=torch.bfloat16), model := quantized()))
    packed = {p for p in model.parameters() if isinstance(p, autogemm.PackedTensor)}
    fully_shard(model, mesh=mesh, ignored_params=packed if stays_packed else None)
    actual = {name: each.full_tensor() for name, each in gradients(model).items()}
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=0.05, atol=0.01)
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, autogemm.PackedTensor) == stays_packed
print(sorted({entry.problem.layout for entry in autogemm.summary()}))
torch.distributed.destroy_process_group()
"""


def test_fsdp2_gives_the_same_gradients(planted, no_results, tmp_path, request, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests/support"), prepend=":")
    ranks = [start(SHARDED, rank, tmp_path / "meeting", GLOO_SOCKET_IFNAME="lo") for rank in range(2)]
    assert [output_of(rank) for rank in ranks] == ["['crr', 'rcr', 'rrr']"] * 2


def test_it_still_compiles_whole():
    stock, model, _ = twins(num_hidden_layers=1)
    torch._dynamo.reset()
    graphs = []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    torch.testing.assert_close(logits(compiled), logits(stock), **CLOSE)
    assert [node.target for node in graphs[0].graph.nodes].count(F.linear) == 8


SWITCH = False


def mlp(forward):
    """A module with three layers, whose class has this forward."""
    model = type("MLP", (nn.Module,), {"forward": forward, "mask": None})()
    model.a, model.b, model.c = (nn.Linear(128, 128, bias=False) for _ in range(3))
    return model.requires_grad_(False)


def switched(x):
    return x * 2 if SWITCH else x


@pytest.mark.parametrize(
    ("forward", "is_fused"),
    [
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)), True),
        (lambda m, x: m.a(m.b(x) * F.silu(m.c(x))), True),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x).clamp(max=0.1)), False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) + x, False),
        (lambda m, x: m.c(F.gelu(m.a(x), approximate="tanh") * m.b(x)), False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.a(x)), False),
        (lambda m, x: m.c(F.silu(m.a(x)) * 2), False),
        (lambda m, x: (F.relu(x, inplace=True), m.c(F.silu(m.a(x)) * m.b(x)))[1], False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) if x.sum() > 0 else x, False),
        # Each of these is a gated MLP until something is switched.
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x if m.training else x * 2)), False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) if m.mask is None else x, False),
        (lambda m, x: x if SWITCH else m.c(F.silu(m.a(x)) * m.b(x)), False),
        (lambda m, x: m.c(switched(F.silu(m.a(x)) * m.b(x))), False),
        (lambda m, x: m.c(F.silu(m.a(x)) * m.b(x)) if torch.is_grad_enabled() else x, False),
    ],
)
def test_only_an_exact_gated_mlp_is_fused(forward, is_fused, kernels, monkeypatch):
    model, x = mlp(forward), torch.rand(16, 128)
    stock = copy.deepcopy(model)
    assert (autogemm.accelerate(model).changed.get("") == GATED) == is_fused
    monkeypatch.setitem(globals(), "SWITCH", True)
    for each in (stock, model):
        each.eval().mask = 1
    with torch.no_grad():
        torch.testing.assert_close(model(x), stock(x), **CLOSE)
    assert ("gated_linear" in ops(kernels)) == is_fused


def test_a_forward_that_is_patched_into_the_class_afterwards_is_obeyed(kernels):
    model, x = mlp(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x))), torch.rand(16, 128)
    kind = type(model)
    autogemm.accelerate(model)
    kind.forward = lambda _, x: -x
    assert torch.equal(model(x), -x)


def test_the_report_says_what_is_left_and_why():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    patched = nn.Linear(4, 4)
    patched.forward = torch.neg
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Linear(4, 4), Scaled(4, 4), patched, normed, nn.Linear(4, 4).double())
    report = autogemm.accelerate(model)
    assert report.changed == {"0": "linear layer"}
    for name, why in {"1": "Scaled", "2": "replaced", "3": "parametrized", "4": "float64"}.items():
        assert why in report.left[name]
        assert report.left[name] in repr(report)


def test_bad_input_is_refused_before_anything_changes():
    model = nn.Linear(4, 4)
    with pytest.raises(autogemm.AutogemmError, match=r"one of int4.*not 'int3'"):
        autogemm.accelerate(model, weights="int3")
    with pytest.raises(autogemm.AutogemmError, match="Module, not dict"):
        autogemm.accelerate({})
    assert type(model) is nn.Linear


def test_odd_calls_give_what_torch_gives(kernels):
    stock = nn.Linear(128, 128, bias=False).requires_grad_(False)
    autogemm.accelerate(layer := copy.deepcopy(stock))
    for x in (torch.randn(128), torch.randn(0, 128), torch.randn(128, 16).mT):
        torch.testing.assert_close(layer(input=x), stock(x), **CLOSE)
    with pytest.raises(RuntimeError, match="16×127"):
        layer(torch.randn(16, 127))


def test_where_torch_wins_a_layer_is_torchs_own_call_with_its_own_autograd(planted, no_results, monkeypatch):
    monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    stock, x = nn.Linear(8, 8), torch.randn(3, 8)
    autogemm.accelerate(layer := copy.deepcopy(stock))
    assert torch.equal(layer(x), stock(x))
    assert layer(x).grad_fn.name() == stock(x).grad_fn.name()

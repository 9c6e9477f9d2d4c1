"""transformers' `experts_implementation="autogemm"`."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import transformers
from children import output_of, start
from closeness import error
from tiny_models import build, gradients, logits, tokens
from torch import nn
from transformers.integrations.moe import use_experts_implementation

import autogemm
from autogemm.integrations import experts
from autogemm.runtime.dispatch import Gemm

EXPERTS, HIDDEN, INNER = 4, 16, 24


@pytest.fixture
def epilogues(monkeypatch):
    """That of each product of ours."""
    seen, run = [], Gemm.run
    monkeypatch.setattr(Gemm, "run", lambda gemm, *x: seen.append(gemm.signature.epilogue) or run(gemm, *x))
    return seen


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_model_gives_the_same_logits_gradients_and_text(kind, tmp_path, epilogues):
    build(kind).save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    theirs, ours = (load(tmp_path, experts_implementation=name) for name in ("eager", "autogemm"))
    torch.testing.assert_close(logits(ours), logits(theirs), rtol=1e-4, atol=1e-4)
    assert len(epilogues) == 4
    assert ("silu(acc) * up" in epilogues) == (kind == "mixtral")
    torch.testing.assert_close(gradients(ours), gradients(theirs), rtol=1e-4, atol=1e-4)
    epilogues.clear()
    assert torch.equal(*(model.generate(tokens(), max_new_tokens=3) for model in (ours, theirs)))
    assert len(epilogues) == 3 * 4


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_layer_of_experts_is_two_routed_kernels(kind, interpreted):
    model = build(kind, torch.bfloat16, num_hidden_layers=1)
    expected = logits(model)
    model.set_experts_implementation("autogemm")
    assert error(logits(model), expected) < 0.03
    assert [problem.top for problem in interpreted] == [2, 1]


def layer_of(activation, **variant):
    @use_experts_implementation(**variant)
    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, activation
            first = ("gate_up_proj", 2 * INNER) if variant["has_gate"] else ("up_proj", INNER)
            for name, n, k in ((*first, HIDDEN), ("down_proj", HIDDEN, INNER)):
                shape = (k, n) if variant["is_transposed"] else (n, k)
                setattr(self, name, nn.Parameter(torch.randn(EXPERTS, *shape) / 4))
                if variant["has_bias"]:
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, n)))

    torch.manual_seed(0)
    return Experts(SimpleNamespace())


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU("tanh"), nn.Tanh()], ids=str)
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_every_variant_agrees_with_transformers(activation, flags):
    layer = layer_of(activation, **dict(zip(("has_gate", "has_bias", "is_transposed"), flags, strict=True)))
    x, weights = torch.randn(5, HIDDEN, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    indices = torch.tensor([[0, 1], [3, 0], [1, 3], [0, 3], [1, 0]])  # one expert is idle

    def step(name):
        layer.config._experts_implementation = name
        y = layer(x, indices, top_k_weights=weights)
        with torch.no_grad():
            inferred = layer(x, indices, weights)
        return y, inferred, torch.autograd.grad(y.square().sum(), [x, weights, *layer.parameters()])

    torch.testing.assert_close(step("autogemm"), step("batched_mm"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_it_compiles_whole_and_runs_under_autocast(kind):
    model = build(kind, num_hidden_layers=1)
    expected = logits(model)
    model.set_experts_implementation("autogemm")
    torch._dynamo.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(logits(compiled), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(
        list(gradients(compiled).values()), list(gradients(model).values()), rtol=1e-4, atol=1e-4
    )
    with torch.autocast("cpu", torch.bfloat16):
        assert error(logits(model), expected) < 0.1
        assert all(each.isfinite().all() for each in gradients(model).values())


@pytest.mark.parametrize(
    "imports", ["autogemm, transformers.modeling_utils", "transformers.modeling_utils, autogemm"]
)
def test_importing_in_either_order_registers_it_and_loads_no_more(imports):
    code = f"""
import sys, {imports}
print("autogemm" in transformers.integrations.moe.ALL_EXPERTS_FUNCTIONS, "autogemm.ops" in sys.modules)
"""
    assert output_of(start(code)) == "True False"


def test_an_option_that_we_do_not_know_goes_to_transformers(monkeypatch):
    """With a transformers that has no such option, it stands for one that a later release adds."""
    monkeypatch.setattr(experts, "_UNKNOWN", (*experts._UNKNOWN, ("has_future", False)))
    layer = layer_of(nn.SiLU(), has_gate=True, has_bias=False, is_transposed=False)
    layer.has_future, layer.config._experts_implementation = True, "autogemm"
    monkeypatch.setattr(experts.theirs, "grouped_mm_experts_forward", lambda *_: "theirs")
    assert layer(torch.randn(1, HIDDEN), torch.tensor([[0]]), torch.ones(1, 1)) == "theirs"
    assert "has_future" in autogemm.accelerate(layer).left[""]


@pytest.mark.skipif("has_post_expert_norm" not in dict(experts._UNKNOWN), reason="needs transformers 5.27")
def test_a_norm_after_each_expert_is_applied():
    layer = layer_of(nn.SiLU(), has_gate=True, has_bias=False, is_transposed=False, has_post_expert_norm=True)
    layer._apply_post_expert_norm = lambda rows, _: nn.functional.rms_norm(rows, (HIDDEN,))
    arguments, results = (torch.randn(2, HIDDEN), torch.tensor([[0, 1], [3, 0]]), torch.rand(2, 2)), []
    for layer.config._experts_implementation in ("autogemm", "batched_mm"):
        results.append(layer(*arguments))
    torch.testing.assert_close(*results)


def test_experts_with_a_forward_of_their_own_are_left_alone():
    layer = layer_of(nn.SiLU(), has_gate=True, has_bias=False, is_transposed=False)
    layer.__class__ = type("Scaled", (type(layer),), {"forward": lambda *_: None})
    assert "Scaled uses its weights in its own way" in autogemm.accelerate(layer).left[""]

"""Accelerated models under the usual tools. Each is compared with a plain model that has the same values."""

import copy
import io
import itertools
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from closeness import error
from packaging.version import Version
from safetensors.torch import load, save
from tiny_models import build, dequantize_into, gradients, logits, tokens
from torch import nn
from torch.nn.utils import prune
from torch.optim import swa_utils

import autogemm
from autogemm import PackedTensor
from autogemm.integrations.accelerated import quantizing

BF16, ROUNDING = torch.bfloat16, 0.03
AUTO = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def no_tuning(where, request, monkeypatch):
    """With a family for the CPU, calls take the path that they take on a GPU."""
    if where == "cpu":
        request.getfixturevalue("planted")
        monkeypatch.setenv("AUTOGEMM_MODE", "frozen")
    else:
        request.getfixturevalue("torch_never_wins")


def pair(where, kind="llama", weights="int4", **changes):
    """An accelerated model, and a plain one with its values."""
    model, twin = (build(kind, BF16, where, num_hidden_layers=1, **changes) for _ in range(2))
    autogemm.accelerate(model, weights=weights)
    return model, dequantize_into(twin, model)


def packed_in(model):
    return [name for name, each in model.named_parameters() if isinstance(each, PackedTensor)]


def saved_and_loaded(model, folder):
    """Its state goes through a file, and back into the model after that has been spoilt."""
    torch.save(model.state_dict(), folder / "state.pt")
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.zeros(each.shape))
    model.load_state_dict(torch.load(folder / "state.pt"))
    return model


def with_lora(model, _):
    torch.manual_seed(2)
    config = peft.LoraConfig(target_modules=["q_proj", "gate_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def checkpointed(model, _):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return model.train()


def averaged(model, _):
    with torch.no_grad():  # torch copies a pruned weight only if it is a leaf
        logits(model)
    average = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True
    )
    for _ in range(3):
        average.update_parameters(model)
    return average.module


def pruned(model, _):
    layer = next(module for name, module in model.named_modules() if name.endswith("up_proj"))
    prune.l1_unstructured(layer, "weight", 0.5)
    return model


def offloaded(model, _):
    model = accelerate.cpu_offload(model, where := model.device)
    vars(model)["where"] = where
    return model


TOOLS = (saved_and_loaded, with_lora, checkpointed, averaged, pruned, offloaded)
# Offloading leaves a model's parameters on the meta device, where no other tool can use them, nor
# pruning's hook, which runs before the one that brings them back.
ORDERS = [
    *((tool, None) for tool in TOOLS),
    *(
        (None, *two)
        for two in itertools.permutations(TOOLS, 2)
        if two[0] is not offloaded and two != (pruned, offloaded)
    ),
]


def outputs(model, where):
    with torch.no_grad():
        return model(tokens(where), use_cache=False).logits


@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.parametrize(
    "order", ORDERS, ids=lambda x: ",".join(getattr(f, "__name__", "accelerate") for f in x)
)
def test_the_tools_in_each_order(order, weights, where, tmp_path):
    model, twin = (build("llama", BF16, where, num_hidden_layers=1) for _ in range(2))
    for tool in order:
        if tool:
            model, twin = tool(model, tmp_path), tool(twin, tmp_path)
        else:
            assert autogemm.accelerate(model, weights=weights).changed
            dequantize_into(twin, model)
    assert bool(packed_in(model)) == bool(weights and order[0] is not offloaded)
    assert error(outputs(model, where), outputs(twin, where)) < ROUNDING
    if offloaded in order:
        return
    if where == "cuda":
        with torch.no_grad():
            ids, layer = tokens(where), next(x for name, x in model.named_modules() if name.endswith("mlp"))
            hidden = model.get_input_embeddings()(ids)
            expected = layer(hidden)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                replayed = layer(hidden)
            graph.replay()
            assert torch.equal(replayed, expected)
    ours, theirs = gradients(model), gradients(twin)
    assert ours.keys() == theirs.keys() - set(packed_in(model))
    assert max(error(ours[name], theirs[name]) for name in ours) < 0.1


def reloaded(model, folder):
    model.save_pretrained(folder)
    again, info = type(model).__mro__[0].from_pretrained(folder, output_loading_info=True)
    assert not info["missing_keys"] and not info["unexpected_keys"]
    return again


def assert_same_weights(again, model):
    plain = {name: x.contiguous().cpu() for name, x in model.state_dict().items()}
    torch.testing.assert_close(
        {name: x.to(plain[name].dtype) for name, x in again.state_dict().items()}, plain, rtol=0, atol=0
    )


@pytest.mark.parametrize("part", ["", "model", "model.layers.0.mlp", "model.layers.0.self_attn.q_proj"])
def test_whatever_part_was_accelerated_the_whole_is_saved(part, where, tmp_path):
    model = build("llama", BF16, where)
    autogemm.accelerate(model.get_submodule(part), weights="int4")
    assert packed_in(model)
    assert_same_weights(reloaded(model, tmp_path), model)


def test_a_model_of_diffusers_is_saved_whole(where, tmp_path):
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.PriorTransformer(2, 64, 1, 128).to(where, BF16)
    autogemm.accelerate(model, weights="int4")
    assert packed_in(model)
    assert_same_weights(reloaded(model, tmp_path), model)


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_model_that_was_interrupted_is_saved_whole_and_can_be_finished(
    interruption, where, monkeypatch, tmp_path
):
    model, calls = build("llama", BF16, where, num_hidden_layers=1), itertools.count()

    def interrupted(*arguments, **options):
        if next(calls) == 4:
            raise interruption
        return autogemm.quantize(*arguments, **options)

    monkeypatch.setattr(quantizing, "quantize", interrupted)
    with pytest.raises(interruption):
        autogemm.accelerate(model, weights="int4")
    assert len(packed_in(model)) == 4
    assert_same_weights(reloaded(model, tmp_path), model)
    autogemm.accelerate(model, weights="int4")
    assert len(packed_in(model)) == 7


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_safetensors_keeps_the_weights_packed_or_says_what_to_do(kind, where):
    (model, _), (other, _) = (
        pair(where, kind, tie_word_embeddings=False),
        pair(where, kind, tie_word_embeddings=False, initializer_range=0.02),
    )
    with pytest.raises(ValueError, match=r"call `\.contiguous\(\)`"):
        save(model.state_dict())
    other.load_state_dict(load(save(autogemm.packed_state_dict(model))))
    assert torch.equal(logits(other), logits(model))


def test_a_plain_checkpoint_is_rounded_as_accelerate_rounds_it(where):
    (model, _), (other, _) = pair(where), pair(where, initializer_range=0.02)
    other.load_state_dict(build("llama", BF16, num_hidden_layers=1).state_dict())
    assert torch.equal(logits(other), logits(model))


def test_a_classifiers_new_head_trains(where):
    config = build(num_hidden_layers=1).config
    model = transformers.LlamaForSequenceClassification(config).to(where, BF16)
    assert autogemm.accelerate(model, weights="int4").left == {"score": "unquantized: it is the output head"}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    model(tokens(where), labels=torch.tensor([0, 1], device=where)).loss.backward()
    assert any(
        "score" in name and x.grad is not None and x.grad.any() for name, x in model.named_parameters()
    )


EXPERTS = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
ADAPTERS = {
    "conv1d": ("gpt2", {"target_modules": ["c_attn"], "fan_in_fan_out": True}),
    "dora": ("llama", {"target_modules": ["q_proj"], "use_dora": True}),
    "experts": ("mixtral", EXPERTS),
    "transposed experts": ("gpt_oss", EXPERTS),
}


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapters_train_as_on_the_plain_model(name, is_first, where):
    kind, options = ADAPTERS[name]
    models = [build(kind, BF16, where, num_hidden_layers=1, num_experts_per_tok=4) for _ in range(2)]

    def adapt():
        for index, each in enumerate(models):
            torch.manual_seed(2)
            models[index] = peft.get_peft_model(each, peft.LoraConfig(init_lora_weights=False, **options))

    def quantize():
        autogemm.accelerate(models[0], weights="int8")
        dequantize_into(models[1], models[0])

    for step in (adapt, quantize) if is_first else (quantize, adapt):
        step()
    ours, theirs = map(gradients, models)
    assert ours and ours.keys() == theirs.keys()
    assert max(error(ours[name], theirs[name]) for name in ours) < 0.1
    assert len(packed_in(models[0])) >= 4


@pytest.mark.parametrize("is_autocast", [False, True])
def test_pefts_usual_preparation_for_qlora(is_autocast, where):
    models = [with_lora(peft.prepare_model_for_kbit_training(each), None) for each in pair(where)]
    assert len(packed_in(models[0])) == 7
    with torch.autocast(where, BF16, enabled=is_autocast):
        ours, theirs = map(gradients, models)
    assert len(ours) == 4
    assert max(error(ours[name], theirs[name]) for name in theirs) < (0.1 if is_autocast else 1e-4)


MERGED = {
    "lora": peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False),
    "dora": peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, use_dora=True),
    "ia3": peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[], init_ia3_weights=False),
}


@pytest.mark.parametrize("name", MERGED)
def test_merging_an_adapter_is_refused_with_nothing_lost_and_its_remedy_works(name, where):
    def adapted(model):
        torch.manual_seed(2)
        return peft.get_peft_model(model, copy.deepcopy(MERGED[name]))

    model, twin = map(adapted, pair(where))
    before = logits(model)
    if name == "lora" or Version(peft.__version__) >= Version("0.22"):  # before, these assign, which unpacks
        with pytest.raises(autogemm.AutogemmError, match=r"weight\.data = weight\.dequantize\(\)"):
            model.merge_and_unload()
        assert torch.equal(logits(model), before)
        for weight in map(model.get_parameter, packed_in(model)):
            weight.data = weight.dequantize()
    assert error(logits(model.merge_and_unload()), logits(twin.merge_and_unload())) < ROUNDING


WRITES = {
    "in place": lambda w: w.mul_(2),
    "by a hundredth": lambda w: w.mul_(1.01),
    "a copy with a small change": lambda w: w.data.copy_(w + 1e-3),
    "a copy into a transpose": lambda w: w.T.copy_((w + 1e-3).T),
    "through data": lambda w: w.data.zero_(),
    "an item": lambda w: w.__setitem__((0, 0), 5),
    "a view's view": lambda w: w.view(-1)[:3].fill_(5),
    "out": lambda w: torch.add(w, 1, out=w),
    "init": nn.init.normal_,
    "an optimizer": lambda w: (
        w.requires_grad_().sum().backward(),
        torch.optim.SGD([w], 1, foreach=True).step(),
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_refused_and_never_lost(name, where):
    autogemm.accelerate(layer := nn.Linear(128, 64).to(where, BF16), weights="int4")
    before = layer.weight.dequantize()
    with pytest.raises(autogemm.AutogemmError, match="cannot be trained, merged into or changed"):
        WRITES[name](layer.weight)
    assert torch.equal(layer.weight.dequantize(), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_whatever_reads_a_packed_weight_gets_its_plain_values(mode, where):
    autogemm.accelerate(layer := nn.Linear(128, 64).to(where, BF16), weights="int4")
    weight, plain, x = layer.weight, layer.weight.dequantize(), torch.randn(2, 3, 128).to(where, BF16)
    reads = (
        lambda w: w.float().norm(),
        lambda w: w[3:5, ::2] * 1,
        lambda w: torch.cat([w, w]),
        lambda w: x @ w.T,
        lambda w: x.transpose(0, 1) @ w.mT,
        lambda w: torch.einsum("btk,nk->btn", x, w),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.tensor(w.detach().float().cpu().numpy()),
        lambda w: copy.deepcopy(w).t().contiguous(),
    )
    with mode():
        for read in reads:
            assert error(read(weight).contiguous(), read(plain)) < 0.01


def test_attention_that_reads_its_weight_itself_runs(where):
    attention, x = nn.MultiheadAttention(128, 2).to(where, BF16), torch.randn(4, 2, 128).to(where, BF16)
    twin = copy.deepcopy(attention)
    autogemm.accelerate(attention, weights="int8")
    assert packed_in(attention) == ["out_proj.weight"]
    assert error(attention(x, x, x)[0].detach(), dequantize_into(twin, attention)(x, x, x)[0].detach()) < 0.01


def test_a_pickle_of_0_2_0_and_its_state_dict_open_whole(where):
    stored = torch.load(Path(__file__).parents[1] / "formats/0.2.0/model.pt", weights_only=False)
    model, x = stored["model"].to(where), stored["x"].to(where)
    assert len(packed_in(model)) == 4
    assert error(model(x).detach().cpu(), stored["y"]) < 0.01
    state = copy.deepcopy(stored["state"])  # it shares the model's memory
    for name in packed_in(model):
        model.get_parameter(name).copy_(torch.zeros(()))
    model.load_state_dict(state)
    torch.save(model, file := io.BytesIO())
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert error(again(x).detach().cpu(), stored["y"]) < 0.01

"""Models that transformers builds, held to the GEMMs that they run and to the reader of keys."""

import json
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from workload_files import LLAMA, counts, problems, read, without

from autogemm import Problem
from autogemm.errors import InputError
from autogemm.workloads.architectures import ARCHITECTURES
from autogemm.workloads.built.transformers import build

TOKENS = 5
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 208,
    "pad_token_id": 0,
    "dtype": "bfloat16",
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
LINEAR_ATTENTION = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 4, "attn_layer_indices": [1]}
RUNNABLE = {
    "bamba": MAMBA | {"time_step_limit": [0.0, {"__float__": "Infinity"}]},
    "gemma4_text": {"vocab_size_per_layer_input": 208, "head_dim": 16, "global_head_dim": 24},
    "gpt2": {},
    "gpt_oss": ROUTED | {"num_local_experts": 6, "head_dim": 8},
    "opt": {"ffn_dim": 176, "word_embed_proj_dim": 40},
    "qwen2_moe": ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 80},
    "qwen3_next": ROUTED | LINEAR_ATTENTION | {"num_experts": 6, "num_hidden_layers": 4},
}


class Recorder(TorchDispatchMode):
    """Counts the (groups, m, n, k) of each product with a parameter."""

    def __init__(self, model):
        super().__init__()
        self.storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "_grouped_mm"):
            a, b = args[1:3] if func.overloadpacket is torch.ops.aten.addmm else args[:2]
            if b.untyped_storage().data_ptr() in self.storages:
                self.calls[len(b) if b.dim() == 3 else 1, len(a), b.shape[-1], b.shape[-2]] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", RUNNABLE)
def test_each_gemm_of_a_forward_pass_is_read_as_often_as_it_runs(name):
    config = SMALL | RUNNABLE[name] | {"model_type": name}
    torch.manual_seed(0)
    built = build(config)
    model = type(built)(built.config).to(torch.bfloat16).eval()
    with torch.no_grad(), Recorder(model) as recorder:
        model(torch.arange(1, TOKENS + 1)[None], use_cache=False)
    found = Counter()
    for problem, count in counts(config, tokens=[TOKENS]).items():
        found[problem.batch, problem.m, problem.n, problem.k] += count
    assert len(recorder.calls) >= 4
    assert recorder.calls <= found
    assert {k for *_, k in found} == {k for *_, k in recorder.calls}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_keys_give_what_transformers_builds(name):
    usual = json.loads(transformers.CONFIG_MAPPING[name]().to_json_string(use_diff=False))
    config = {key: value for key, value in usual.items() if not isinstance(value, list)}
    config |= {ARCHITECTURES[name].layers.name: 4, "num_experts_per_tok": 2}
    if "_vl_" in name:  # a tower with no head
        config["architectures"] = ["Tower"]
    flags = sorted(key for key in config if key.endswith("bias"))
    flipped = random.Random(name).sample(flags, min(1, len(flags)))
    for each in (config, config | {key: not config[key] for key in flipped}):
        built = read(each, tokens=[TOKENS])
        assert not any("config's keys" in note for note in built.notes)
        with without("transformers"):
            assert counts(each, tokens=[TOKENS]) == dict(built.counts)


@pytest.mark.parametrize("missing", [(), ("transformers",)])
def test_gemma_means_the_tanh_form_by_gelu(missing):
    with without(*missing):
        found = problems(SMALL | {"model_type": "gemma", "hidden_act": "gelu"}, tokens=[TOKENS])
    assert Problem(TOKENS, 176, 64, op="gated_linear", epilogue="gelu_tanh") in found


def test_a_gate_that_is_clamped_is_not_fused():
    found = problems(SMALL | RUNNABLE["gpt_oss"] | {"model_type": "gpt_oss"}, tokens=[TOKENS])
    assert {problem.epilogue for problem in found if problem.top != 1} == {"", "acc + row0"}
    assert Problem(2 * TOKENS, 352, 64, op="grouped_mm", batch=6, layout="rrr", epilogue="bias") in found


def test_a_multimodal_model_gives_its_language_model_and_head():
    workload = read({"model_type": "llava", "text_config": SMALL | {"model_type": "llama"}}, tokens=[TOKENS])
    assert list(workload.counts) == problems(SMALL | {"model_type": "llama"}, tokens=[TOKENS])
    assert any("only the language model" in note for note in workload.notes)


def test_the_head_is_that_of_the_named_class():
    config = SMALL | {"model_type": "bert", "architectures": ["BertForTokenClassification"], "num_labels": 9}
    widths = {problem.n for problem in problems(config, tokens=[TOKENS])}
    assert 9 in widths
    assert 208 not in widths


def test_a_size_that_transformers_fills_in_is_said():
    config = {key: value for key, value in SMALL.items() if key != "intermediate_size"}
    (note,) = read(config | {"model_type": "llama"}, tokens=[TOKENS]).notes
    assert note.endswith("leaves out: intermediate_size 11008")


@pytest.mark.parametrize(
    ("config", "missing", "message"),
    [
        ({"model_type": "xlnet", "n_layer": 1}, (), "'xlnet': .* is in no linear layer.*profiler trace"),
        ({"model_type": "opt", "hidden_size": "wide"}, (), "'opt': transformers cannot build it"),
        ({"model_type": "bamba"}, ("transformers",), r"'bamba': .*pip install 'autogemm\[models\]'"),
        (LLAMA | {"per_layer_config": {"0": {}}}, ("transformers",), "'llama': .*per_layer_config needs"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(config, missing, message):
    with without(*missing), pytest.raises(InputError, match=message):
        read(config, tokens=[TOKENS])


def test_no_kernel_is_loaded_from_the_hub(monkeypatch):
    """GPT-Neo's module asks for one as it is imported."""
    kernels, asked = pytest.importorskip("kernels"), []
    monkeypatch.setattr(kernels, "get_kernel", lambda name, **_: asked.append(name))
    config = {"model_type": "gpt_neo", "num_layers": 1, "attention_types": [[["global"], 1]]}
    assert problems(config | {"_attn_implementation": "someone/attention"}, tokens=[TOKENS])
    assert not asked


def test_the_sweep_of_every_model_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "model_readers.py"
    output = subprocess.check_output([sys.executable, script, "mixtral", "t5", "xlnet"], text=True)
    assert "| text | 2 | 1 | 0 | 0 |" in output

"""The plugin in vLLM's real engine, against stock vLLM and the plain model in fp32."""

import functools
import importlib.util
import json
from types import SimpleNamespace

import manual
import pytest
import torch
from children import output_of, start
from command_line import contents, python
from quantized_checkpoints import compressed_checkpoint, written_checkpoint
from tiny_models import build, tokens
from vllm_checkpoints import fp8_experts, gpt_oss, packed_experts

from autogemm.integrations.vllm import engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]

PRIVATE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # which a start would compile
    "SHARES_THE_GPU": "1",  # a test's engines start side by side
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
TWO_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
# Inductor may pad a router of four experts to eight, whose rows stock vLLM 0.26 then misreads.
ENGINE = """
import json, sys
import autogemm
from autogemm.integrations.vllm import repacking, rivals
from autogemm.runtime import serving
from vllm import LLM, SamplingParams

rivals.MARGIN = 0  # ours runs wherever it gives vLLM's values
rivals.warn_once = repacking.warn_once = sys.exit  # and no layer is left to vLLM
folder, is_ours, ids, options = json.loads(sys.argv[1])
llm = LLM(
    folder, skip_tokenizer_init=True, max_model_len=32, max_num_batched_tokens=32, max_num_seqs=16,
    kv_cache_memory_bytes=1 << 26, gpu_memory_utilization=0.05, additional_config={"autogemm": is_ours},
    compilation_config={"inductor_compile_config": {"shape_padding": False}}, **options,
)
assert not is_ours or serving.server.is_tuned
sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)
answers = [x.prompt_logprobs for x in llm.generate([{"prompt_token_ids": row} for row in ids], sampling)]
found = [[each[token].logprob for each, token in zip(x[1:], row[1:])] for x, row in zip(answers, ids)]
print("<found>", json.dumps([found, [f"{each.problem} on {each.runs}" for each in autogemm.summary()]]))
"""


def plain(folder, kind):
    (model := build(kind, torch.bfloat16)).save_pretrained(folder)
    return model.float()


@pytest.mark.parametrize(
    ("writer", "how", "word"),
    [
        (plain, "qwen2", "bf16"),
        (plain, "mixtral", "grouped_mm"),
        (written_checkpoint, "gptq", "int4"),
        (written_checkpoint, "awq", "int4"),
        (compressed_checkpoint, "W4A16", "int4"),
        (compressed_checkpoint, "W8A16", "int8"),
        (compressed_checkpoint, "NVFP4A16", "nvfp4"),
        (compressed_checkpoint, "MXFP4A16", "mxfp4"),
        (compressed_checkpoint, "FP8", "e4m3"),
        (compressed_checkpoint, "FP8_DYNAMIC", "e4m3"),
        (functools.partial(compressed_checkpoint, **TWO_BLOCKS), "FP8_BLOCK", "block"),
        *((fp8_experts, scheme, "e4m3 rcr grouped_mm") for scheme in ("tensor", "fixed", "row", "block")),
        *((packed_experts, scheme, "grouped_mm") for scheme in ("gptq", "awq", "MXFP4A16")),
        # Stock vLLM 0.26 permutes the gate's scales wrongly where an expert is only one group wide.
        *(
            (functools.partial(packed_experts, intermediate_size=256), x, "grouped_mm")
            for x in ("W4A16", "W8A16")
        ),
        (gpt_oss, "mxfp4", "grouped_mm"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_log_probabilities_are_as_close_to_fp32_as_stocks(writer, how, word, tmp_path):
    model, ids = writer(tmp_path, how), tokens(rows=16, length=16)
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    options = {"moe_backend": "triton"} if how in ("tensor", "fixed", "block") else {}  # not FlashInfer
    given = (json.dumps([str(tmp_path), is_ours, ids.tolist(), options]) for is_ours in (False, True))
    engines = [start(ENGINE, each, **PRIVATE) for each in given]
    (stock, _), (ours, met) = (json.loads(output_of(x).split("<found>")[1].splitlines()[0]) for x in engines)
    may_tie = word in ("bf16", "e4m3", "block")  # with torch, on so small a layer
    assert any(word in each and (may_tie or not each.endswith("on torch")) for each in met)
    # A near tie in a router gives a few tokens large errors, in either engine.
    ours, stock = ((torch.tensor(x) - expected).abs().quantile(0.8) for x in (ours, stock))
    print(f"errors of {ours:.4f} against {stock:.4f}", *met, sep="\n")
    assert ours <= 1.5 * stock and stock < 0.3  # a model that is misread is off by 0.7


def test_tuning_ahead_leaves_a_start_nothing_to_tune_or_race(empty_cache, tmp_path):
    plain(model := tmp_path / "model", "qwen2")
    options = "--skip-tokenizer-init --max-model-len 32 --max-num-batched-tokens 32 --max-num-seqs 16"
    options += " --kv-cache-memory-bytes 67108864 --gpu-memory-utilization 0.05"

    def stored_after_a_start():
        ran = python("-m", "autogemm", "tune", model, "--vllm", "--", *options.split(), **PRIVATE)
        assert ran.status == 0, ran.err
        return contents(empty_cache / "tables") | contents(empty_cache / "races")

    assert (first := stored_after_a_start()) and stored_after_a_start() == first


def test_the_manuals_page_runs(tmp_path, monkeypatch):
    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    manual.follow(manual.ROOT / "docs/vllm.md", "gpu", tmp_path, monkeypatch)


@pytest.mark.parametrize(
    ("writer", "how"), [(plain, "qwen2"), (written_checkpoint, "gptq")], ids=["bf16", "int4"]
)
def test_under_batch_invariance_a_prompt_has_the_same_bits_alone_and_among_others(writer, how, tmp_path):
    writer(tmp_path, how)
    ids = tokens(rows=16, length=12).tolist()
    given = (json.dumps([str(tmp_path), True, rows, {}]) for rows in (ids[5:6], ids))
    engines = [start(ENGINE, each, **PRIVATE, VLLM_BATCH_INVARIANT="1") for each in given]
    (alone, met), (among, _) = (json.loads(output_of(x).split("<found>")[1].splitlines()[0]) for x in engines)
    assert alone[0] == among[5] and met and all("invariant" in problem for problem in met)


def test_cublas_has_its_workspace_before_the_first_graph_is_measured():
    x, sizes = torch.ones(496, 2048, dtype=torch.bfloat16, device="cuda"), []
    runner = SimpleNamespace(_warmup_and_capture=lambda: sizes.append(torch.cuda.memory_allocated()))
    with torch.cuda.stream(torch.cuda.Stream()), engine._starting_cublas_first(runner):
        runner._warmup_and_capture()
        x @ x.T
        runner._warmup_and_capture()
    assert sizes[1] - sizes[0] <= 1 << 20

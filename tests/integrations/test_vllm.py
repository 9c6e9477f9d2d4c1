"""The plugin in a real vLLM, by way of tests/support/vllm_worker.py. It is skipped where there is no vLLM."""

import importlib.metadata
import importlib.util
import json
import os
import shutil
from pathlib import Path

import pytest
import tiny_models
import torch
from children import output_of, start
from command_line import contents, python, run
from quantized_checkpoints import compressed_checkpoint, written_checkpoint
from vllm_checkpoints import fp8_experts, gpt_oss, packed_experts

IS_THERE = importlib.util.find_spec("vllm") is not None
pytestmark = pytest.mark.skipif(not IS_THERE, reason="needs vLLM")

PRIVATE = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
WORKER, WITH_EXPERTS, WITH_PACKED_EXPERTS = (
    Path(tiny_models.__file__).with_name(f"vllm_{name}.py").read_text()
    for name in ("worker", "experts", "packed_experts")
)
IS_OLDEST = IS_THERE and importlib.metadata.version("vllm").startswith("0.26.")
ON, ROUNDING = {"autogemm": True}, 0.03
ENGINE = """
    --worker-extension-cls vllm_engine.StandIns --skip-tokenizer-init --dtype float32 --max-model-len 16
    --max-num-batched-tokens 16 --max-num-seqs 8 --kv-cache-memory-bytes 10000000 --gpu-memory-utilization 0.1
"""
WRITERS = {
    **{
        scheme: lambda folder, scheme=scheme: compressed_checkpoint(folder, scheme, "qwen2")
        for scheme in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4A16", "MXFP4A16", "fp8")
    },
    "gptq": lambda folder: written_checkpoint(folder, "gptq", "qwen2"),
    "gptq in 8 bits": lambda folder: written_checkpoint(folder, "gptq", bits=8),
    "awq": lambda folder: written_checkpoint(folder, "awq", "qwen2"),
}


def unquantized(folder):
    (model := tiny_models.build()).save_pretrained(folder)
    return model


@pytest.fixture(autouse=True)
def support_in_children(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny_models.__file__).parent), prepend=os.pathsep)


@pytest.fixture
def checkpoint(tmp_path):
    def write(name, writer):
        model, ids = writer(tmp_path / name), tiny_models.tokens(rows=1, length=16)
        saved = ids[0], model(ids).logits[0].detach(), model.state_dict()
        torch.save(saved, tmp_path / name / "expected.pt")
        return str(tmp_path / name)

    return write


@pytest.fixture
def serve(planted, empty_cache, tmp_path):
    caches = {name: str(tmp_path / name) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")}

    def served(*models, worker=WORKER, ranks=1, **settings):
        """What each rank found for each model."""
        Path(models[0]["folder"], "meeting").unlink(missing_ok=True)
        settings |= PRIVATE | caches | {"WORLD_SIZE": str(ranks)}
        processes = [start(worker, json.dumps(models), RANK=str(x), **settings) for x in range(ranks)]
        return [each for x in processes for each in json.loads(output_of(x).split(os.linesep)[-1])]

    return served


def test_eager_layers_are_tuned_as_far_as_the_start_runs_them_and_only_if_asked(serve, checkpoint):
    folder = checkpoint("plain", unquantized)
    off, on = serve({"folder": folder, "extra": {}}, {"folder": folder, "extra": ON})
    assert (off["launches"], off["tuned"]) == ([0, 0], [])
    assert on["launches"] == [9, 0] and on["error"] < 1e-4 and on["switches"]
    layers, head = [["matmul", n, 128, 16] for n in (384, 256, 128)], ["matmul", 128, 128, 8]
    assert on["tuned"] == [*layers, head] and on["foreseen"] == 4


def test_vllms_compiler_fuses_with_our_pass_and_its_cache_needs_no_tuner(serve, checkpoint):
    model = {"folder": checkpoint("plain", unquantized), "extra": ON, "mode": "VLLM_COMPILE"}
    (first,), (again,) = serve(model), serve(model, AUTOGEMM_MODE="strict")
    assert first["launches"] == again["launches"] == [7, 2] and max(first["error"], again["error"]) < 1e-4
    assert max(last for *_, last in first["tuned"]) == 16 and not again["tuned"]
    assert ["matmul", 256, 128, 16] not in first["tuned"]  # the merged gate and up, which are fused
    assert [n for _, n, *_ in first["tuned"][: first["foreseen"]]] == [384, 128, 128]


def test_a_graph_whose_tuning_is_left_undone_runs_and_stays_out_of_vllms_cache(serve, checkpoint, tmp_path):
    model = {"folder": checkpoint("plain", unquantized), "extra": ON, "mode": "VLLM_COMPILE"}
    (served,) = serve(model, AUTOGEMM_BUDGET="0")
    assert served["launches"] == [0, 0] and served["error"] < 1e-4
    assert not [*tmp_path.glob("VLLM_CACHE_ROOT/**/model"), *tmp_path.glob("VLLM_CACHE_ROOT/**/artifact*")]


def test_each_format_is_read_from_vllms_loader_and_packed_for_us(serve, checkpoint):
    models = [{"folder": checkpoint(*each), "extra": ON, "dtype": "bfloat16"} for each in WRITERS.items()]
    found = {
        name: (x["packed"], x["error"] < ROUNDING) for name, x in zip(WRITERS, serve(*models), strict=True)
    }
    assert found == dict.fromkeys(WRITERS, (8, True))


@pytest.mark.parametrize(
    ("scheme", "backend", "rival"),
    [
        *((scheme, "triton", "TritonExperts") for scheme in ("tensor", "fixed", "block")),
        ("row", "cutlass", "TritonOrCutlassExperts"),
    ],
)
def test_fp8_experts_from_vllms_loader_give_its_kernels_values(scheme, backend, rival, serve, checkpoint):
    folder = checkpoint(scheme, lambda folder: fp8_experts(folder, scheme))
    (served,) = serve({"folder": folder, "backend": backend}, worker=WITH_EXPERTS)
    assert (served["rival"], served["tokens"]) == (rival, [7, 7, 1, 1])
    assert served["error"] < 2 * ROUNDING and served["apart"] < 2 * ROUNDING


def test_each_format_of_experts_is_read_from_vllms_loader_and_packed_for_us(serve, checkpoint):
    writers = dict.fromkeys(("gptq", "awq", "W4A16", "W4A16_ASYM", "MXFP4A16"), packed_experts) | {
        "mxfp4": gpt_oss
    }
    if IS_OLDEST:  # which has only Marlin for it
        del writers["MXFP4A16"]
    models = [{"folder": checkpoint(x, lambda folder, x=x: writers[x](folder, x))} for x in writers]
    served = serve(*models, worker=WITH_PACKED_EXPERTS)
    found = {name: (x["packed"], x["error"] < ROUNDING) for name, x in zip(writers, served, strict=True)}
    assert found == dict.fromkeys(writers, (2, True))


@pytest.mark.parametrize("ours_win", [True, False])
def test_other_weights_load_into_experts_of_either_packing(ours_win, serve, checkpoint):
    first = checkpoint("first", lambda folder: packed_experts(folder, "W4A16_ASYM"))
    second = checkpoint("second", lambda folder: packed_experts(folder, "W4A16_ASYM", initializer_range=0.04))
    model = {"folder": first, "reload": second, "ours_win": ours_win}
    (served,) = serve(model, worker=WITH_PACKED_EXPERTS)
    assert served["packed"] == 2 * ours_win and served["error"] < ROUNDING


def test_a_graph_of_one_packing_never_runs_on_the_other(serve, checkpoint, empty_cache):
    model = {"folder": checkpoint("int4", WRITERS["gptq"]), "extra": ON, "dtype": "bfloat16"}
    for ours_win in (False, True):
        (served,) = serve(model | {"mode": "VLLM_COMPILE", "ours_win": ours_win})
        assert served["packed"] == 8 * ours_win and served["error"] < ROUNDING
        shutil.rmtree(empty_cache / "races")


@pytest.mark.parametrize("name", ["gptq", "awq", "W4A16_ASYM", "fp8"])
def test_each_of_two_ranks_packs_its_part_of_every_layer(name, serve, checkpoint):
    def wide(folder):
        """vLLM cuts a weight only between its groups."""
        sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
        return compressed_checkpoint(folder, name, "qwen2", initializer_range=0.07, **sizes)

    folder = checkpoint(name, WRITERS[name] if name in ("gptq", "awq") else wide)
    model = {"folder": folder, "extra": ON, "dtype": "bfloat16"}
    assert [(x["packed"], x["error"] < ROUNDING) for x in serve(model, ranks=2)] == [(8, True)] * 2


def test_two_ranks_compile_the_same_fusions(serve, checkpoint):
    model = {"folder": checkpoint("plain", unquantized), "extra": ON, "mode": "VLLM_COMPILE"}
    assert [(x["launches"], x["error"] < 1e-4) for x in serve(model, ranks=2)] == [([7, 2], True)] * 2


def test_other_weights_load_into_our_packing(serve, checkpoint):
    def other(folder):
        return compressed_checkpoint(folder, "W4A16", "qwen2", initializer_range=0.07)

    model = {"folder": checkpoint("first", WRITERS["W4A16"]), "reload": checkpoint("second", other)}
    (served,) = serve(model | {"extra": ON, "dtype": "bfloat16"})
    assert served["packed"] == 8 and served["error"] < ROUNDING


def test_an_engine_that_must_reload_in_place_keeps_vllms_packing(serve, checkpoint):
    if IS_OLDEST:
        pytest.skip("it always reloads by layers")
    model = {"folder": checkpoint("int4", WRITERS["W4A16"]), "extra": ON, "dtype": "bfloat16"}
    (served,) = serve(model, VLLM_RELOAD_MODE="direct")
    assert served["packed"] == 0 and served["error"] < ROUNDING


def test_activation_order_is_read(serve, checkpoint):
    if not IS_OLDEST:
        pytest.skip("later releases have dropped it")
    folder = checkpoint("reordered", lambda folder: written_checkpoint(folder, "gptq", desc_act=True))
    (served,) = serve({"folder": folder, "extra": ON, "dtype": "bfloat16"})
    assert served["packed"] == 8 and served["error"] < ROUNDING


def test_under_batch_invariance_each_linear_layer_is_ours_whatever_a_race_would_say(serve, checkpoint):
    how = {"extra": ON, "dtype": "bfloat16", "ours_win": False, "interprets": True}
    plain, int4 = checkpoint("plain", unquantized), checkpoint("int4", WRITERS["gptq"])
    graph = {"mode": "VLLM_COMPILE"}
    models = [how | {"folder": folder} | more for folder in (plain, int4) for more in ({}, graph)]
    for served, packed in zip(serve(*models, VLLM_BATCH_INVARIANT="1"), (0, 0, 8, 8), strict=True):
        assert (served["launches"], served["invariant"], served["packed"]) == ([9, 0], 9, packed)
        assert served["error"] < ROUNDING and not served["switches"]


def test_under_batch_invariance_a_layer_with_no_kernel_of_ours_stays_vllms(serve, checkpoint):
    model = {"folder": checkpoint("plain", unquantized), "extra": ON}  # the planted family has none
    (served,) = serve(model, VLLM_BATCH_INVARIANT="1")
    assert served["launches"] == [0, 0] and served["error"] < 1e-4
    with pytest.raises(AssertionError, match="batch invariance cannot be kept"):
        serve(model, VLLM_BATCH_INVARIANT="1", AUTOGEMM_MODE="strict")


def test_a_bundle_from_tune_leaves_the_engine_nothing_to_tune_or_race(
    planted, empty_cache, checkpoint, tmp_path
):
    if IS_OLDEST:
        pytest.skip("its whole engine does not start on a CPU")
    command = "-m", "autogemm", "tune", checkpoint("plain", unquantized), "--vllm", "--", *ENGINE.split()

    def tune():
        ran = python(*command, **PRIVATE, VLLM_CPU_OMP_THREADS_BIND="nobind")
        assert ran.status == 0, ran.err

    def stored():
        return [contents(empty_cache / section) for section in ("tables", "races", "binaries")]

    tune()
    assert run("export", bundle := tmp_path / "bundle.zip").status == 0
    shutil.rmtree(empty_cache)
    assert run("import", bundle).status == 0 and all(before := stored())
    tune()
    assert stored() == before


def test_a_wrong_value_is_refused(serve, checkpoint):
    with pytest.raises(AssertionError, match="must be true or false, not 'yes'"):
        serve({"folder": checkpoint("plain", unquantized), "extra": {"autogemm": "yes"}})

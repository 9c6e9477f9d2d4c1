"""What a worker of vLLM's does, as far as that runs on a CPU. The argument lists the models, in JSON.

vLLM's own config, plugin loader, model loader, layers and compiler run. Its wheel has no kernels for a CPU,
so torch's attention stands in, and `Dense` for Marlin. There is no scheduler and no CUDA graph.
"""

import contextlib
import importlib.metadata
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch

version = importlib.metadata.version  # by which vLLM 0.26 knows that it is for a CPU
if version("vllm").startswith("0.26."):
    importlib.metadata.version = lambda name: version(name) + "+cpu" * (name == "vllm")

import vllm.v1.worker.cpu.shm  # noqa: E402, F401 (as its worker for a CPU does first)
from vllm import EngineArgs, distributed  # noqa: E402
from vllm.config import CompilationMode, set_current_vllm_config  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.kernels import linear  # noqa: E402

from autogemm import families  # noqa: E402
from autogemm.cache import lookup  # noqa: E402
from autogemm.inductor.select import contest, race  # noqa: E402
from autogemm.integrations.vllm import engine, experts, foresight, repacking, scaled  # noqa: E402
from autogemm.runtime import dispatch, launchers  # noqa: E402
from autogemm.tuning import api, awaited, client  # noqa: E402

MERGED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
CUDA_OPERATORS = (
    "rotary_embedding fused_add_rms_norm fused_add_rms_norm_static_fp8_quant rms_norm silu_and_mul "
    "rms_norm_dynamic_per_token_quant rms_norm_static_fp8_quant silu_and_mul_quant fused_qk_norm_rope"
)
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
plain, winners, launched, tunings = {}, [], [], []


class Dense:
    """Takes its weight from the plain model. As Marlin does, it spoils the checkpoint's, and the bias."""

    def __init__(self, config=None, *_, **__):
        self.config, self.w_zp_name = config, None

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        parent, name = layer.prefix.rsplit(".", 1)
        parts = (plain[f"{parent}.{part}.weight"] for part in MERGED.get(name, [name]))
        weight = torch.cat([x.chunk(RANKS, int(name not in MERGED))[RANK] for x in parts])
        for key, each in layer.named_parameters():
            each.data.copy_(each.data.flip(0)) if key == "bias" else each.data.zero_()
        layer.dense = torch.nn.Parameter(weight.to(layer.params_dtype), requires_grad=False)

    def apply_weights(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.dense, None if bias is None else bias.flip(0))


def stand_in_for_kernels():
    linear.choose_mp_linear_kernel = lambda *_, **__: Dense
    for name in ("mxfp4", "nvfp4", "wfp8_a16"):
        setattr(linear, f"init_{name}_linear_kernel", lambda *_, **__: Dense())
    from vllm.model_executor.layers.quantization import auto_gptq
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    def attend(self, layer, query, key, value, *_, output, **__):
        heads = (x.transpose(0, 1) for x in (query, key, value))
        attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        return output.copy_(attended.transpose(0, 1))

    CPUAttentionBackendImpl.forward, auto_gptq.verify_marlin_supported = attend, lambda *_, **__: None
    with contextlib.suppress(ImportError):  # after 0.26, GPTQ runs on this under VLLM_BATCH_INVARIANT
        from vllm.model_executor.determinism import batch_invariant

        batch_invariant.matmul_persistent = lambda a, b, bias=None: a @ b + (0 if bias is None else bias)
    for name in CUDA_OPERATORS.split():  # a pass of vLLM's looks for these in each graph
        with contextlib.suppress(RuntimeError):
            torch.library.define(f"_C::{name}", "(Tensor x) -> ()")


def fix_times():
    """A shared CPU's timings decide nothing, so the tuner's kernels win, and then `winners`."""

    def fixed(trial):
        return trial if trial.failure else replace(trial, noise=0.0, time_us=1.0 if trial.binary else 2.0)

    def counted(trial, problem, *rest):
        launch = bind(trial, problem, *rest)
        return lambda *args: (launched.append(problem), launch(*args))

    screen, final, measure, bind = client.Worker.trial, client.Worker.race, race.measure, launchers.bind
    client.Worker.trial = lambda *args: fixed(screen(*args))
    client.Worker.race = lambda self, problem, trials, *_: [*map(fixed, final(self, problem, trials, 0.01))]
    race.measure = lambda *args: {name: 1.0 if name in winners else 9.0 for name in measure(*args)}
    race._SECONDS, launchers.bind = 0.001, counted
    awaited._tune = lambda jobs, device, *_: (tunings.extend(jobs), api.run(jobs, device, effort="quick"))


def interpret_triton(folder):
    """The triton family then has a kernel for each problem, batch-invariant or packed, with no tuning."""
    from interpreted_family import InterpretedFamily

    family = families.registry()["triton"] = InterpretedFamily(Path(folder))
    lookup.lookup = family.has_won
    awaited.tune_missing = awaited.start = lambda *_, **__: True


def configured(folder, mode, extra, dtype, backend):
    limits = {
        "max_model_len": 16,
        "max_num_batched_tokens": 16,
        "max_num_seqs": 8,
        "tensor_parallel_size": RANKS,
    }
    how = {"skip_tokenizer_init": True, "enforce_eager": not mode, "additional_config": extra}
    config = EngineArgs(folder, dtype=dtype, moe_backend=backend, **limits, **how).create_engine_config()
    config.compilation_config.mode = mode  # a CPU's default is not a GPU's
    config.compilation_config.custom_ops = ["none"]
    if mode == CompilationMode.VLLM_COMPILE:
        config.compilation_config.ir_enable_torch_wrap = True
        config.compilation_config.compile_sizes = []
        config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    return config


def serve(
    folder, extra, mode="NONE", dtype="float32", ours_win=True, reload=None, interprets=False, backend="auto"
):
    from vllm.model_executor.model_loader import get_model

    config, errors = configured(folder, CompilationMode[mode], extra, dtype, backend), []
    winners[:] = contest.FUSED, "autogemm" if ours_win else "Dense"
    tunings.clear()
    if interprets:
        interpret_triton(folder)
    dispatch.Gemm.forget_routes()

    def step(length, rows):
        launched.clear()
        with set_forward_context(None, config, num_tokens=length):
            logits = model.compute_logits(model(ids[:length], torch.arange(length))[-rows:])
        errors.append(float((logits - expected[length - rows : length]).norm() / logits.float().norm()))

    with set_current_vllm_config(config), torch.inference_mode():
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(RANKS, RANK, f"file://{folder}/meeting", 0, "gloo")
            distributed.initialize_model_parallel(RANKS)
        ids, expected, weights = torch.load(f"{folder}/expected.pt")
        plain.update(weights)
        model = get_model(vllm_config=config)
        with foresight.tuning_ahead(model, config):
            foreseen = len(tunings)
            step(16, 8)  # stands for the run that sizes the KV cache
        engine.end()
        tuned = [[job.problem.op, job.problem.n, job.problem.k, job.last] for job in tunings]
        if reload:
            ids, expected, weights = torch.load(f"{reload}/expected.pt")
            plain.update(weights)
            load_again(model, reload, config)
        step(7, 7), step(1, 1)
    counts = [[problem.op for problem in launched].count(op) for op in ("matmul", "gated_linear")]
    assert len(tunings) == len(tuned), "a request has tuned"
    found = {"error": max(errors), "launches": counts, "tuned": tuned, "packed": len(repacking.taken(model))}
    return found | {
        "foreseen": foreseen,
        "invariant": sum(x.batch_invariant for x in launched),
        "switches": any(x.install.cache_info().currsize for x in (scaled, experts)),
    }


def load_again(model, folder, config):
    """As a trainer does, into the memory that the graphs have."""
    from safetensors.torch import load_file
    from vllm.model_executor.model_loader import reload

    addresses = [each.data_ptr() for each in model.parameters()]
    getattr(reload, "start_reload", reload.initialize_layerwise_reload)(model)
    model.load_weights(load_file(f"{folder}/model.safetensors").items())
    if hasattr(reload, "finish_reload"):  # after 0.26
        reload.finish_reload(model, config.model_config, torch.device("cpu"))
    else:
        reload.finalize_layerwise_reload(model, config.model_config)
    assert addresses == [each.data_ptr() for each in model.parameters()]


if __name__ == "__main__":
    stand_in_for_kernels()
    fix_times()
    print(json.dumps([serve(**each) for each in json.loads(sys.argv[1])]))

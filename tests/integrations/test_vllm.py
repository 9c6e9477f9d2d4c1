"""The plugin in a real vLLM, as far as that runs on a CPU. It is skipped where vLLM is not installed.

vLLM's own config, plugin loader, model loader, layers and compiler run. Its wheel has no attention kernel for
a CPU, so torch's stands in for that, and there is no scheduler and no CUDA graph.
"""

import importlib.util
import json
import os

import pytest
import torch
from children import output_of, start
from tiny_models import build, tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

PRIVATE = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
WORKER = """
import json, sys, torch
from dataclasses import replace
import vllm.v1.worker.cpu.shm  # as its worker for a CPU does first
from vllm import EngineArgs, distributed
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

folder, mode, extra = sys.argv[1], CompilationMode[sys.argv[2]], json.loads(sys.argv[3])
arguments = EngineArgs(
    folder, dtype="float32", skip_tokenizer_init=True, max_model_len=16, max_num_batched_tokens=16,
    max_num_seqs=8, enforce_eager=not mode, additional_config=extra,
)
config = arguments.create_engine_config()
config.compilation_config.mode = mode  # a CPU's default is not a GPU's
if mode == CompilationMode.VLLM_COMPILE:
    config.compilation_config.ir_enable_torch_wrap = True
    config.compilation_config.compile_sizes = []
    config.compilation_config.set_splitting_ops_for_v1(config.parallel_config.all2all_backend)
    # A pass of vLLM's looks for these in each graph. They come with its CUDA library, and never run here.
    for name in (
        "rotary_embedding fused_add_rms_norm fused_add_rms_norm_static_fp8_quant rms_norm silu_and_mul "
        "rms_norm_dynamic_per_token_quant rms_norm_static_fp8_quant silu_and_mul_quant fused_qk_norm_rope"
    ).split():
        torch.library.define(f"_C::{name}", "(Tensor x) -> ()")

def attend(self, layer, query, key, value, *_, output, **__):
    heads = (x.transpose(0, 1) for x in (query, key, value))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    return output.copy_(attended.transpose(0, 1))
CPUAttentionBackendImpl.forward = attend

from autogemm.cache import store
from autogemm.inductor.select import contest, race
from autogemm.runtime import launchers
from autogemm.tuning import api, client

# A shared CPU's timings decide nothing, so kernels and fusions win.
def fixed(trial):
    return trial if trial.failure else replace(trial, noise=0.0, time_us=1.0 if trial.binary else 2.0)
screen, final = client.Worker.trial, client.Worker.race
measure, bind, run = race.measure, launchers.bind, api.run
client.Worker.trial = lambda *args: fixed(screen(*args))
client.Worker.race = lambda self, problem, trials, *_: list(map(fixed, final(self, problem, trials, 0.01)))
race.measure = lambda *args: {name: 1.0 if name == contest.FUSED else 9.0 for name in measure(*args)}
launched, tunings = [], []
def counted(trial, problem, *rest):
    launch = bind(trial, problem, *rest)
    return lambda *args: (launched.append(problem.op), launch(*args))
launchers.bind = counted
api.run = lambda *args, **more: (tunings.append(1), run(*args, **more))[1]

with set_current_vllm_config(config), torch.inference_mode():
    distributed.init_distributed_environment(1, 0, f"file://{folder}/meeting", 0, "gloo")
    distributed.initialize_model_parallel()
    model = get_model(vllm_config=config)
    ids, expected = torch.load(f"{folder}/expected.pt")
    for length in (16, 7, 1):  # the first stands for the run that sizes the KV cache
        if length == 7:
            tunings.clear()
        launched.clear()
        with set_forward_context(None, config, num_tokens=length):
            hidden = model(ids[:length], torch.arange(length))
        logits = model.compute_logits(hidden[-1:])
        torch.testing.assert_close(logits[0], expected[length - 1], rtol=1e-3, atol=1e-3)
print(launched.count("matmul"), launched.count("gated_linear"), len(tunings))
"""


@pytest.fixture
def serve(planted, empty_cache, tmp_path):
    model, ids = build(), tokens(rows=1, length=16)
    model.save_pretrained(tmp_path)
    torch.save((ids[0], model(ids).logits[0].detach()), tmp_path / "expected.pt")
    caches = {name: str(tmp_path.parent / name) for name in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")}

    def run(mode, extra, **settings):
        """The plain and the gated launches of the last step, and the times it tuned after the first."""
        (tmp_path / "meeting").unlink(missing_ok=True)
        process = start(WORKER, tmp_path, mode, json.dumps(extra), **PRIVATE, **caches, **settings)
        return tuple(map(int, output_of(process).split(os.linesep)[-1].split()))

    return run


def test_it_does_nothing_unless_it_is_asked_for(serve):
    assert serve("NONE", {}) == (0, 0, 0)


def test_eager_layers_are_tuned_as_they_load(serve):
    assert serve("NONE", {"autogemm": True}) == (9, 0, 0)


def test_vllms_compiler_fuses_with_our_pass_and_its_cache_needs_no_tuner(serve):
    assert serve("VLLM_COMPILE", {"autogemm": True}, AUTOGEMM_MAX_M="16") == (7, 2, 0)
    assert serve("VLLM_COMPILE", {"autogemm": True}, AUTOGEMM_MAX_M="16", AUTOGEMM_MODE="strict") == (7, 2, 0)


def test_a_wrong_value_is_refused(serve):
    with pytest.raises(AssertionError, match="must be true or false, not 'yes'"):
        serve("NONE", {"autogemm": "yes"})

"""vLLM's engine with the plugin and without: its start, its KV cache, and its speed under four loads.

The models have the widths of Qwen2.5 7B and Qwen3 30B-A3B, and random weights. Each engine starts twice in a
process of its own: from empty caches, and from those that it left. The loads are timed after the second.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

DENSE = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
EXPERTS = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}
INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
INT4["modules_in_block_to_quantize"] = ["self_attn", "mlp"]  # there is no file for vLLM to read them from
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
BLOCK_FP8 = FP8 | {"weight_block_size": [128, 128]}
MODELS = {
    "bf16": DENSE,
    "int4": DENSE | {"quantization_config": INT4},
    "fp8": DENSE | {"quantization_config": FP8},
    "block-fp8": DENSE | {"quantization_config": BLOCK_FP8},
    "experts": EXPERTS,
    "int4-experts": EXPERTS | {"quantization_config": INT4},
    "fp8-experts": EXPERTS | {"quantization_config": BLOCK_FP8},
}
# Requests at once, the tokens of each prompt, and those that each generates.
LOADS = {
    "batch 1": (1, 16, 128),
    "batch 16": (16, 16, 128),
    "batch 128": (128, 16, 64),
    "prefill": (8, 1024, 1),
}
VOCABULARY, ROUNDS = 152064, 7


def engine(folder: str, is_ours: bool, times_loads: bool) -> dict[str, float]:
    start = time.perf_counter()
    from vllm import LLM, SamplingParams

    limits = {"max_model_len": 2048, "max_num_batched_tokens": 8192, "enable_prefix_caching": False}
    how = {"load_format": "dummy", "skip_tokenizer_init": True, "additional_config": {"autogemm": is_ours}}
    llm = LLM(folder, **limits, **how)
    found = {
        "start": time.perf_counter() - start,
        "blocks": llm.llm_engine.vllm_config.cache_config.num_gpu_blocks,
    }
    draw = random.Random(0)

    def seconds(requests: int, prompt: int, generated: int) -> float:
        prompts = [{"prompt_token_ids": draw.choices(range(VOCABULARY), k=prompt)} for _ in range(requests)]
        sampling = SamplingParams(max_tokens=generated, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        llm.generate(prompts, sampling, use_tqdm=False)
        return time.perf_counter() - start

    for name, load in LOADS.items() if times_loads else ():
        found[name] = statistics.median(seconds(*load) for _ in range(ROUNDS))
    return found


def two_starts(config: dict[str, Any], is_ours: bool) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        names = "AUTOGEMM_CACHE_DIR", "VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"
        environment = os.environ | {name: f"{folder}/{name}" for name in names}
        environment["VLLM_USE_FLASHINFER_SAMPLER"] = "0"  # a start would compile it, and no load uses it
        commands = ([sys.executable, __file__, "--alone", json.dumps([folder, is_ours, x])] for x in (0, 1))
        for command in commands:
            subprocess.run(command, env=environment, check=True, stdout=sys.stderr)
        return [json.loads(Path(folder, f"{times_loads}.json").read_text()) for times_loads in (0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--alone", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.alone:
        folder, _, times_loads = options.alone
        Path(folder, f"{times_loads}.json").write_text(json.dumps(engine(*options.alone)))
        return
    columns = ["Model", *LOADS, "First start, s", "Later start, s", "KV blocks: first, later, stock"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    for name in options.models:
        sizes = {"num_hidden_layers": options.layers, "vocab_size": VOCABULARY, "torch_dtype": "bfloat16"}
        stock, ours = (two_starts(MODELS[name] | sizes, is_ours) for is_ours in (False, True))
        speedups = [f"{stock[1][load] / ours[1][load]:.3f}×" for load in LOADS]
        starts = [f"{a['start']:.0f} against {b['start']:.0f}" for a, b in zip(ours, stock, strict=True)]
        blocks = ", ".join(str(each["blocks"]) for each in (*ours, stock[1]))
        print("| " + " | ".join([name, *speedups, *starts, blocks]) + " |", flush=True)


if __name__ == "__main__":
    main()

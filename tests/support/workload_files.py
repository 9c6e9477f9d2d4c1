"""Small files for the tests of the workload readers."""

import contextlib
import importlib.util
import json
import tempfile
from pathlib import Path
from unittest import mock

from autogemm import workloads

LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
EXPERTS = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}


def read(content, **options):
    """Bytes, text or a JSON value, from a file whose name tells nothing."""
    if not isinstance(content, bytes | str):
        content = json.dumps(content, indent=1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "shapes")
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return workloads.read(file, **options)


def counts(content, **options):
    return dict(read(content, **options).counts)


def problems(content, **options):
    return list(counts(content, **options))


def event(name, dims, strides=None, dtype="c10::BFloat16", **more):
    args = {"Input Dims": dims, "Input type": [dtype] * len(dims)}
    args |= {"Input Strides": strides} if strides else {}
    return {"ph": "X", "cat": "cpu_op", "name": f"aten::{name}", "ts": 0, "dur": 1, "args": args} | more


@contextlib.contextmanager
def without(*libraries):
    """As if these were not installed."""
    find = importlib.util.find_spec
    with mock.patch(
        "importlib.util.find_spec", lambda name, *rest: None if name in libraries else find(name, *rest)
    ):
        yield

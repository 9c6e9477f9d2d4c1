"""vllm_worker.py for a model with experts. The argument lists the models, in JSON.

vLLM's loader, modular kernel and `TritonExperts` run, and so does its Triton kernel, in Triton's interpreter.
torch stands in for its CUDA operators. Its CUTLASS backend takes its Triton kernel at every size.
"""

import functools
import inspect
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
import triton_interpreter
import vllm_worker
from closeness import error
from vllm import _custom_ops as ops
from vllm.model_executor.layers.fused_moe import fused_moe, utils
from vllm.model_executor.layers.fused_moe.experts import cutlass_moe, triton_cutlass_moe, triton_moe
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

from autogemm.integrations.vllm import experts, rivals

FP8, calls = torch.float8_e4m3fn, []


def rounded(x, scale=None, use_per_token_if_dynamic=False):
    if scale is None:
        most = (
            x.float().abs().amax(-1, keepdim=True)
            if use_per_token_if_dynamic
            else x.float().abs().max()[None]
        )
        scale = most.clamp_min(1e-10) / 448
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


def rounded_in_blocks(x, size, *_, **__):
    values, scales = rounded(x.unflatten(1, (-1, size)), None, True)
    return values.flatten(1), scales.flatten(1)


def gated(both):
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def local(ids, expert_map):
    return ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)


def each_choice_alone(ids, config, _tokens, _top, _count, expert_map, **_):
    """As vLLM assigns a few tokens to its kernel's blocks, with no sort."""
    return None, local(ids, expert_map).flatten(), torch.tensor([ids.numel() * config["BLOCK_SIZE_M"]]).int()


def route(weights, ids, _sources, logits, *_, **__):
    top, chosen = logits.float().topk(ids.shape[1])
    weights.copy_(top.softmax(-1)), ids.copy_(chosen)


def interpret_vllms_kernel(folder):
    functions = fused_moe.write_zeros_to_output, fused_moe.fused_moe_kernel
    texts = (inspect.getsource(getattr(each, "fn", each)) for each in functions)
    text = "\n".join(["import triton", "import triton.language as tl", *texts])
    kernel = triton_interpreter.load(SimpleNamespace(symbol="theirs", text=text), folder).fused_moe_kernel

    class Launcher:
        def __getitem__(self, grid):
            return lambda *args, **how: triton_interpreter._run(functools.partial(kernel[grid], **how), *args)

    fused_moe.fused_moe_kernel, fused_moe.triton, triton_moe.tl = Launcher(), triton, triton.language
    tile = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 256, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}
    triton_moe.try_get_optimal_moe_config = lambda *_, **__: tile


def stand_in_for_operators():
    ops.scaled_fp8_quant, utils.per_token_group_quant_fp8 = rounded, rounded_in_blocks
    ops.silu_and_mul_per_block_quant = lambda x, group_size, quant_dtype: rounded_in_blocks(
        gated(x.float()), group_size
    )
    ops.topk_softmax, ops.moe_sum = route, lambda rows, out, *_: torch.sum(rows, 1, out=out)
    triton_moe._prepare_expert_assignment = each_choice_alone
    triton_moe.masked_amax_scale = lambda x, _, row_valid: rounded(x[row_valid])[1]
    triton_moe.TritonExperts.activation = lambda _, __, out, both: out.copy_(gated(both))
    for kind in (triton_moe.TritonExperts, cutlass_moe.CutlassExpertsFp8):
        kind._supports_current_device = staticmethod(lambda: True)
    either = triton_cutlass_moe.TritonOrCutlassExperts
    either._select_experts_impl = lambda self, *_: self.fallback_experts
    either.workspace_shapes = lambda self, *sizes: self.fallback_experts.workspace_shapes(*sizes)
    type(current_platform).supports_fp8 = lambda *_: True


def serve(folder, backend):
    """Also repeats the first call that was ours, as a rank that has half of the experts."""
    calls.clear()
    found = vllm_worker.serve(folder, {"autogemm": True}, dtype="bfloat16", interprets=True, backend=backend)
    kernel, given = next(call for call in calls if "workspace13" in call[1])  # which no rehearsal has
    ids = torch.rand(len(given["output"]), 8).topk(2).indices.int()
    ids[-1] = -1
    given |= {
        "topk_ids": ids,
        "global_num_experts": 8,
        "expert_map": torch.tensor([-1, 2, 0, -1, -1, 3, 1, -1]).int(),
    }
    outputs = [torch.empty_like(given["output"]) for _ in range(2)]
    with torch.inference_mode():
        for apply, output in zip((experts._ours, type(kernel).apply.__wrapped__), outputs, strict=True):
            apply(kernel, **given | {"output": output})
    tokens = [len(given["output"]) for _, given in calls[-5:-1]]
    return {
        "error": found["error"],
        "rival": type(kernel).__name__,
        "tokens": tokens,
        "apart": error(*outputs),
    }


if __name__ == "__main__":
    vllm_worker.stand_in_for_kernels()
    vllm_worker.fix_times()
    stand_in_for_operators()
    init_workspace_manager(torch.device("cpu"))
    vllm_worker.race.measure = lambda _, contenders, __: dict(zip(contenders, (1.0, 2.0), strict=True))
    ours, rivals._RACED, rivals.warn_once = experts._ours, (1,), sys.exit
    experts._ours = lambda kernel, **given: (calls.append((kernel, given)), ours(kernel, **given))[1]
    with tempfile.TemporaryDirectory() as scratch:
        interpret_vllms_kernel(Path(scratch))
        print(json.dumps([serve(**each) for each in json.loads(sys.argv[1])]))

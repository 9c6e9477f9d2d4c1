"""Experts in 16 bits or fp8, as two routed GEMMs that use vLLM's weights and workspaces where they lie.

Every rounding to fp8 is vLLM's own: the rows come rounded, and its functions round those between the GEMMs.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.epilogue import parse
from autogemm.ops.gemms import gemm_of
from autogemm.ops.moe import chosen_experts
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime.dispatch import Gemm

FP8 = torch.float8_e4m3fn
_FIRST, _SECOND = "workspace13", "workspace2"  # the output may lie in the first


def scaling_of(declared: Any, w1: Tensor, w2: Tensor) -> str | None:
    """`declared` is vLLM's `quant_config`. A tensor's scale serves as each row's. None for what we lack."""
    if not declared.quant_dtype == w1.dtype == w2.dtype == FP8:
        return None
    pairs = (w1, declared.w1_scale), (w2, declared.w2_scale)
    if any(scales.dtype != torch.float32 for _, scales in pairs):
        return None
    if declared.block_shape is None:
        are_rows = all(scales.numel() in (len(w), len(w) * w.shape[1]) for w, scales in pairs)
        return "row" if are_rows else None
    are_blocks = [*declared.block_shape] == [SCALE_BLOCK] * 2 and all(
        w.shape == (len(scales), *(size * SCALE_BLOCK for size in scales.shape[1:])) for w, scales in pairs
    )
    return "block" if are_blocks else None


def rounding_of(declared: Any) -> str:
    """How vLLM rounds the rows, which its time and ours depend on."""
    if declared.block_shape or declared.per_act_token_quant:
        return "by blocks" if declared.block_shape else "by tokens"
    return "as a whole" if declared.a2_scale is None else "by a fixed scale"


def rounded(declared: Any, rows: Tensor, fixed_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The rows in fp8, and their scales."""
    from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

    how = declared.per_act_token_quant, declared.block_shape
    return moe_kernel_quantize_input(rows, fixed_scale, FP8, *how)  # type: ignore[no-any-return]


def run(
    kernel: Any,
    ids: Tensor,
    *,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    activation: Any,
    **given: Any,
) -> None:
    """`ids` are this rank's indices. A choice of no expert has a row of zeros, which changes no scale."""
    from vllm._custom_ops import moe_sum

    declared, (tokens, top), chosen = kernel.quant_config, ids.shape, chosen_experts(ids, len(w1))
    scaling = None if w1.dtype != FP8 else "block" if declared.block_shape else "row"
    gemm = functools.partial(_gemm, scaling, output.dtype)

    def product(which: Gemm, workspace: str, a: Tensor, b: Tensor, *rest: Tensor) -> Tensor:
        out = _room(given.get(workspace), output, len(chosen), b.shape[-1])
        return which.run((a, b, *rest, chosen), (), (out,))[0]

    gating, b, scales = f"{activation.value}(acc) * up", w1.data.mT, []
    if not scaling:
        hidden = product(gemm(top, gating, 2), _FIRST, hidden_states, *b.chunk(2, -1))
    else:
        of_x, of_b = given.get("a1q_scale"), _scales(w1, declared.w1_scale, scaling)
        of_x = _for_each_choice(declared.a1_scale if of_x is None else of_x, tokens, top)
        if scaling == "block":  # no kernel gates block scales
            both = product(gemm(top, ""), _FIRST, hidden_states, b, of_x, of_b)
            hidden, of_hidden = _gated_in_blocks(kernel, activation, both)
        else:
            halves = *b.chunk(2, -1), of_x, *of_b.chunk(2, -1)
            gated = product(gemm(top, gating, 2), _FIRST, hidden_states, *halves)
            hidden, of_hidden = rounded(declared, gated, given["a2_scale"])
        scales = [_for_each_choice(of_hidden, len(hidden), 1), _scales(w2, declared.w2_scale, scaling)]
    rows = product(gemm(1, "acc * col0"), _SECOND, hidden, w2.data.mT, topk_weights.reshape(-1, 1), *scales)
    moe_sum(rows.unflatten(0, ids.shape), output)


@functools.cache
def _gemm(scaling: str | None, dtype: torch.dtype, top: int, epilogue: str, b_count: int = 1) -> Gemm:
    sort = {"dtype": "e4m3", "out_dtype": dtypes.parse(dtype), "scaling": scaling} if scaling else {}
    epilogue = epilogue and str(parse(epilogue))
    return gemm_of(op="grouped_mm", top=top, epilogue=epilogue, b_count=b_count, **sort)


def _room(workspace: Tensor | None, like: Tensor, rows: int, width: int) -> Tensor:
    """A rehearsal has no workspace, and not every kernel of vLLM's needs as large a one as ours."""
    if workspace is None or workspace.dtype != like.dtype or workspace.numel() < rows * width:
        return like.new_empty(rows, width)
    return workspace.as_strided((rows, width), (width, 1))


def _scales(weight: Tensor, scales: Tensor, scaling: str) -> Tensor:
    """A view, made at each call, since vLLM may load other weights or move experts between ranks."""
    if scaling == "block":
        return scales.data.mT
    return scales.data.view(len(weight), -1).expand(weight.shape[:2])


def _for_each_choice(scales: Tensor, tokens: int, top: int) -> Tensor:
    """A routed GEMM has a row of scales for each row of its output. For one token or scale it is a view."""
    rows: Tensor = torch.atleast_2d(scales.data)
    return rows[:tokens, None].expand(tokens, top, -1).flatten(0, 1)


def _gated_in_blocks(kernel: Any, activation: Any, both: Tensor) -> tuple[Tensor, Tensor]:
    """As vLLM does it: in one kernel, unless the scales must be powers of two."""
    from vllm._custom_ops import silu_and_mul_per_block_quant
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    if activation.value == "silu" and not is_deep_gemm_e8m0_used():
        return silu_and_mul_per_block_quant(both, SCALE_BLOCK, FP8)  # type: ignore[no-any-return]
    kernel.activation(activation, gated := both.new_empty(len(both), both.shape[1] // 2), both)
    return rounded(kernel.quant_config, gated, None)

"""Packs a weight of vLLM's as its scheme declares it, whatever its values.

A trainer's engine starts on dummy weights, which may need no zero points where the real ones will.
"""

from collections.abc import Mapping, Sequence

from torch import Tensor

from autogemm.ops.quantized import checkpoints
from autogemm.ops.quantized.encoding import Encoded, with_zero_points


def awq(qweight: Tensor, qzeros: Tensor, scales: Tensor) -> Encoded:
    size = _group_size(qweight.shape[-2], scales.shape[-2])
    return with_zero_points(checkpoints.awq(qweight, qzeros, scales, group_size=size))


def compressed(tensors: Mapping[str, Tensor], blocks: Sequence[int] | None = None) -> Encoded:
    """By compressed-tensors' names, `weight_shape` among them."""
    size = _group_size(int(tensors["weight_shape"][-1]), tensors["weight_scale"].shape[-1])
    weight = checkpoints.compressed_tensors(tensors, group_size=size, block_structure=blocks)
    return with_zero_points(weight) if "weight_zero_point" in tensors else weight


def _group_size(k: int, count: int) -> int | None:
    """vLLM refuses a group that does not divide K."""
    return k // count if count > 1 else None

"""The tensor functions. A first call tunes; whatever no kernel takes goes to torch."""

from autogemm.ops.dense import addmm, gated_linear, linear, matmul
from autogemm.ops.grouped import grouped_mm, scaled_grouped_mm
from autogemm.ops.head import linear_cross_entropy
from autogemm.ops.moe import experts
from autogemm.ops.quantized import PackedTensor, QuantizedWeight, quantize
from autogemm.ops.scaled import scaled_mm

__all__ = [
    "PackedTensor",
    "QuantizedWeight",
    "addmm",
    "experts",
    "gated_linear",
    "grouped_mm",
    "linear",
    "linear_cross_entropy",
    "matmul",
    "quantize",
    "scaled_grouped_mm",
    "scaled_mm",
]

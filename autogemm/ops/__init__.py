"""The tensor functions. A first call tunes; whatever no kernel takes goes to torch."""

from autogemm.ops.dense import addmm, gated_linear, linear, matmul
from autogemm.ops.grouped import grouped_mm
from autogemm.ops.scaled import scaled_mm

__all__ = ["addmm", "gated_linear", "grouped_mm", "linear", "matmul", "scaled_mm"]

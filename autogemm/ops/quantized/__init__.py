"""Quantized weights: the class, how values become one, others' checkpoints, and linear layers on them."""

from autogemm.ops.quantized.weight import QuantizedWeight, quantize

__all__ = ["QuantizedWeight", "quantize"]

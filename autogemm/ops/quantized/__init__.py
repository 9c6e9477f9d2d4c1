"""Quantized weights: their encoding, the tensor and the module that hold them, and others' checkpoints."""

from autogemm.ops.quantized.encoding import Encoded
from autogemm.ops.quantized.tensor import PackedTensor, SavedTensor
from autogemm.ops.quantized.weight import QuantizedWeight, Weight, as_tensor, quantize

__all__ = ["Encoded", "PackedTensor", "QuantizedWeight", "SavedTensor", "Weight", "as_tensor", "quantize"]

"""Kernels from CUTLASS's generator, for sm_80 to sm_100a."""

from autogemm.families.cutlass.family import CutlassFamily

__all__ = ["CutlassFamily"]

"""The path by which families of other packages import these."""

from autogemm.gemm.kernel import BuildCost, Candidate, Kernel, Knobs, Source, Tiling

__all__ = ["BuildCost", "Candidate", "Kernel", "Knobs", "Source", "Tiling"]

"""The triton family's kernels on the CPU, by way of Triton's interpreter.

They take what the planted family does not: 16-bit and 8-bit types, groups, routing and packed weights.
"""

import ctypes

import torch
import triton_interpreter

from autogemm.cache.lookup import Range
from autogemm.cache.results import TORCH, Result, Trial
from autogemm.device import CPU, REFERENCE
from autogemm.errors import UnsupportedError
from autogemm.families import Launcher, LibraryFamily
from autogemm.families.triton import TritonFamily
from autogemm.runtime.host import torch_dtype
from autogemm.runtime.operands import Operands

TRITON, L40S = TritonFamily(), REFERENCE["sm_89"]


class InterpretedFamily(LibraryFamily):
    device_kind = "cpu"
    supports = TRITON.supports

    def __init__(self, folder):
        self.folder = folder

    def candidates(self, problem, device):
        """The widest tiles first, since the interpreter pays for each program and not for its size."""
        tiled = [each for each in TRITON.offers(problem, L40S) if each.tiling]  # a canonical one has none
        return sorted(tiled, key=lambda each: -each.tiling.n * each.tiling.k)

    def launcher(self, candidate, problem, matrices):
        module = triton_interpreter.load(TRITON.source(candidate.kernel), self.folder)

        def bind(addresses, scalars):
            tensors = dict(zip(matrices, map(tensor_at, addresses, matrices.values()), strict=True))
            operands = Operands(problem.signature, tensors, tuple(scalars))
            if run := triton_interpreter.bind(module, problem, candidate.knobs, operands):
                return run
            raise UnsupportedError("the kernel does not take these sizes or strides")

        return Launcher(lambda _stream, _workspace, addresses, scalars: bind(addresses, scalars)())

    def has_won(self, _model, problem, along=None):
        """Stands in for the store's look-up, with the first kernel as the winner at this one size."""
        kernels = (Trial(each, None, 1.0) for each in self.offers(problem, CPU)[:1])
        result = Result(problem, "", "", (*kernels, Trial(TORCH, None, 2.0)), searched={"triton": "quick"})
        size = getattr(problem, along or "m")
        return Range(along or "m", size, size, result)


def tensor_at(address, matrix):
    dtype = torch_dtype(matrix.dtype)
    count = 1 + sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.strides, strict=True))
    memory = (ctypes.c_byte * (count * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(matrix.shape, matrix.strides)

"""The `cublaslt` family: each algorithm that the library's heuristic offers. torch takes only the first.

A kernel is a rank among those. Its knobs are the sizes at which the heuristic is asked, so that it stays the
algorithm that was verified when a table runs it at other sizes.
"""

import functools
import operator
import threading
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_float, c_int8, c_int32, c_size_t, c_void_p
from typing import Any

from autogemm.device import Device, driver
from autogemm.errors import LoadError, UnsupportedError
from autogemm.families.base import TENSOR_CORE_TYPES, Launcher, LibraryFamily
from autogemm.families.cublaslt import library
from autogemm.families.cublaslt.library import Algorithm, Matmul, Option, Storage, version
from autogemm.kernel import Candidate, Kernel, Knobs
from autogemm.problem import Problem
from autogemm.problem.layout import Matrix
from autogemm.problem.signature import ALIGNED
from autogemm.problem.span import SIZES

_PLAIN, _BIAS, _GELU = 1, 4, 32
# Its ReLU is left out, since it turns NaN into 0.
_EPILOGUES = {
    "": _PLAIN,
    "acc + full0": _PLAIN,
    "s0 * acc + s1 * full0": _PLAIN,
    "acc + row0": _BIAS,
    "acc + row0 + full1": _BIAS,
    "gelu_tanh(acc)": _GELU,
    "gelu_tanh(acc + row0)": _GELU | _BIAS,
}
_SCALE_MODES = {"row": 3, "group": 4, "block": 5}


class CublasLtFamily(LibraryFamily):
    supports = (TENSOR_CORE_TYPES | {"fp32", "epilogue"},)

    def candidates(self, problem: Problem, device: Device) -> Iterator[Candidate]:
        """None for a GPU that is not here, since only the library knows what it has."""
        is_exact = problem.dtype != "int8" or problem.out_dtype == "int32"
        is_offered = is_exact and problem.layout[2] == "r" and problem.epilogue in _EPILOGUES
        if is_offered and device.index is not None and version():
            knobs = Knobs.of(**{f"at_{name}": getattr(problem, name) for name in SIZES})
            for rank in range(library.ALGORITHMS):
                kernel = Kernel("cublaslt", f"algorithm_{rank}", {"rank": rank, "of": version()})
                yield Candidate(kernel, knobs)

    def launcher(self, candidate: Candidate, problem: Problem, matrices: Mapping[str, Matrix]) -> Launcher:
        config, own = candidate.kernel.config, dict[str, Any](candidate.knobs.own)
        if not f"{config['of']}.".startswith(f"{version()}."):
            raise LoadError(f"some kernels were chosen among those of cuBLASLt {config['of']}; tune again")
        asked = problem.resized(**{name: own[f"at_{name}"] for name in SIZES})
        found = algorithms(asked, driver.current_device())
        if config["rank"] >= len(found):
            raise UnsupportedError(f"cuBLASLt offers {len(found)} algorithms")
        return bind(found[config["rank"]], problem, matrices)

    def toolchain(self) -> dict[str, str | None]:
        return {"cublaslt": version()}


@functools.lru_cache(maxsize=256)
def algorithms(problem: Problem, device: int, reductions: int = library.IN_FP32) -> list[Algorithm]:
    """For matrices whose lines are as close as the problem's alignment lets them be."""

    def matrix(name: str) -> Matrix:
        slot = problem.signature.slots[name]
        stored = problem.signature.out if slot.kind else slot.operand
        return Matrix.aligned(problem.shape(slot), stored)

    matmul = _matmul(problem, {name: matrix(name) for name in ("a", "b0", _c(problem), "out0")})
    for option in _pointers(problem):
        matmul.set(option, c_void_p(256))  # the heuristic looks at their alignment
    return matmul.algorithms(device, reductions)


def bind(algorithm: Algorithm, problem: Problem, matrices: Mapping[str, Matrix]) -> Launcher:
    matmul, device = _matmul(problem, matrices), driver.current_device()
    places = list(problem.signature.slots)
    pointers = {option: places.index(name) for option, name in _pointers(problem).items()}
    for option, name in _pointers(problem).items():
        _require_readable(problem, name, matrices[name])
        matmul.set(option, c_void_p(matrices[name].address))
    size, handle = matmul.workspace_bytes(device, algorithm), library.handle(device)
    setting = threading.Lock()
    operands = operator.itemgetter(*map(places.index, ("b0", "a", _c(problem), "out0")))
    number, factors = c_int32 if problem.dtype == "int8" else c_float, (1, int(_c(problem) != "out0"))
    alpha: Any = number(factors[0])
    beta: Any = number(factors[1])
    a, b, c, d, scratch, on_stream = (c_void_p() for _ in range(6))
    of_a, of_b, of_c, of_d = matmul.layouts
    product = byref(alpha), a, of_a, b, of_b, byref(beta), c, of_c, d, of_d
    arguments = handle, matmul.description, *product, byref(algorithm), scratch, c_size_t(size), on_stream

    def run(stream: int, workspace: int, addresses: Sequence[int], scalars: Sequence[Any]) -> None:
        with setting:
            a.value, b.value, c.value, d.value = operands(addresses)
            scratch.value, on_stream.value = workspace, stream
            if scalars:
                alpha.value, beta.value = scalars
            for option, place in pointers.items():
                matmul.set(option, c_void_p(addresses[place]))
            library.call("Matmul", *arguments)

    return Launcher(run, size)


def _matmul(problem: Problem, matrices: Mapping[str, Matrix]) -> Matmul:
    """A row-major output is the column-major one of B' @ A', so the library's A is our B."""
    signature = problem.signature

    def storage(name: str, dtype: str, order: str, alignment: int) -> Storage:
        (_, rows, cols), found = matrices[name].shape, matrices[name].layout(order)
        if found.order != order or found.alignment < alignment:
            raise UnsupportedError(f"{name} lies otherwise than the output")
        extents = (cols, rows, found.strides[1]) if order == "r" else (rows, cols, found.strides[2])
        return Storage(dtype, *extents, problem.batch, found.strides[0], alignment)

    options: dict[Option, Any] = {
        Option.TRANSPOSE_A: c_int32(signature.b.order == "c"),
        Option.TRANSPOSE_B: c_int32(signature.a.order == "c"),
        Option.EPILOGUE: c_int32(_EPILOGUES[problem.epilogue]),
    }
    for option, operand in ((Option.SCALE_MODE_A, signature.b), (Option.SCALE_MODE_B, signature.a)):
        if operand.scaling in _SCALE_MODES:
            options[option] = c_int32(_SCALE_MODES[operand.scaling])
    if problem.fast_accum:
        options[Option.FAST_ACCUM] = c_int8(1)
    stored = zip(
        ("b0", "a", _c(problem), "out0"), (signature.b, signature.a, *[signature.out] * 2), strict=True
    )
    return Matmul(tuple(storage(name, x.dtype, x.order, x.alignment) for name, x in stored), options)


def _c(problem: Problem) -> str:
    """The slot that is added to the product. With none, the library still wants to be told of one."""
    return next((slot.name for slot in problem.signature.having("input") if slot.kind == "full"), "out0")


def _pointers(problem: Problem) -> dict[Option, str]:
    """The slots whose addresses belong to the description."""
    bias = {Option.BIAS: "input0"} if _EPILOGUES[problem.epilogue] & _BIAS else {}
    return bias | ({Option.SCALE_A: "scale_b", Option.SCALE_B: "scale_a"} if problem.scaling else {})


def _require_readable(problem: Problem, name: str, matrix: Matrix) -> None:
    """The library takes no strides for these. Block scales are column-major, in columns of 4n."""
    slot, (count, rows, cols) = problem.signature.slots[name], matrix.shape
    wanted = {"row": (0, None, 1), "col": (0, 1, None), "one": (0, None, None), None: (0, 1, rows)}[slot.kind]
    strides = zip((count, rows, cols), matrix.strides, wanted, strict=True)
    is_dense = all(size == 1 or step in (None, stride) for size, stride, step in strides)
    is_padded = slot.kind is not None or rows % 4 == 0
    has_type = name != "input0" or matrix.dtype != "fp32" or not problem.scaling  # fp8's bias has 16 bits
    if not (is_dense and is_padded and has_type) or matrix.address % ALIGNED:
        raise UnsupportedError(f"cuBLASLt cannot read {name} as it lies")

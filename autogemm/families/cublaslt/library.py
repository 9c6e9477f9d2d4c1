"""cuBLASLt, through ctypes. It is the copy that torch has loaded, and its matrices are column-major."""

import contextlib
import ctypes
import enum
import functools
import importlib.util
import os
import re
import subprocess
import weakref
from collections.abc import Mapping
from ctypes import byref, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from autogemm.device import driver
from autogemm.errors import LaunchError, LoadError, UnsupportedError

ALGORITHMS = 8
WORKSPACE_BYTES = 32 << 20  # what NVIDIA asks for on Hopper
IN_FP32, ANY_REDUCTION = 2, 7  # masks of the ways to add up a split of K; the others round on the way

_TYPES = {"fp32": 0, "tf32": 0, "fp16": 2, "int8": 3, "int32": 10, "bf16": 14, "e4m3": 28, "e5m2": 29}
_COMPUTE_32F, _COMPUTE = 68, {"int8": 72, "tf32": 77}
_BATCH_COUNT, _BATCH_STRIDE = 5, 6
_MOST_WORKSPACE, _REDUCTIONS, _FIRST_ALIGNMENT = 1, 3, 5
_REFUSALS = (7, 8, 15)  # an invalid value, another architecture, and not supported


class Option(enum.IntEnum):
    """Members of cublasLtMatmulDescAttributes_t."""

    TRANSPOSE_A = 3
    TRANSPOSE_B = 4
    EPILOGUE = 7
    BIAS = 8
    SCALE_A = 17
    SCALE_B = 18
    FAST_ACCUM = 25
    SCALE_MODE_A = 31
    SCALE_MODE_B = 32


class Storage(NamedTuple):
    dtype: str
    rows: int
    cols: int
    leading: int
    batch: int
    batch_stride: int
    alignment: int


class Algorithm(ctypes.Structure):
    """cublasLtMatmulHeuristicResult_t, which starts with the algorithm itself."""

    _fields_ = (("opaque", c_uint64 * 8), ("workspace_bytes", c_size_t), ("rest", c_int32 * 6))


class Matmul:
    """D = epilogue(alpha * A @ B + beta * C), for matrices that are stored as these four."""

    def __init__(self, matrices: tuple[Storage, ...], options: Mapping[Option, Any]) -> None:
        dtype, self._alignments = matrices[0].dtype, [matrix.alignment for matrix in matrices]
        factors = _TYPES["int32" if dtype == "int8" else "fp32"]
        self._made: list[tuple[str, c_void_p]] = []
        weakref.finalize(self, _destroy, self._made)
        self.description = self._create("MatmulDesc", _COMPUTE.get(dtype, _COMPUTE_32F), factors)
        for option, value in options.items():
            self.set(option, value)
        distinct = {matrix: self._layout(matrix) for matrix in dict.fromkeys(matrices)}
        self.layouts = [distinct[matrix] for matrix in matrices]

    def set(self, option: Option, value: Any) -> None:
        _set("MatmulDesc", self.description, option, value)

    def algorithms(self, device: int, reductions: int = IN_FP32) -> list[Algorithm]:
        """The heuristic's picks, best first."""
        preference, found, count = self._create("MatmulPreference"), (Algorithm * ALGORITHMS)(), c_int32()
        wishes = {_MOST_WORKSPACE: c_uint64(WORKSPACE_BYTES), _REDUCTIONS: c_uint32(reductions)}
        for name, value in (*wishes.items(), *enumerate(map(c_uint32, self._alignments), _FIRST_ALIGNMENT)):
            _set("MatmulPreference", preference, name, value)
        self._ask("MatmulAlgoGetHeuristic", device, preference, ALGORITHMS, found, byref(count))
        return list(found[: count.value])

    def workspace_bytes(self, device: int, algorithm: Algorithm) -> int:
        """Raises UnsupportedError if it does not take these matrices."""
        checked = Algorithm()
        self._ask("MatmulAlgoCheck", device, byref(algorithm), byref(checked))
        return int(checked.workspace_bytes)

    def _ask(self, name: str, device: int, *args: object) -> None:
        call(name, handle(device), self.description, *self.layouts, *args)

    def _layout(self, matrix: Storage) -> c_void_p:
        sizes = map(c_int64, (matrix.rows, matrix.cols, matrix.leading))
        layout = self._create("MatrixLayout", _TYPES[matrix.dtype], *sizes)
        if matrix.batch > 1:
            _set("MatrixLayout", layout, _BATCH_COUNT, c_int32(matrix.batch))
            _set("MatrixLayout", layout, _BATCH_STRIDE, c_int64(matrix.batch_stride))
        return layout

    def _create(self, kind: str, *args: object) -> c_void_p:
        made = c_void_p()
        call(f"{kind}Create", byref(made), *args)
        self._made.append((kind, made))
        return made


def _destroy(made: list[tuple[str, c_void_p]]) -> None:
    for kind, each in made:
        call(f"{kind}Destroy", each)


@functools.cache
def handle(_device: int) -> c_void_p:
    """Of the current device. Making one may allocate, and its first use may be in a capture."""
    made = c_void_p()
    with driver.sparing_captures():
        call("Create", byref(made))
    return made


def call(name: str, *args: object) -> None:
    if status := _function(name)(*args):
        raise (UnsupportedError if status in _REFUSALS else LaunchError)(
            f"cublasLt{name} gave status {status}"
        )


def _set(kind: str, target: c_void_p, name: int, value: Any) -> None:
    call(f"{kind}SetAttribute", target, name, byref(value), c_size_t(ctypes.sizeof(value)))


@functools.cache
def version() -> str | None:
    """Of the copy that torch uses, as "13.1.0". None for a torch that has none."""
    try:
        number = _library().cublasLtGetVersion()
    except LoadError:
        return None
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@functools.cache
def _function(name: str) -> Any:
    return _library()[f"cublasLt{name}"]


@functools.cache
def _library() -> ctypes.CDLL:
    """The copy that torch has loaded; or in a command that has no need of torch, the one that it would."""
    torch = importlib.util.find_spec("torch")
    linker = str(Path(torch.origin).with_name("lib") / "libtorch_cuda.so") if torch and torch.origin else ""
    if os.path.exists(linker):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(linker, os.RTLD_NOLOAD)  # a look-up goes on into what it links
        with contextlib.suppress(OSError):  # a slim image has no ldd
            linked = subprocess.run(["ldd", linker], capture_output=True, text=True, check=False).stdout
            if found := re.search(r"libcublasLt\.so\S* => (/.*) \(0x", linked):
                return ctypes.CDLL(found[1])
    raise LoadError("this torch has no cuBLASLt")

"""Reads what nvcc, ptxas and triton_aot.py print."""

import os
import re

from autogemm.cache.binaries import Resources
from autogemm.errors import ToolchainError

_ERROR = re.compile(
    r"^(?:.*[(:]\d+\)?: (?:catastrophic |fatal )?error\b|ptxas .*\berror\b|nvcc fatal"
    r"|rejected: |ptxas fatal *: (?:\(C\d+\)|Unresolved)).*",
    re.M,
)
_STARVED = re.compile(
    r"signal 9|\bKilled\b|out of memory|bad_alloc|cannot allocate memory|memory exhausted|no space left"
    r"|disk quota|resource temporarily unavailable|memory allocation failure",
    re.I,
)
# A missing or unfit host compiler, or a toolkit that lacks a part. No key holds either.
_BROKEN_TOOLCHAIN = re.compile(
    r"^.*(?:nvcc fatal.*host compiler|unsupported (?:GNU|clang) version|cannot find -l|cannot execute"
    r"|(?:cuda_\w+\.h|crt/\S+|nv/target|cuda/std/\S+|\bg(?:cc|\+\+)): No such file|: not found$"
    r"|compiler and CUDA toolkit headers are incompatible|Unsupported \.version).*",
    re.M,
)
# The variables by which the compilers are led to other headers, programs and flags.
_STEERING = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "GCC_EXEC_PREFIX", "COMPILER_PATH"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "TRITON_PTXAS_PATH"),
)


def resources(log: str, symbol: str) -> Resources:
    """A kernel's functions have its symbol in their mangled names."""
    parts = log.split("Compiling entry function")[1:]
    own = "".join(part for part in parts if symbol in part.partition("\n")[0])
    registers, spill_bytes, shared_bytes, stack_bytes = (
        max(map(int, re.findall(pattern, own)), default=0)
        for pattern in (
            r"Used (\d+) registers",
            r"(\d+) bytes spill stores",
            r"(\d+) bytes smem",
            r"(\d+) bytes stack frame",
        )
    )
    warnings = {
        re.sub(r"\s*(?:in|for) (?:the )?function '.*", "", text).strip()
        for text in re.findall(r"Potential Performance Loss: (.*)", log)
        if symbol in text or "function '" not in text
    }
    return Resources(registers, spill_bytes, shared_bytes, tuple(sorted(warnings)), stack_bytes)


def first_error(log: str) -> str | None:
    """The first real error, without the flood of template instantiations, or a folder in its path."""
    found = _ERROR.search(log)
    return re.sub(r"^rejected: |(?<![\w.])/\S*/", "", found[0]).strip()[:400] if found else None


def was_starved(log: str, status: int) -> bool:
    """Whether a build ended for want of memory or disk."""
    return status in (-9, 137) or bool(_STARVED.search(log))


def toolchain_fault(log: str) -> str | None:
    """The line that shows that no source could have been built here."""
    found = _BROKEN_TOOLCHAIN.search(log)
    return found[0].strip()[:400] if found else None


def broken_machine(compiler: str, log: str, status: int) -> ToolchainError:
    """The cause and the remedy, for a failed build that no kernel is to blame for."""
    error = _ERROR.search(log)  # with its folders, which tell whose header it is
    cause = toolchain_fault(log) or (error[0].strip()[:400] if error else last_line(log))
    variables = " and ".join(name for name in _STEERING if os.environ.get(name))
    remedy = f"try without {variables}" if variables else "install or mend what that names"
    if was_starved(log, status):
        remedy = "free some memory or disk"
    return ToolchainError(f"{compiler} cannot build on this machine: {cause}; {remedy}")


def last_line(log: str) -> str:
    return (log.strip().splitlines() or ["no output"])[-1].strip()[:400]

"""A program that compiles ./kernel.py to ./kernel.cubin and ./launch.json, with no GPU.

Its arguments are two compute capabilities: the GPU's, and that whose instructions the kernels use.
The module defines the jitted function `gemm`, and:

    PARAMETERS  for each parameter of `gemm`: its Triton type and the field of autogemm.h that it takes
    ALIGNED     pointer parameters, and the bytes that each is a multiple of
    MULTIPLES   fields, and the number that each is a multiple of; the launcher declines other values
    TILE        the rows and columns of the output that a program computes at once
    OPTIONS     num_warps, num_stages and the like

It may also define:

    PERSISTENT  true if each program takes every so-manyth tile
    HELPERS     the tile and options of `sort` and `reduce`, which have the same parameters. Their cubins
                follow the first in the file; runtime/cubins.py says when they run.
    CAPABILITY  of an older architecture, to whose instructions the kernels keep

The cubin is launched through the CUDA driver, so serving needs neither Triton nor a C compiler.
"""

import contextlib
import functools
import importlib
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

_MOST_REGISTERS = 255
_NEWEST_PORTABLE = 89  # for later GPUs, Triton writes PTX that runs on no other


def main() -> None:
    folder = Path.cwd()
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.insert(0, str(folder))

    module = importlib.import_module("kernel")
    capability, instructions = int(sys.argv[1]), getattr(module, "CAPABILITY", int(sys.argv[2]))
    if capability > _NEWEST_PORTABLE and not _ptxas_knows(capability):
        instructions = min(instructions, _NEWEST_PORTABLE)
    images, launch = _build(module, "gemm", module.OPTIONS, capability, instructions)
    launch |= description(module)
    for name, helper in getattr(module, "HELPERS", {}).items():
        image, own = _build(module, name, module.OPTIONS | helper["options"], capability, instructions)
        launch["helpers"][name] |= {**own, "offset": len(images)}
        images += image
    (folder / "kernel.cubin").write_bytes(images)
    (folder / "launch.json").write_text(json.dumps(launch))


def description(module: ModuleType) -> dict[str, Any]:
    """What launch.json has that needs no compiler."""
    return {
        "tile": module.TILE,
        "multiples": module.MULTIPLES,
        "parameters": [module.PARAMETERS[name][1] for name in module.gemm.arg_names],
        "persistent": getattr(module, "PERSISTENT", False),
        "helpers": {name: {"tile": each["tile"]} for name, each in getattr(module, "HELPERS", {}).items()},
    }


def _build(
    module: ModuleType, function: str, options: dict[str, Any], capability: int, instructions: int
) -> tuple[bytes, dict[str, Any]]:
    """The code of one function, and how it is launched. ptxas's account of it goes to the log.

    Left to itself, ptxas may spill to fit one more block on an SM. It is then told not to.
    """
    for limit in ({}, {"maxnreg": _MOST_REGISTERS}):
        with contextlib.redirect_stdout(io.StringIO()) as log:
            built = _compile(module, function, options | limit, capability, instructions)
        spills = re.search(r"[1-9]\d* bytes spill stores", log.getvalue())
        if not spills or f"Used {_MOST_REGISTERS} registers" in log.getvalue():
            break
    print(log.getvalue())
    return built


def _compile(
    module: ModuleType, function: str, options: dict[str, Any], capability: int, instructions: int
) -> tuple[bytes, dict[str, Any]]:
    import triton
    from triton.backends.compiler import GPUTarget

    names = module.gemm.arg_names
    divisors = [
        module.ALIGNED.get(name) or module.MULTIPLES.get(module.PARAMETERS[name][1]) for name in names
    ]
    source = triton.compiler.ASTSource(
        getattr(module, function),
        signature={name: module.PARAMETERS[name][0] for name in names},
        attrs={(index,): [["tt.divisibility", step]] for index, step in enumerate(divisors) if step},
    )
    triton.knobs.nvidia.dump_ptxas_log = instructions == capability
    try:
        kernel = triton.compile(source, target=GPUTarget("cuda", instructions, 32), options=options)
    except triton.CompilationError as error:
        sys.exit(f"rejected: {str(error.__cause__ or error).strip().splitlines()[-1]}")
    except RuntimeError as error:
        if "PassManager" not in str(error):
            raise
        sys.exit("rejected: one of Triton's passes failed on it")
    if getattr(kernel.metadata, "global_scratch_size", 0):
        sys.exit("rejected: the kernel needs scratch memory from Triton's launcher")

    ptx = kernel.asm["ptx"]
    entry = ptx.partition(".entry")[2].partition(")")[0]
    image = kernel.asm["cubin"] if instructions == capability else _assembled(ptx, capability, options)
    return image, {
        "function": kernel.metadata.name,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "hidden_parameters": len(re.findall(r"\.param\b", entry)) - len(names),  # null scratch pointers
    }


def _assembled(ptx: str, capability: int, options: dict[str, Any]) -> bytes:
    """An older architecture's PTX, for this one. Where ptxas does not know it, that is left to the driver."""
    if not _ptxas_knows(capability):
        return ptx.encode() + b"\0"
    Path("older.ptx").write_text(ptx)
    contracts = str(options.get("enable_fp_fusion", True)).lower()
    flags = ["-v", f"--gpu-name=sm_{capability}", f"--fmad={contracts}"]
    command = [_ptxas(capability), *flags, "older.ptx", "-o", "older.cubin"]
    print(subprocess.check_output(command, stderr=subprocess.STDOUT, text=True))
    return Path("older.cubin").read_bytes()


def _ptxas(capability: int) -> str:
    from triton.backends.nvidia.compiler import get_ptxas

    return str(get_ptxas(capability).path)


@functools.cache
def _ptxas_knows(capability: int) -> bool:
    return f"'sm_{capability}'" in subprocess.check_output([_ptxas(capability), "--help"], text=True)

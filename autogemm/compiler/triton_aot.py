"""A program that compiles ./kernel.py to ./kernel.cubin and ./launch.json, with no GPU.

The module defines the jitted function `gemm`, and:

    PARAMETERS  for each parameter of `gemm`: its Triton type and the field of autogemm.h that it takes
    ALIGNED     pointer parameters, and the bytes that each is a multiple of
    MULTIPLES   fields, and the number that each is a multiple of; the launcher declines other values
    TILE        the rows and columns of the output that one program computes
    OPTIONS     num_warps and num_stages

The cubin is launched through the CUDA driver, so serving needs neither Triton nor a C compiler.
"""

import importlib
import json
import os
import re
import sys
from pathlib import Path


def main() -> None:
    folder = Path.cwd()
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    os.environ.pop("TRITON_INTERPRET", None)
    sys.path.insert(0, str(folder))

    import triton
    from triton.backends.compiler import GPUTarget

    module = importlib.import_module("kernel")
    names = module.gemm.arg_names
    divisors = [
        module.ALIGNED.get(name) or module.MULTIPLES.get(module.PARAMETERS[name][1]) for name in names
    ]
    source = triton.compiler.ASTSource(
        module.gemm,
        signature={name: module.PARAMETERS[name][0] for name in names},
        attrs={(index,): [["tt.divisibility", step]] for index, step in enumerate(divisors) if step},
    )
    try:
        kernel = triton.compile(
            source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=module.OPTIONS
        )
    except triton.CompilationError as error:
        sys.exit(f"rejected: {str(error.__cause__ or error).strip().splitlines()[-1]}")
    except RuntimeError as error:
        if "PassManager" not in str(error):
            raise
        sys.exit("rejected: one of Triton's passes failed on it")
    if getattr(kernel.metadata, "global_scratch_size", 0):
        sys.exit("rejected: the kernel needs scratch memory from Triton's launcher")

    entry = kernel.asm["ptx"].partition(".entry")[2].partition(")")[0]
    launch = {
        "function": kernel.metadata.name,
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "tile": module.TILE,
        "multiples": module.MULTIPLES,
        "parameters": [module.PARAMETERS[name][1] for name in names],
        "hidden_parameters": len(re.findall(r"\.param\b", entry)) - len(names),  # null scratch pointers
    }
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    (folder / "launch.json").write_text(json.dumps(launch))

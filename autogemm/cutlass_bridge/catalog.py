"""The generator's GEMM operations, as plain data in the cache.

The generator runs in a process of its own, through a link in the cache: importing it parses `sys.argv` and
writes to `builtins`, and one process could hold only one version.
"""

import json
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from autogemm import cache
from autogemm.cache import locks, scratch
from autogemm.compiler.diagnostics import last_line
from autogemm.compiler.processes import execute
from autogemm.cutlass_bridge.installation import PACKAGE, Installation
from autogemm.device.arch import Arch
from autogemm.errors import CacheError, ToolchainError
from autogemm.kernel import digest

_SCRIPT = Path(__file__).with_name("script.py")
_TIMEOUT_SECONDS = 600

# The function that makes the kernels of each generation and type; of several, the first that exists.
_FUNCTIONS = {
    (75, "half"): ["GenerateSM75_TensorOp_1688"],
    (75, "int8"): ["GenerateSM75_TensorOp_8816_TN"],
    (80, "half"): ["GenerateSM80_TensorOp_16816"],
    (80, "tf32"): ["GenerateSM80_TensorOp_1688_fast_math"],
    (80, "int8"): ["GenerateSM80_TensorOp_16832_TN"],
    (89, "fp8"): ["GenerateSM89_TensorOp_16832_fp8_fp32acc", "GenerateSM89_TensorOp_16832_fp8"],
    (90, "half"): ["GenerateSM90_TensorOp_16b_WGMMA_gemm"],
    (90, "tf32"): ["GenerateSM90_TensorOp_tf32_WGMMA_gemm"],
    (90, "int8"): ["GenerateSM90_TensorOp_int8_WGMMA_gemm"],
    (90, "fp8"): ["GenerateSM90_TensorOp_fp8_WGMMA_gemm"],
    (90, "block"): ["GenerateSM90_TensorOp_fp8_WGMMA_gemm_with_blockwise"],
    (100, "half"): ["GenerateSM100_TensorOp_16b_UMMA_gemm"],
    (100, "tf32"): ["GenerateSM100_TensorOp_32b_UMMA_gemm"],
    (100, "int8"): ["GenerateSM100_TensorOp_int8_UMMA_gemm"],
    (100, "fp8"): ["GenerateSM100_TensorOp_fp8_UMMA_gemm"],
    (100, "block"): ["GenerateSM100_TensorOp_fp8_UMMA_gemm_with_blockwise"],
    (120, "block"): ["GenerateSM120_TensorOp_fp8_UMMA_gemm_with_blockwise"],
    (100, "micro fp8"): ["GenerateSM100_TensorOp_mixed_8bits_UMMA_gemm_with_block_scaled"],
    (100, "micro fp4"): ["GenerateSM100_TensorOp_fp4_UMMA_gemm_with_block_scaled"],
    (103, "micro fp4"): ["GenerateSM103_TensorOp_fp4_ultra_UMMA_gemm_with_block_scaled"],
    (120, "micro fp8"): ["GenerateSM120_TensorOp_mixed_8bits_UMMA_gemm_with_block_scaled"],
    (120, "micro fp4"): ["GenerateSM120_TensorOp_fp4_UMMA_gemm_with_block_scaled"],
}
_CLASSES = {"fp16": "half", "bf16": "half", "e4m3": "fp8", "e5m2": "fp8", "tf32": "tf32", "int8": "int8"}
_CLASSES |= {"e2m1": "fp4"}

# The digits are pruning, cluster size, tile multiplier and instruction width. 1253 is unpruned, with
# clusters of up to 2, tiles up to 16 instructions deep, and every width. sm_100 refuses clusters under 4.
_LEVELS = {90: 1253, 100: 1493}
_BLOCKWISE_LEVEL = 1212  # tiles one block of scales deep, and widths that are powers of two


class GeneratorError(ToolchainError):
    """`step` is "import", "enumerate" or "emit"; `place` is a file and line of the generator."""

    def __init__(self, step: str, exception: str, place: str) -> None:
        super().__init__(f"CUTLASS's generator fails to {step}: {exception} ({place})")
        self.step, self.exception, self.place = step, exception, place


class Operation(NamedTuple):
    """All fields but `name` are its structure, which identifies it across versions."""

    kind: str  # "Universal" is the 2.x interface, and "Universal3x" the 3.x
    a: str
    b: str
    accumulator: str
    layout: str  # of A and B, such as "rc"
    alignment: tuple[int, ...]  # of A and B, in elements
    tile: tuple[int, ...]
    cluster: tuple[int, ...]
    schedule: str  # in 2.x, the math operation
    stream_k: bool
    stages: int  # this and the next two only in 2.x
    warps: tuple[int, ...]
    instruction: tuple[int, ...]
    traits: str = ""  # the output, the epilogue and whatever else; empty in a main loop
    name: str = ""


def mainloops(
    installation: Installation,
    generation: int,
    cuda: str,
    a: str,
    b: str,
    layout: str,
    is_grouped: bool = False,
    is_blockwise: bool = False,
    is_microscaled: bool = False,
) -> list[Operation]:
    """The main loops for A and B of these dtypes and this layout, far past the generator's default level.

    generation:     the compute capability that they were written for: 75, 80, 89, 90, 100, 103 or 120.
    is_blockwise:   whether they scale fp8 block by block, between MMAs.
    is_microscaled: whether the MMA itself applies scales, which CUTLASS calls "block scaled".
    cuda:           the toolkit's version, such as "13.0".
    """
    types = "block" if is_blockwise else "micro " * is_microscaled + _CLASSES.get(a, "")
    scales = "Blockwise" * is_blockwise + "BlockScaled" * is_microscaled
    functions = _FUNCTIONS.get((generation, types))
    if functions is None:
        return []
    a, b = (dtype.replace("tf32", "fp32") for dtype in (a, b))  # as they lie in memory
    request = {
        "capability": generation,
        "cuda": cuda,
        "level": _BLOCKWISE_LEVEL if is_blockwise and generation == 90 else _LEVELS.get(generation, 0),
        "kernels": "all",
        "functions": functions,
        "kind": "Grouped" * is_grouped + scales + "Universal" + "3x" * (generation >= 90),
        "a": a,
    }
    operations = _catalog(installation, request, (b, layout))
    return [operation for operation in operations if operation.accumulator in ("fp32", "int32")]


def survey(installation: Installation, arch: Arch, cuda: str) -> list[Operation]:
    """Every GEMM of CUTLASS's default library for an architecture, with its name.

    On sm_90a and sm_100a, for which 3.x has every type, 2.x is left out.
    The generator also emits a sample of them. Raises GeneratorError for whichever step fails.
    """

    def library(generations: list[int], kernels: str) -> list[Operation]:
        functions = [f"GenerateSM{generation}" for generation in generations]
        request = {"capability": arch.capability, "cuda": cuda, "level": 0, "kernels": kernels}
        return _catalog(installation, {**request, "functions": functions}) if functions else []

    older = [each for each in arch.cutlass_generations if each < 90 and arch.capability not in (90, 100)]
    newer = [each for each in arch.cutlass_generations if each >= 90]
    return library(older, "all") + library(newer, "")  # unfiltered, 2.x makes one tile alone


def _catalog(
    installation: Installation, request: Mapping[str, Any], only: tuple[str, str] | None = None
) -> list[Operation]:
    """The generator's answer to a request, which is asked once. `only` picks B's dtype and a layout."""
    key = digest(request, installation.generator_digest, digest(_SCRIPT.read_text()))
    path = cache.root() / "catalogs" / f"{key}.json"

    def chosen(rows: list[Any]) -> list[Operation]:
        return msgspec.convert([row for row in rows if only in (None, (row[2], row[4]))], list[Operation])

    def stored() -> list[Operation] | None:
        return cache.read(path, lambda entry: chosen(entry.fields["rows"]))

    if (operations := stored()) is not None:
        return operations
    with locks.entry(key):
        if (operations := stored()) is not None:
            return operations
        rows = _ask(installation, request)
        cache.write_entry(path, {"request": request, "rows": rows})
    return chosen(rows)


def link(installation: Installation) -> Path:
    """The generator imports itself as cutlass_library, whatever its own folder is called."""
    path = cache.root() / "links" / installation.generator_digest / PACKAGE
    with cache.writing(path):
        if not path.is_symlink() and path.exists():
            raise CacheError(f"{path} should be a link to CUTLASS's generator, but is not a link; remove it")
        if not path.is_symlink() or path.readlink() != installation.generator:
            aside = path.with_name(f".{uuid.uuid4().hex}.tmp")
            aside.symlink_to(installation.generator, target_is_directory=True)
            aside.replace(path)
    return path


def _ask(installation: Installation, request: Mapping[str, Any]) -> list[list[Any]]:
    """The rows that script.py gives for a request."""
    # -I -S: the standard library alone, so that no other installed cutlass_library can be picked up.
    command = [sys.executable, "-I", "-S", "-B", str(_SCRIPT), str(link(installation)), json.dumps(request)]
    with scratch.folder() as folder, cache.writing(folder / "reply.json"):
        status, log = execute(command, _TIMEOUT_SECONDS, cwd=folder)
        if status != 0 or not (folder / "reply.json").is_file():
            cause = f"it ended with status {status}: {last_line(log)}"
            raise GeneratorError("enumerate", cause, "generator.py")
        reply = json.loads((folder / "reply.json").read_bytes())
    if "error" in reply:
        raise GeneratorError(**reply["error"])
    return list(reply["rows"])

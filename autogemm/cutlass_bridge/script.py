"""Imports one version of CUTLASS's generator, and describes its GEMM operations as plain data.

    python script.py LINK REQUEST

catalog.py runs this file by its path, with the standard library alone. The answer goes to reply.json.
A row holds the fields of catalog.Operation, in order.
"""

import importlib
import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

Row = tuple[Any, ...]

TYPES = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "s8": "int8", "s32": "int32"}
LAYOUTS = {"RowMajor": "r", "ColumnMajor": "c"}
# What else tells two operations apart, in the versions that have it.
TRAITS = ("mixed_input_mode", "mixed_input_shuffle", "ScaleFactorA", "ScaleFactorVectorSize")
TRAITS_OF_BLOCKS = ("ScaleFactorMVecSize", "ScaleFactorNVecSize", "ScaleFactorKVecSize")


def load(link: Path) -> Any:
    """Before 3.2.1 the modules import each other by bare names, and some later ones still do."""
    sys.path[:0] = [str(link.parent), str(link)]
    is_package = link.name in (link / "generator.py").read_text(errors="replace")
    return importlib.import_module(f"{link.name}.generator" if is_package else "generator")


def new_manifest(generator: Any, request: dict[str, Any]) -> Any:
    """Its arguments grow with the version, so they come from the generator's own parser."""
    arguments = generator.define_parser().parse_args([])
    arguments.operations, arguments.kernels = "gemm", request["kernels"]
    arguments.architectures = str(request["capability"])
    arguments.instantiation_level = str(request["level"])
    return generator.Manifest(arguments)


def word(value: Any) -> str:
    name = getattr(value, "name", str(value))
    return TYPES.get(name) or LAYOUTS.get(name) or name


def describe_mainloop(operation: Any) -> Row:
    tile, a, b = operation.tile_description, operation.A, operation.B
    math, shape = tile.math_instruction, tuple(tile.threadblock_shape)
    is_3x = operation.gemm_kind.name.endswith("3x")
    if is_3x and 100 <= operation.arch < 120:  # there the generator's tile is that of the whole cluster
        shape = (*math.instruction_shape[:2], shape[2])
    return (
        operation.gemm_kind.name,
        word(a.element),
        word(b.element),
        word(math.element_accumulator),
        word(a.layout) + word(b.layout),
        (a.alignment, b.alignment),
        shape,
        tuple(tile.cluster_shape[:2]),
        operation.kernel_schedule.name if is_3x else math.math_operation.name,
        word(getattr(operation, "tile_scheduler", "")) == "StreamK",
        # The 3.x builders choose these three, and what the generator says of them varies by version.
        0 if is_3x else tile.stages,
        () if is_3x else tuple(tile.warp_count),
        () if is_3x else tuple(math.instruction_shape),
    )


def describe_rest(operation: Any) -> Row:
    """The output, then all other traits, then the name."""
    c, d = operation.C, getattr(operation, "D", operation.C)
    math = operation.tile_description.math_instruction
    traits = [
        f"{word(c.element)}>{word(d.element)}:{word(d.layout)}{d.alignment}",
        word(getattr(operation, "epilogue_schedule", "ScheduleAuto")),
        word(math.opcode_class),
        word(math.element_a),
        word(math.math_operation),
        *(word(x.complex_transform) for x in (operation.A, operation.B) if x.element.name.startswith("c")),
        *(word(value) for name in TRAITS + TRAITS_OF_BLOCKS if (value := getattr(operation, name, None))),
    ]
    if scales := getattr(operation, "ScaleFactorD", None):
        traits += [word(scales.element), word(scales.layout)]
    return " ".join(traits), operation.procedural_name()


def mainloops(generator: Any, request: dict[str, Any]) -> list[Row]:
    """The distinct main loops that the named functions make. The epilogue will be our own."""
    rows: set[Row] = set()

    def collect(operation: Any) -> None:
        # tf32 with two row-major operands needs an epilogue that swaps them. We swap them ourselves.
        if (
            getattr(operation, "gemm_kind", None) == kind
            and word(operation.A.element) == request["a"]
            and operation.epilogue_schedule.name != "EpilogueTransposed"
        ):
            rows.add(describe_mainloop(operation))

    kind = getattr(generator.GemmKind, request["kind"], None)
    if kind is None:
        return []
    options = {"gemm_kind": kind} if kind.name.startswith("Grouped") else {}
    manifest = new_manifest(generator, request)
    manifest.append = collect  # its own spends ten times as long on naming as the rest takes
    generator.CreateGemmUniversal3xOperator = sparing(generator.CreateGemmUniversal3xOperator, request["a"])
    for name in request["functions"]:
        if hasattr(generator, name):
            getattr(generator, name)(manifest, request["cuda"], **options)
            break
    return sorted(rows)


def sparing(create: Callable[..., Any], a_type: str) -> Callable[..., Any]:
    """`create`, less the calls for another type, and the schedules that differ only in their epilogue."""
    seen: set[Row] = set()

    def create_new(manifest: Any, layouts: Any, tiles: Any, types: Any, *rest: Any, **named: Any) -> Any:
        first = types if isinstance(types, dict) else types[0]
        if word(first["a_type"]) != a_type:
            return []
        if len(layouts) == len(tiles) == 1 and first is types and rest:
            tile, (a, b, _) = tiles[0], layouts[0]
            key = (*tile.threadblock_shape, *tile.cluster_shape, a[0].name, b[0].name, str(named))
            key += (first["b_type"].name, first["acc_type"].name)
            fresh = {pair[0].name: pair for pair in rest[0] if (key, pair[0].name) not in seen}
            seen.update((key, name) for name in fresh)
            rest = (list(fresh.values()), *rest[1:])
        return create(manifest, layouts, tiles, types, *rest, **named)

    return create_new


def whole_library(generator: Any, request: dict[str, Any]) -> list[Any]:
    """What CUTLASS's own build would hold for an architecture, through its real manifest."""
    manifest = new_manifest(generator, request)
    for name in request["functions"]:
        if hasattr(generator, name):
            getattr(generator, name)(manifest, request["cuda"])
    return list(manifest.operations_by_name.values())


def emit(generator: Any, operations: list[Any]) -> None:
    """Has the generator write C++ for one operation of each kind and schedule."""
    sample = {
        (op.gemm_kind, getattr(op, "kernel_schedule", None), getattr(op, "epilogue_schedule", None)): op
        for op in operations
    }
    for operation in sample.values():
        with generator.EmitGemmConfigurationLibrary(os.curdir, "sample") as library:
            library.emit(operation)
        if operation.procedural_name() not in Path("sample.cu").read_text():
            raise ValueError(f"the source written for {operation.procedural_name()} does not define it")


def failure(step: str, error: BaseException, link: Path) -> dict[str, str]:
    frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if isinstance(error, SyntaxError):
        frames.append((error.filename or "", error.lineno))
    places = [f"{Path(file).name}:{line}" for file, line in frames if file.startswith(str(link))]
    message = str(error).strip().partition("\n")[0]
    return {
        "step": step,
        "exception": f"{type(error).__name__}: {message}".removesuffix(": "),
        "place": places[-1] if places else "generator.py",
    }


def answer(link: Path, request: dict[str, Any]) -> dict[str, Any]:
    step = "import"
    try:
        generator = load(link)
        step = "enumerate"
        if "a" in request:
            return {"rows": mainloops(generator, request)}
        operations = whole_library(generator, request)
        rows = sorted(describe_mainloop(op) + describe_rest(op) for op in operations)
        step = "emit"
        emit(generator, operations)
    except (Exception, SystemExit) as error:
        return {"error": failure(step, error, link)}
    return {"rows": rows}


if __name__ == "__main__":
    _, link_text, request_text = sys.argv
    del sys.argv[1:]  # the generator parses them as it is imported
    Path("reply.json").write_text(json.dumps(answer(Path(link_text), json.loads(request_text))))

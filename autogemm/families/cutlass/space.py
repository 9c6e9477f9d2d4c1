"""The kernels that can serve a problem, and the run-time knobs that are worth trying with each."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from autogemm import dtypes
from autogemm.compiler import nvcc
from autogemm.cutlass_bridge import Installation, Operation, mainloops
from autogemm.device import Device
from autogemm.families.cutlass import rules
from autogemm.families.cutlass.spec import SCHEDULES, Spec, is_fast_accum
from autogemm.kernel import Candidate, Kernel, Knobs, Tiling
from autogemm.problem import Problem
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.signature import ALIGNED

_ASSUMED_CUDA = "13.0"  # kernels can be listed on a machine that could not build them
_SMALL_M = 256  # up to here, a tile's narrow side may fit M better than its 64-row side does
_SPLITS = (2, 3, 4, 6, 8, 16)

Option = tuple[Spec, Kernel, Tiling]


class Query(NamedTuple):
    """All that decides a list of kernels. Problems of many sizes share one."""

    base: Spec  # with no main loop yet
    is_grouped: bool
    fast_accum: bool
    alignment: tuple[int, ...]  # bytes


def queries(problem: Problem, device: Device, generations: Sequence[int]) -> list[Query]:
    """3.x where it has the type and TMA can reach the operands, and else 2.x, which takes narrower loads."""
    if not generations:
        return []
    # CUTLASS moves whole vectors, so the lengths of the lines count as their pitches do.
    alignment = tuple(map(min, problem.alignment, problem.dense_alignment))
    is_grouped, is_blockwise = problem.signature.grouped, problem.scaling == "block"
    newest, is_fp8 = max(generations), problem.dtype in dtypes.FP8
    forms: list[tuple[bool, int]] = []  # whether swapped, and the generation
    if _has_3x(problem, device, newest) and _suits_tma(problem, alignment):
        # Hopper multiplies tf32 with two row-major operands only as the transposed product.
        must_swap = newest == 90 and problem.dtype == "tf32" and problem.layout[:2] == "rr"
        is_short = problem.m // (problem.batch if is_grouped else 1) <= min(_SMALL_M, problem.n)
        is_short &= newest != 120 and not (is_grouped and is_blockwise)  # these have no narrow tile
        swaps = [True] if must_swap else [False, True] if is_short else [False]
        forms += [(swapped, newest) for swapped in swaps]
    needs_3x = (
        is_grouped or is_blockwise or problem.signature.microscaling or (is_fp8 and 89 not in generations)
    )
    if not needs_3x and (not forms or newest == 120):  # there, only 2.x has small tiles
        forms.append(
            (problem.layout[2] == "c", 89 if is_fp8 else min(generations))
        )  # its output is row-major
    operands = (problem.dtype, problem.b_dtype, problem.out_dtype, problem.layout)
    bases = [Spec(*operands, problem.epilogue, problem.scaling, *form) for form in forms]
    return [Query(base, is_grouped, problem.fast_accum, alignment) for base in bases]


def _has_3x(problem: Problem, device: Device, generation: int) -> bool:
    if problem.signature.microscaling:
        return generation >= 100
    if generation == 120:
        return problem.scaling == "block" or problem.dtype == problem.b_dtype == "e4m3"
    if generation == 100 and problem.signature.grouped and problem.scaling == "block":
        return False  # it loads four of A's scales at once, so groups would have to start on multiples of 4
    return generation >= 90 and not (problem.dtype == "int8" and device.arch == "sm_103a")  # no such MMA


def _suits_tma(problem: Problem, alignment: Sequence[int]) -> bool:
    """The first full input of the epilogue comes in by TMA too."""
    full = [slot.operand.dtype for slot in problem.signature.having("input") if slot.kind == "full"]
    line = problem.contiguous_extents[2]
    return min(alignment) == ALIGNED and all(line * dtypes.size(dtype) % ALIGNED == 0 for dtype in full[:1])


def cuda_version() -> str:
    """What the generator is told, such as "13.0"."""
    return ".".join((nvcc.remembered_version() or _ASSUMED_CUDA).split(".")[:2])


def _listed(query: Query, device: Device, installation: Installation) -> list[Operation]:
    """The generator's main loops for these operands and their scales, of the schedules that we build."""
    base, is_blockwise = query.base, query.base.scaling == "block"
    a, b, _ = base.operands
    operands = cuda_version(), a.dtype, b.dtype, a.order + b.order
    micro = base.scaling if base.scaling in MICROSCALINGS else None
    if micro or (base.generation == 120 and not is_blockwise):  # plain fp8 is MXFP8 with scales of 1
        names = {name for name, each in SCHEDULES.items() if (micro or "mxfp8") in each.microscalings}
        generations = (100, 103) if device.arch == "sm_103a" else (base.generation,)
        catalogs = (mainloops(installation, each, *operands, is_microscaled=True) for each in generations)
        return [operation for listed in catalogs for operation in listed if operation.schedule in names]
    listed = mainloops(installation, base.generation, *operands, query.is_grouped, is_blockwise)
    if base.generation == 120 and query.is_grouped:
        listed = [operation._replace(schedule=f"PtrArray{operation.schedule}") for operation in listed]
    return [operation for operation in listed if operation.schedule in SCHEDULES]


def options(query: Query, device: Device, installation: Installation) -> list[Option]:
    base = query.base
    has_one_precision = base.generation >= 100 or base.scaling == "block"
    operations = [
        operation
        for operation in _listed(query, device, installation)
        if not (operation.stream_k and query.is_grouped)  # listed, but has no scheduler
        and (has_one_precision or is_fast_accum(operation.schedule) == query.fast_accum)
    ]
    specs = _specs_3x(query, operations) if base.is_3x else _specs_2x(query, operations)
    return [
        (spec, spec.kernel(), rules.tiling(spec, device))
        for spec in specs
        if rules.is_sound(spec, device) and rules.is_accepted(spec, installation)
    ]


def _spec(query: Query, operation: Operation) -> Spec:
    main_loop = ("schedule", "tile", "cluster", "stream_k", "stages", "warps", "instruction")
    return query.base._replace(**{field: getattr(operation, field) for field in main_loop})


def _specs_3x(query: Query, operations: Iterable[Operation]) -> Iterator[Spec]:
    for operation in operations:
        yield (spec := _spec(query, operation))
        if query.base.generation == 90 and spec.tile[:2] == (64, 16):  # the generator stops one width short
            yield spec._replace(tile=(64, 8, spec.tile[2]))


def _specs_2x(query: Query, operations: Sequence[Operation]) -> Iterator[Spec]:
    """Each tile with the widest loads that the operands allow. Any of them can be made Stream-K."""
    size = dtypes.size(query.base.dtype)
    allowed = [width // size for width in query.alignment[:2]][:: -1 if query.base.swapped else 1]
    offered = {operation.alignment[0] for operation in operations}
    a, b = (max((width for width in offered if width <= most), default=0) for most in allowed)
    out = min(query.alignment[2] // dtypes.size(query.base.out_dtype), 4 if size == 1 else 8)
    for op in operations:
        if op.alignment[0] == min(a, b):
            spec = _spec(query, op)._replace(alignment=(a, b, out))
            yield from (spec, spec._replace(stream_k=True))


def candidates(problem: Problem, device: Device, option: Option) -> Iterator[Candidate]:
    spec, kernel, tiling = option
    if spec.is_3x and not _fits(problem, spec):
        return
    loses_to = "" if _has_won_on_hopper(problem, spec) else "hopper"
    candidate = functools.partial(Candidate, kernel, tiling=tiling, loses_to=loses_to)
    if spec.is_grouped:  # its scheduler has no swizzle
        yield candidate(Knobs(), variants=(Knobs(raster=1),))
        return
    down, across = math.ceil(problem.m / tiling.m), math.ceil(problem.n / tiling.n)
    tiles = down * across * problem.batch
    if not spec.stream_k:
        splits = [1]
    elif problem.batch > 1 and not spec.is_3x:
        splits = []
    else:
        splits = _splits(tiles, problem.k // tiling.k, device.sm_count)
    has_order = spec.is_3x and SCHEDULES[spec.schedule].is_persistent and min(down, across) > 1
    raster = int(has_order and down > across)  # a wave then spans the shorter side, and stays squarer
    for count in splits:
        knobs = Knobs(count, 1, raster)
        variants = _orders(knobs, min(down, across)) if has_order and tiles > device.sm_count else ()
        yield candidate(knobs, variants=variants)


def _has_won_on_hopper(problem: Problem, spec: Spec) -> bool:
    """Whether its sort has beaten all other families: ping-pong, where the epilogue is much of the work."""
    reads_a_matrix = any(each.kind == "full" for each in problem.expression.inputs)
    is_pingpong = SCHEDULES[spec.schedule].label == "pingpong" and not spec.is_grouped
    is_large = problem.m > _SMALL_M and problem.dtype in dtypes.HALF
    return is_pingpong and is_large and (problem.batch > 1 or reads_a_matrix)


def _fits(problem: Problem, spec: Spec) -> bool:
    """Leaves out tiles and clusters that are mostly padding, and the narrowest unless it covers a side."""
    rows, cols = (problem.n, problem.m) if spec.swapped else (problem.m, problem.n)
    is_narrow = spec.swapped and spec.tile[1] <= (16 if spec.generation == 90 else 32)
    has_narrow_scales = is_narrow or spec.is_grouped or spec.generation == 120
    if spec.scaling == "block" and problem.m % 4 and not has_narrow_scales:
        return False  # A's scales would come in 16 bytes at a time
    (tall, wide, _), (down, across) = spec.block_tile, spec.cluster
    return (
        wide <= max(2 * cols, 128 if spec.is_microscaled else 32)  # which has no narrow tile
        and tall <= max(2 * rows, 128)
        and (spec.generation == 100 or (down * tall < rows + tall and across * wide < cols + wide))
        and (wide > 8 or cols <= 8)
    )


def _splits(tiles: int, steps: int, sm_count: int) -> list[int]:
    """Splitting K pays only where the last wave is a large share of the work."""
    if tiles > 6 * sm_count or steps < 8:
        return []
    even = [count for count in _SPLITS if tiles * count <= 2 * sm_count and steps >= 4 * count]
    return [0, *even] if tiles % sm_count else even


def _orders(knobs: Knobs, shorter_side: int) -> tuple[Knobs, ...]:
    """Other tile orders. CUTLASS pads the grid to whole bands, so a band must not be too wide for it."""
    orders = [(1, 1 - knobs.raster), (2, knobs.raster), (4, 0), (4, 1), (8, 0), (8, 1)]
    return tuple(Knobs(knobs.splits, *order) for order in orders if order[0] <= shorter_side)

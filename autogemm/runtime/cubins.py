"""The grids and the workspace of a Triton binary, from the launch.json of compiler/triton_aot.py."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from autogemm.errors import UnsupportedError
from autogemm.problem.signature import Signature
from autogemm.runtime.abi import Plan

_MOST_BLOCKS, _MOST_SPLITS = 2**31 - 1, 2**16 - 1  # along a grid's first and second axes
_PITCH = 16  # rows of partial sums start on multiples of this


def fields(plan: Plan, paths: Iterable[str]) -> list[int]:
    """The values at paths such as "b.0.row". The workspace is null until a call has one."""

    def field(path: str) -> int:
        value: Any = plan
        for step in path.split("."):
            value = value[int(step)] if step.isdecimal() else getattr(value, step)
        return int(value)

    return [0 if path == "workspace" else field(path) for path in paths]


def schedule(
    spec: Mapping[str, Any], plan: Plan, signature: Signature, sm_count: int
) -> tuple[dict[str, tuple[int, int]], int]:
    """The grid of each kernel, by name and in order, and the bytes of their workspace."""
    helpers, multiples, tiles = spec.get("helpers", {}), spec["multiples"], _tiles(spec, plan, signature)
    blocks = min(tiles, sm_count) if spec.get("persistent") else tiles
    grids, words = {"gemm": (blocks, plan.splits)}, 0
    if signature.top:
        grids, words = {"sort": (plan.batch, 1), **grids}, plan.batch + plan.m
    elif "total" in helpers:
        (rows, cols), forms = spec["tile"], signature.expression.forms
        grids["total"] = math.ceil(max(plan.m, plan.n) / helpers["total"]["tile"][1]), 1
        words = forms.count("row_sum") * math.ceil(plan.n / cols) * plan.m
        words += forms.count("col_sum") * math.ceil(plan.m / rows) * plan.n
    elif plan.splits > 1 and "reduce" in helpers:
        rows, cols = helpers["reduce"]["tile"]
        grids["reduce"] = plan.batch * math.ceil(plan.m / rows) * math.ceil(plan.n / cols), 1
        words = (
            plan.splits * (1 + signature.gated) * plan.batch * plan.m * math.ceil(plan.n / _PITCH) * _PITCH
        )
    if (
        max(tiles, *(count for count, _ in grids.values())) > _MOST_BLOCKS
        or not 1 <= plan.splits <= (_MOST_SPLITS if "reduce" in helpers else 1)
        or any(value % step for value, step in zip(fields(plan, multiples), multiples.values(), strict=True))
    ):
        raise UnsupportedError("the kernel does not take these sizes or strides")
    return grids, 4 * words


def _tiles(spec: Mapping[str, Any], plan: Plan, signature: Signature) -> int:
    """Of groups, the most that there can be: only the GPU knows their sizes."""
    rows, cols = spec["tile"]
    widths = [plan.n] if signature.gated else plan.b_widths[: signature.b_count]
    across = sum(math.ceil(width / cols) for width in widths)
    if signature.grouped and not signature.along_k:
        return int(min(plan.m, (plan.m + plan.batch * (rows - 1)) // rows) * across)
    return int(plan.batch * math.ceil(plan.m / rows) * across)

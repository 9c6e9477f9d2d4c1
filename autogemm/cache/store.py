"""Results in the cache: results/<GPU model>/<the problem less M>/<M>.json."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from autogemm import cache
from autogemm.cache import binaries, schema, tables
from autogemm.cache.results import Result
from autogemm.kernel import digest
from autogemm.problem import Problem
from autogemm.problem.span import SIZES, cells

NEARBY = 2  # where no table has an M, a result within this factor of it says what runs it
_ONE_TILE = 64  # up to here a call streams its weights, and takes the same time throughout a cell


def folder() -> Path:
    return cache.root() / "results"


def series(problem: Problem) -> str:
    """The key of a problem at any M."""
    return digest(schema.without(problem, "m"))


def path(model: str, problem: Problem) -> Path:
    return folder() / f"{model}/{series(problem)}/{problem.m}.json"


def lock_key(model: str, problem: Problem) -> str:
    return digest(model, problem.to_json())


def save(model: str, result: Result, is_a_copy: bool = False) -> None:
    cache.write_bytes(path(model, result.problem), schema.entry_of(result), is_a_copy)


def load(model: str, problem: Problem) -> Result | None:
    return read(path(model, problem))


def serving(model: str, problem: Problem) -> Result | None:
    """The problem's own result, or else that of its range in a table, or else what a nearby M allows."""
    own = load(model, problem)
    if own and _has_verdict(own):
        return own
    for varies in SIZES:
        if (table := tables.load(model, problem, varies)) and (
            found := table.range_of(getattr(problem, varies))
        ):
            return table.result(found)
    home = path(model, problem).parent
    sizes = [int(file.stem) for file in home.glob("*.json") if file.stem.isdecimal()]
    for m in _by_nearness(sizes, problem.m):
        if (result := read(home / f"{m}.json")) and _has_verdict(result):
            return result if _stretches(result, problem.m) else _left_to_torch(result)
    return None


def any_size(model: str, problem: Problem) -> Result | None:
    """The nearest that has a kernel, however far. Batch-invariant kernels agree, and torch is no choice."""
    found = [read(file) for file in path(model, problem).parent.glob("*.json")]
    for varies in SIZES:
        found += table.results() if (table := tables.load(model, problem, varies)) else ()
    usable = [
        x
        for x in found
        if x and x.measured and not x.winner.is_torch and binaries.is_present(x.winner.binary)
    ]
    return min(usable, key=lambda x: abs(math.log(x.problem.flops / problem.flops)), default=None)


def _has_verdict(result: Result) -> bool:
    return result.measured or result.is_torch_wrong


def _by_nearness(sizes: Iterable[int], m: int) -> list[int]:
    """In a tie the larger wins."""
    nearby = [size for size in sizes if size <= NEARBY * m and m <= NEARBY * size]
    return sorted(nearby, key=lambda size: (max(size, m) / min(size, m), -size))


def _stretches(result: Result, m: int) -> bool:
    """Whether its winner cannot lose at another M.

    With fewer rows a kernel takes no longer, and torch's time falls at most in proportion. One row more
    may double a kernel's time, and leave torch's as it is.
    """
    tuned, speedup = result.problem.m, result.speedup or 1
    if result.is_torch_wrong or speedup >= (NEARBY if m > tuned else tuned / m):
        return True
    return m < tuned <= _ONE_TILE and len(list(cells(m, tuned))) == 1


def _left_to_torch(result: Result) -> Result:
    """No search stands behind this, so a process that may tune does."""
    return replace(result, finalists=(result.baseline,), searched={})


def everything(m: int | None = None) -> Iterator[tuple[str, Result]]:
    """Each stored result, or each for this M, with its GPU model."""
    for file in sorted(folder().glob(f"*/*/{m or '*'}.json")):
        if result := read(file):
            yield file.parent.parent.name, result


def read(file: Path) -> Result | None:
    return schema.read(file, schema.decode)

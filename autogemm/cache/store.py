"""Results in the cache: results/<GPU model>/<the problem less M>/<M>.json."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from autogemm import cache
from autogemm.cache import schema
from autogemm.cache.results import Result
from autogemm.gemm.kernel import digest
from autogemm.gemm.problem import Problem

NEARBY = 2  # a result serves every M within this factor of its own


def folder() -> Path:
    return cache.root() / "results"


def series(problem: Problem) -> str:
    """The key of a problem at any M. Empty fields stay out, so that a release can add one."""
    return digest({name: value for name, value in problem.to_json().items() if value and name != "m"})


def path(model: str, problem: Problem) -> Path:
    return folder() / model / series(problem) / f"{problem.m}.json"


def lock_key(model: str, problem: Problem) -> str:
    return digest(model, problem.to_json())


def save(model: str, result: Result) -> None:
    cache.write_entry(path(model, result.problem), schema.encode(result))


def load(model: str, problem: Problem) -> Result | None:
    return read(path(model, problem))


def by_nearness(sizes: Iterable[int], m: int) -> list[int]:
    """Those of `sizes` whose result could serve `m`, closest first. In a tie the larger wins."""
    nearby = [size for size in sizes if size <= NEARBY * m and m <= NEARBY * size]
    return sorted(nearby, key=lambda size: (max(size, m) / min(size, m), -size))


def nearest(model: str, problem: Problem) -> Result | None:
    """The result for the closest M that has a verdict, if one is nearby."""
    home = path(model, problem).parent
    sizes = [int(file.stem) for file in home.glob("*.json") if file.stem.isdecimal()]
    for m in by_nearness(sizes, problem.m):
        if (result := read(home / f"{m}.json")) and (result.measured or result.is_torch_wrong):
            return result
    return None


def everything() -> Iterator[tuple[str, Result]]:
    """Each stored result, with its GPU model."""
    for file in sorted(folder().glob("*/*/*.json")):
        if result := read(file):
            yield file.parent.parent.name, result


def read(file: Path) -> Result | None:
    try:
        entry = cache.read_entry(file)
        return schema.decode(entry) if entry is not None else None
    except (TypeError, ValueError):
        cache.report_damage(file)
        return None

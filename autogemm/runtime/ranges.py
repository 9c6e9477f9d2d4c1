"""The ranges of tables that have served a call. The next size is often new, and files are slow to read."""

from collections import defaultdict

from autogemm import settings
from autogemm.cache.lookup import lookup
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Size, varying_sizes

_known: defaultdict[object, list[tuple[int, int, Result]]] = defaultdict(list)


def remember(problem: Problem, device: Device, result: Result) -> None:
    """If `result`, which serves `problem`, is a table's."""
    found, keys = lookup(device.model, problem), _keys(problem, device)
    if result.varies and found.result == result and found.varies in keys:
        _known[keys[found.varies]].append((found.first, found.last, result))


def recall(problem: Problem, device: Device) -> Result | None:
    for varies, key in _keys(problem, device).items():
        size = getattr(problem, varies)
        for first, last, result in _known.get(key, ()):
            if first <= size <= last:
                return result
    return None


def forget() -> None:
    _known.clear()


def _keys(problem: Problem, device: Device) -> dict[Size, object]:
    scope = settings.cache_dir(), settings.families(), device.model
    return {varies: (scope, varies, problem.resized(**{varies: 1})) for varies in varying_sizes(problem)[:1]}

"""The ranges of tables that have served a call. The next size is often new, and files are slow to read."""

from collections import defaultdict

from autogemm import settings
from autogemm.cache import store, tables
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.problem import Problem
from autogemm.problem.span import Size

_known: defaultdict[object, list[tuple[int, int, Result]]] = defaultdict(list)


def remember(problem: Problem, device: Device, result: Result) -> None:
    """If `result`, which serves `problem`, is a table's."""
    for varies, key in _keys(problem, device).items():
        table = tables.load(device.model, problem, varies)
        found = table and table.range_of(getattr(problem, varies))
        if table and found and table.result(found) == result:
            _known[key].append((found.first, found.last, result))
            return


def recall(problem: Problem, device: Device) -> Result | None:
    """A search at the problem's own sizes still goes before."""
    for varies, key in _keys(problem, device).items():
        size = getattr(problem, varies)
        for first, last, result in _known.get(key, ()):
            if first <= size <= last:
                return None if store.path(device.model, problem).exists() else result
    return None


def forget() -> None:
    _known.clear()


def _keys(problem: Problem, device: Device) -> dict[Size, object]:
    scope = settings.cache_dir(), settings.families(), device.model
    varying: tuple[Size, ...] = ("m",) if problem.weights else ("m", "k")
    return {varies: (scope, varies, problem.resized(**{varies: 1})) for varies in varying}

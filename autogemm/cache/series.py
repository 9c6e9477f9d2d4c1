"""A table's ranges along one size, as the command line and the report show them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any

from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.problem.span import Span


@dataclass(frozen=True)
class Series:
    ranges: tuple[Result, ...]  # in order

    @property
    def gpu(self) -> str:
        return self.ranges[0].gpu

    @property
    def span(self) -> Span:
        return replace(self.ranges[-1].span, first=self.ranges[0].span.first)

    def to_json(self) -> dict[str, Any]:
        """As `autogemm tune --json` prints it among its `tables`."""
        ranges = [
            {"first": x.span.first, "last": x.span.last, "family": x.family, "kernel": x.kernel}
            | {"probes": list(map(asdict, x.probes))}
            for x in self.ranges
        ]
        head = {"problem": self.span.problem.to_json(), "varies": self.span.varies}
        return {**head, "gpu": self.gpu, "arch": self.ranges[0].arch, "ranges": ranges}


def split(results: Iterable[Result]) -> tuple[list[Result], list[Series]]:
    """The results of searches at exact sizes, and the other ranges in their series."""
    exact = []
    alike: dict[str, dict[int, Result]] = defaultdict(dict)
    for result in results:
        if result.varies:
            alike[store.lock_key(result.gpu, result.span)][result.span.first] = result
        else:
            exact.append(result)
    return exact, [Series(tuple(each[first] for first in sorted(each))) for each in alike.values()]

"""Builds CUTLASS's kernels while the program runs, for the cells that no template of ours suits.

They take minutes, and nobody waits for them. A cell's search is put off until they are there, since a quick
search tries whichever of them are built.
"""

import threading
from collections.abc import Sequence

from autogemm import families
from autogemm.compiler.admission import Admission
from autogemm.compiler.builder import Builder
from autogemm.device import Device
from autogemm.device.memory import available_gigabytes
from autogemm.log import logger
from autogemm.problem.span import Span
from autogemm.settings import max_jobs
from autogemm.tuning import api
from autogemm.tuning.cost import needs_slow_builds
from autogemm.tuning.machines import Machines

_SHARE = 0.25  # of the cores and of the free memory. The tuner's other builds may take half.
_LEAST_GIGABYTES = 4  # for one build


class SlowBuilds(Machines):
    def __init__(self, device: Device) -> None:
        self._device, self._turn = device, threading.Lock()
        self._threads: dict[Span, threading.Thread] = {}  # of the spans whose search has been put off

    @property
    def are_awaited(self) -> bool:
        """Whether a search is still to ask for some."""
        return bool(self._threads)

    def ready(self, spans: Sequence[Span]) -> list[Span]:
        """Those that can be searched now. The others' builds go on, or start."""
        slow = [name for name, family in families.to_search(self._device).items() if family.builds_slowly]
        has_room = _SHARE * available_gigabytes() >= _LEAST_GIGABYTES
        new = [x for x in spans if x not in self._threads and needs_slow_builds(x.problem, self._device)]
        for span in spans:
            if span in self._threads and not self._threads[span].is_alive():
                del self._threads[span]
        if new and slow and has_room:
            thread = threading.Thread(target=self._build, args=(new, slow), daemon=True)
            self._threads |= dict.fromkeys(new, thread)
            thread.start()
        return [span for span in spans if span not in self._threads]

    def builder(self, device: Device) -> Builder:
        return Builder(device, Admission(max(1, int(_SHARE * max_jobs())), _SHARE * available_gigabytes()))

    def _build(self, spans: Sequence[Span], names: Sequence[str]) -> None:
        with self._turn:
            try:
                api.run_each({self._device: spans}, self, effort="default", families=names, compile_only=True)
            except Exception:  # the search that follows says why
                logger().debug("the builds beside the program failed:", exc_info=True)

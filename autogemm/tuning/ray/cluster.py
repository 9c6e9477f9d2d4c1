"""A Ray cluster, as the machines that a session builds and times on."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from autogemm import device as devices
from autogemm.compiler.builder import Builder
from autogemm.device import Device
from autogemm.errors import ClusterError
from autogemm.tuning.machines import Machines
from autogemm.tuning.ray import actors, connection
from autogemm.tuning.ray.actors import Card
from autogemm.tuning.ray.builds import ClusterBuilder
from autogemm.tuning.ray.nodes import NodePool
from autogemm.tuning.search import Evaluator


class Cluster(Machines):
    def __init__(self, pool: NodePool, claimed: Mapping[Device, Card]) -> None:
        self._pool, self._cards, self.nodes = pool, claimed, pool.nodes

    def targets(self, arch: str | None = None) -> list[Device]:
        """One GPU of each model, the model with the most cards first."""
        arch = arch and devices.parse_arch(arch)
        models = {gpu.model: gpu for gpu in self._cards if arch in (None, gpu.arch)}
        counts = Counter(gpu.model for gpu in self._cards)
        ordered = sorted(models.values(), key=lambda gpu: (-counts[gpu.model], gpu.model))
        return ordered or [replace(devices.target(arch), index=None)]

    def cards(self, device: Device) -> list[Device]:
        return [device, *(gpu for gpu in self._cards if gpu.model == device.model and gpu != device)]

    def builder(self, device: Device) -> Builder:
        return ClusterBuilder(device, self._pool)

    @contextlib.contextmanager
    def evaluator(self, device: Device, interrupt: Callable[[], None]) -> Iterator[Evaluator]:
        self._cards[device].start(interrupt)
        yield self._cards[device]


@contextlib.contextmanager
def open_cluster(where: str, arch: str | None, times: bool) -> Iterator[Cluster]:
    """Joins a cluster and holds its GPUs of `arch`; unless `times`, only to learn what they are."""
    arch = arch and devices.parse_arch(arch)
    with connection.connected(where):
        pool = NodePool()
        if not any(node.cores or node.gpu_count for node in pool.nodes):
            cause = pool.first_trouble or "none has a CPU or a GPU, and this machine's tools"
            raise ClusterError(f"no node of the Ray cluster can be used ({cause}); mend or add one")
        with actors.claim(pool.nodes) as claimed:
            for gpu, card in claimed.items():
                if times and arch in (None, gpu.arch):
                    card.node.gpus.append(gpu.name)
                else:
                    card.release()
            yield Cluster(pool, claimed)
            pool.recount()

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
from autogemm.tuning.ray import cards, connection
from autogemm.tuning.ray.builds import ClusterBuilder
from autogemm.tuning.ray.cards import Card, RemoteJudge
from autogemm.tuning.ray.roster import Roster
from autogemm.tuning.search import Evaluator


class Cluster(Machines):
    def __init__(self, roster: Roster, claimed: Mapping[Device, Card]) -> None:
        self._roster, self._cards = roster, claimed
        self.nodes = list(roster.nodes.values())

    def targets(self, arch: str | None = None) -> list[Device]:
        """The model with the most cards comes first."""
        arch = arch and devices.parse_arch(arch)
        models = {gpu.model: gpu for gpu in self._cards if arch in (None, gpu.arch)}
        counts = Counter(gpu.model for gpu in self._cards)
        ordered = sorted(models.values(), key=lambda gpu: (-counts[gpu.model], gpu.model))
        return ordered or [replace(devices.target(arch), index=None)]

    def cards(self, device: Device) -> list[Device]:
        return [device, *(gpu for gpu in self._cards if gpu.model == device.model and gpu != device)]

    def builder(self, device: Device) -> Builder:
        return ClusterBuilder(device, self._roster)

    @contextlib.contextmanager
    def evaluator(self, device: Device, interrupt: Callable[[], None]) -> Iterator[Evaluator]:
        yield RemoteJudge(self._cards[device], self._roster, interrupt)


@contextlib.contextmanager
def open_cluster(where: str, arch: str | None, times: bool) -> Iterator[Cluster]:
    """Holds the GPUs of `arch` until it is left; unless `times`, only to learn what they are."""
    arch = arch and devices.parse_arch(arch)
    with connection.connected(where):
        roster = Roster()
        if not any(node.cores for node in roster.nodes.values()) and not any(roster.gpu_counts.values()):
            causes = (f"{node.name}: {node.left_out}" for node in roster.nodes.values() if node.left_out)
            cause = next(causes, "none has a CPU or a GPU, and this machine's tools")
            raise ClusterError(f"no node of the Ray cluster can be used ({cause}); mend or add one")
        with cards.claim(roster) as claimed:
            for gpu, card in claimed.items():
                if times and arch in (None, gpu.arch):
                    roster.nodes[card.node_id].gpus.append(gpu.name)
                else:
                    card.release()
            yield Cluster(roster, claimed)
            roster.recount()

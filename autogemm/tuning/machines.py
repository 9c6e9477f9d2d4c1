"""Where kernels are built and timed: on this machine, or on a cluster."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from autogemm import device as devices
from autogemm.compiler.builder import Builder
from autogemm.device import Device
from autogemm.tuning import client
from autogemm.tuning.search import Evaluator


@dataclass
class Node:
    """One machine of a cluster, and what it has done so far."""

    name: str
    cores: int  # that build
    gpus: list[str] = field(default_factory=list)  # the names of those that time
    built: int = 0
    timed: int = 0
    left_out: str | None = None  # why it takes no more work

    @property
    def is_working(self) -> bool:
        return not self.left_out and bool(self.cores or self.gpus)


class Machines:
    """This machine alone."""

    nodes: Sequence[Node] = ()

    def targets(self, arch: str | None = None) -> list[Device]:
        """One GPU of each model to tune for; or else a typical card, which has no index."""
        return [devices.target(arch)]

    def cards(self, device: Device) -> list[Device]:
        """The GPUs of its model."""
        return [device, *(gpu for gpu in devices.gpus() if gpu.model == device.model and gpu != device)]

    def builder(self, device: Device) -> Builder:
        return Builder(device)

    def evaluator(self, device: Device, interrupt: Callable[[], None]) -> AbstractContextManager[Evaluator]:
        """It calls `interrupt` while it waits. On a cluster it may raise CardLostError."""
        return client.borrow(device, interrupt)


HERE = Machines()

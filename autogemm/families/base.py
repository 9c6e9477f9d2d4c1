"""What a kernel family provides. The protocol is provisional: it may change between releases."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from autogemm.gemm.kernel import Candidate, Kernel, Source
from autogemm.gemm.problem import Problem
from autogemm.hardware.device import Device


class Family(ABC):
    """A Problem in, Candidates and their source out. A family imports no torch and needs no GPU.

    Another package adds one by naming its class in the entry point group `autogemm.families`.
    """

    device_kind = "cuda"  # or "cpu"
    builds_slowly = False  # if so, `quick` uses only those of its kernels that are built

    @abstractmethod
    def candidates(self, problem: Problem, device: Device) -> Iterable[Candidate]:
        """All that are legal, however slow: the cost model does the pruning.

        A kernel must be right for any M, or decline at run time. Raises ToolchainError where
        something that the family needs is missing.
        """

    @abstractmethod
    def source(self, kernel: Kernel) -> Source:
        """Rendered from the kernel's `config` alone, which may have been stored by an earlier release."""

    def toolchain(self) -> dict[str, str | None]:
        """Versions whose change makes results stale; None for what is missing. Must be quick."""
        return {}

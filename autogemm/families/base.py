"""What a kernel family provides. A family imports no torch, and needs no GPU to list its candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from autogemm.device import Device
from autogemm.kernel import Candidate, Kernel, Source
from autogemm.problem import Problem
from autogemm.problem.layout import Matrix
from autogemm.problem.signature import Signature

# Words of `Signature.features`, spelled out so that no family claims one that is added later.
HALF = frozenset({"fp16", "bf16"})
BLOCK_SCALES = frozenset({"group scales", "block scales"})
# With every way of scaling those of 8 bits.
TENSOR_CORE_TYPES = HALF | BLOCK_SCALES | {"tf32", "e4m3", "e5m2", "int8", "tensor scales", "row scales"}
MICROSCALED = frozenset(
    {"e4m3", "e5m2", "e2m1", "mxfp8 scales", "mxfp4 scales", "nvfp4 scales", "nvfp4_global scales"}
)
FUSIONS = frozenset({"epilogue", "two outputs", "gated"})
GENERAL = FUSIONS | {"batch invariance", "strided"}  # what our own kernels take beside nearly all else
LOW_RANK = frozenset({"low rank", "epilogue", "two outputs", "strided"})
EXTENDED = FUSIONS | {"more outputs", "fp32 beside 16 bits", "sums", "heads", "parts", "strided"}
EIGHT_BIT_LAYERS = GENERAL | {"e4m3", "int8", "row scales", "scales of up", "grouped", "routed"}


class BaseFamily(ABC):
    """Another package adds one by naming its class in the entry point group `autogemm.families`.

    `supports` has sets of words, such as a problem's `signature.features` gives. Sizes, the batch, layouts,
    the output's dtype and what an epilogue computes are no features, so `candidates` must check those.
    One that `builds_slowly` has only its best-ranked kernels built, and none at the effort `quick`.
    """

    device_kind = "cuda"  # or "cpu"
    builds_slowly = False
    outclassed_on: Collection[str] = ()  # architectures on which a search takes it only if it is named

    # Whether the next kernel can start only once all that came before one of this family's has ended.
    is_a_fence = False

    # It is asked for a problem only if one of these sets has all of the signature's features.
    # A family that says nothing gets what autogemm 0.1.0 could pose.
    supports: Collection[frozenset[str]] = (
        TENSOR_CORE_TYPES | FUSIONS | {"fp32", "parts", "strided"},
        HALF | {"grouped", "strided"},
    )

    def takes(self, signature: Signature) -> bool:
        return any(signature.features <= features for features in self.supports)

    def offers(self, problem: Problem, device: Device) -> list[Candidate]:
        return list(self.candidates(problem, device)) if self.takes(problem.signature) else []

    @abstractmethod
    def candidates(self, problem: Problem, device: Device) -> Iterable[Candidate]:
        """All that are legal, however slow: the cost model does the pruning.

        A kernel must be right for any M, or decline at run time. Raises ToolchainError where
        something that the family needs is missing.
        """

    def toolchain(self) -> dict[str, str | None]:
        """Versions whose change makes this family's trials stale; None for what is missing. Must be quick."""
        return {}


class Family(BaseFamily):
    """Its kernels are built from source."""

    @abstractmethod
    def source(self, kernel: Kernel) -> Source:
        """Rendered from the kernel's `config` alone."""


@dataclass(frozen=True)
class Launcher:
    """`run` takes the stream, the workspace, each slot's address and the scalars. It may be captured."""

    run: Callable[[int, int, Sequence[int], Sequence[float]], None]
    workspace_bytes: int = 0


class LibraryFamily(BaseFamily):
    """Its kernels are ready to launch, as a library's are. They are verified and timed as any others."""

    @abstractmethod
    def launcher(self, candidate: Candidate, problem: Problem, matrices: Mapping[str, Matrix]) -> Launcher:
        """For tensors that lie as `matrices`, by slot. Raises UnsupportedError to decline them."""

"""Every fact about an architecture, in one table."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple


class Card(NamedTuple):
    """It stands in for its architecture when kernels are ranked and built without a GPU."""

    name: str
    sm_count: int
    l2_megabytes: int
    bandwidth_gbs: float
    clock_ghz: float


@dataclass(frozen=True)
class Arch:
    name: str
    shared_kilobytes: int  # the most that one block can have
    tensor_flop: int  # dense, in 16 bits with fp32 sums, for each SM and cycle
    has_fp8: bool
    cutlass_generations: tuple[int, ...]  # whose kernels it gets: up to 89 they are 2.x, then 3.x
    mma_sync_share: float  # of the tensor cores' rate, that the older instruction can reach
    triton_share: float  # the same for Triton's loop, which has no TMA and no producer warp
    card: Card | None = None
    relative: str = ""  # with no card of its own, it borrows this one's
    cutlass_since: tuple[int, int] = (0, 0)  # the release that first built its last generation for it

    @property
    def capability(self) -> int:
        """90 for sm_90a; 0 for the CPU."""
        return int(re.sub(r"\D", "", self.name) or 0)

    @property
    def mma(self) -> str:
        """Its tensor cores' own instruction."""
        return {9: "wgmma", 10: "tcgen05", 11: "tcgen05"}.get(self.capability // 10, "mma.sync")

    @property
    def has_async_copy(self) -> bool:
        """With cp.async came tensor cores for bf16 and TF32, and the first that Triton uses."""
        return self.capability >= 80

    @property
    def has_microscaling(self) -> bool:
        """Whether its tensor cores take MXFP8, MXFP4 and NVFP4."""
        return self.capability >= 100

    @property
    def portable(self) -> "Arch":
        """Itself; or for one that is not in the table, the row whose PTX is sure to run on it."""
        if self.name in ARCHS:
            return self
        return ARCHS["sm_89" if self.has_fp8 else "sm_80" if self.has_async_copy else "sm_75"]


_T4, _RTX_5090 = Card("Tesla T4", 40, 4, 320, 1.59), Card("NVIDIA GeForce RTX 5090", 170, 96, 1792, 2.41)
_A100, _A10 = Card("NVIDIA A100", 108, 40, 2039, 1.41), Card("NVIDIA A10", 72, 6, 600, 1.70)
_L40S, _H100 = Card("NVIDIA L40S", 142, 96, 864, 2.52), Card("NVIDIA H100", 132, 50, 3352, 1.98)
_B200 = Card("NVIDIA B200", 148, 126, 7672, 1.97)

ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm_75", 64, 1024, False, (75,), 0.9, 0.09, _T4),  # Triton leaves its tensor cores idle
        Arch("sm_80", 163, 2048, False, (80,), 0.95, 0.9, _A100),
        Arch("sm_86", 99, 1024, False, (80,), 0.95, 0.9, _A10),
        Arch("sm_87", 163, 2048, False, (80,), 0.95, 0.9, relative="sm_80"),
        Arch("sm_89", 99, 1024, True, (80, 89), 0.95, 0.9, _L40S),
        Arch("sm_90a", 227, 4096, True, (80, 90), 0.6, 0.8, _H100),
        Arch("sm_100a", 227, 8192, True, (80, 100), 0.6, 0.55, _B200, cutlass_since=(3, 8)),
        Arch("sm_103a", 227, 8192, True, (80, 100), 0.6, 0.55, relative="sm_100a", cutlass_since=(4, 2)),
        Arch("sm_110a", 227, 8192, True, (80, 100), 0.6, 0.55, relative="sm_100a", cutlass_since=(4, 2)),
        Arch("sm_120a", 99, 1024, True, (80, 89, 120), 0.95, 0.9, _RTX_5090),
        Arch("sm_121a", 99, 1024, True, (80, 89, 120), 0.95, 0.9, relative="sm_120a"),
    )
}
DEFAULT_ARCH = "sm_90a"
OLDEST = 75  # the compute capability that our families need


def named(name: str) -> Arch:
    """One that is not in the table gets the least that its compute capability promises."""
    if name in ARCHS:
        return ARCHS[name]
    unknown = Arch(name, 48, 1024, False, (), 0.6, 0.55)
    is_newer = unknown.capability > 80
    return replace(unknown, has_fp8=unknown.capability >= 89, cutlass_generations=(80,) * is_newer)


def name_of(major: int, minor: int) -> str:
    return f"sm_{major}{minor}" + ("a" if major >= 9 else "")

"""One CUTLASS kernel, by its structure. As a mapping, it is the kernel's stored `config`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from autogemm.kernel import Kernel
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.signature import Operand, Signature

FAMILY = "cutlass"


@dataclass(frozen=True)
class Schedule:
    label: str
    epilogue: str = ""  # the 3.x epilogue schedule that goes with it
    is_persistent: bool = True
    consumers: int = 1  # warp groups that share one tile's accumulators
    blocks: int = 1  # that share one tile
    hides_epilogue: bool = False
    microscalings: tuple[str, ...] = ()  # those that its MMA applies
    tag: str = ""  # its name in C++, where that is not the generator's
    is_ultra: bool = False  # sm_103's MMA for fp4, which is half as deep again


_AUTO = "collective::EpilogueScheduleAuto"
_HOPPER = {
    "TmaWarpSpecialized": Schedule("plain", "TmaWarpSpecialized", is_persistent=False),
    "TmaWarpSpecializedPingpong": Schedule("pingpong", "TmaWarpSpecialized", hides_epilogue=True),
    "TmaWarpSpecializedCooperative": Schedule("cooperative", "TmaWarpSpecializedCooperative", consumers=2),
}
_PERSISTENT = {name: schedule for name, schedule in _HOPPER.items() if schedule.is_persistent}
_BLACKWELL = {
    "TmaWarpSpecialized1SmSm100": Schedule("1sm", "TmaWarpSpecialized1Sm", hides_epilogue=True),
    "TmaWarpSpecialized2SmSm100": Schedule("2sm", "TmaWarpSpecialized2Sm", blocks=2, hides_epilogue=True),
}
_GEFORCE = {  # sm_120 and sm_121, which have no tensor memory
    "BlockwiseTmaWarpSpecializedPingpongSm120": Schedule("pingpong", _AUTO, hides_epilogue=True),
    "BlockwiseTmaWarpSpecializedCooperativeSm120": Schedule("cooperative", _AUTO, consumers=2),
}
_MULTISTAGE = Schedule("multistage", is_persistent=False)
_MMA_KINDS = {"Mxf8f6f4": ("mxfp8",), "Mxf4": ("mxfp4",), "Nvf4": ("nvfp4", "nvfp4_global")}


def _microscaled() -> Iterator[tuple[str, Schedule]]:
    """The generator's names start with the kind of MMA, and those of C++ end with it."""
    for kind, scalings in _MMA_KINDS.items():
        for name, plain in (_BLACKWELL | _GEFORCE).items():
            team, arch = name.partition("Specialized")[2][:-5], name[-5:]
            tag = f"KernelTmaWarpSpecialized{team.removeprefix('Cooperative')}{kind}{arch}"
            yield f"{kind}TmaWarpSpecialized{team}{arch}", replace(plain, microscalings=scalings, tag=tag)
    for kind, block in (("Mxf4", 32), ("Nvf4", 16)):
        for blocks in (1, 2):
            ultra = Schedule(
                f"{blocks}sm ultra",
                f"NoSmemWarpSpecialized{blocks}Sm",
                blocks=blocks,
                hides_epilogue=True,
                microscalings=_MMA_KINDS[kind],
                tag=f"KernelTmaWarpSpecialized{blocks}SmBlockScaledMxNvf4UltraVs{block}Sm103",
                is_ultra=True,
            )
            yield f"MxNvf4UltraTmaWarpSpecialized{blocks}SmVs{block}Sm103", ultra


# Those of the generator's schedules that we build, by its names for them.
SCHEDULES = {
    **_HOPPER,
    **{f"{name}FP8FastAccum": schedule for name, schedule in _HOPPER.items()},
    **{f"Blockwise{name}": schedule for name, schedule in _PERSISTENT.items()},
    **_BLACKWELL,
    **{f"Blockwise{name}": schedule for name, schedule in _BLACKWELL.items()},
    **_GEFORCE,
    **{f"PtrArray{name}": s for name, s in _GEFORCE.items()},  # ours: the generator has one name for both
    "PtrArrayBlockwiseTmaWarpSpecializedCooperative": Schedule(
        "cooperative", "PtrArrayTmaWarpSpecializedCooperative", consumers=2
    ),
    **{f"PtrArray{name}": replace(s, epilogue=f"PtrArray{name}") for name, s in _PERSISTENT.items()},
    **{f"PtrArray{name}": replace(s, epilogue=f"PtrArray{s.epilogue}") for name, s in _BLACKWELL.items()},
    **dict(_microscaled()),
    "multiply_add": _MULTISTAGE,
    "multiply_add_saturate": _MULTISTAGE,
    "multiply_add_fast_accum": _MULTISTAGE,
}


class Spec(NamedTuple):
    """The operands are the problem's own. The rest is as the kernel sees it, after any swap."""

    dtype: str
    b_dtype: str
    out_dtype: str
    layout: str
    epilogue: str
    scaling: str | None
    swapped: bool
    generation: int  # 75, 80 and 89 are CUTLASS 2.x; 90, 100 and 120 are 3.x
    schedule: str = ""
    tile: tuple[int, ...] = ()
    cluster: tuple[int, ...] = (1, 1)
    stream_k: bool = False  # it can split K, evenly or as Stream-K
    stages: int = 0  # this and the rest only in 2.x
    warps: tuple[int, ...] = ()
    instruction: tuple[int, ...] = ()
    alignment: tuple[int, ...] = ()  # of A, B and the output, in elements

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Spec:
        values: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in config.items()}
        return cls(**values)

    def kernel(self) -> Kernel:
        config = {k: list(v) if isinstance(v, tuple) else v for k, v in zip(self._fields, self, strict=True)}
        return Kernel(FAMILY, self.name, config)

    @property
    def signature(self) -> Signature:
        """What it computes. The fields stay flat, since snapshots know a kernel by their digest."""
        stored = {
            name: getattr(self, name) for name in ("dtype", "b_dtype", "out_dtype", "layout", "scaling")
        }
        op = "grouped_mm" if self.is_grouped else "matmul"
        return Signature.of(op, self.epilogue, fast_accum=is_fast_accum(self.schedule), **stored)

    @property
    def operands(self) -> tuple[Operand, Operand, Operand]:
        """A, B and the output as the kernel sees them."""
        return (self.signature.transposed() if self.swapped else self.signature).operands

    @property
    def has_rare_width(self) -> bool:
        """CuTe defines the other wgmma instructions only on request."""
        return self.generation == 90 and self.tile[1] not in (8, 16, 32, 64, 96, 128, 192, 256)

    @property
    def is_3x(self) -> bool:
        return self.generation >= 90

    @property
    def is_grouped(self) -> bool:
        return self.schedule.startswith("PtrArray")

    @property
    def is_microscaled(self) -> bool:
        return bool(SCHEDULES[self.schedule].microscalings)

    @property
    def has_unit_scales(self) -> bool:
        """Whether it takes plain fp8 through the MMA of MXFP8, which a GeForce card runs twice as fast."""
        return self.is_microscaled and self.scaling not in MICROSCALINGS

    @property
    def block_tile(self) -> tuple[int, ...]:
        return (self.tile[0] // SCHEDULES[self.schedule].blocks, *self.tile[1:])

    @property
    def warp_tile(self) -> tuple[int, ...]:
        return tuple(size // count for size, count in zip(self.tile, self.warps, strict=True))

    @property
    def name(self) -> str:
        words = (
            "{}x{}x{}".format(*self.tile),
            SCHEDULES[self.schedule].label,
            f"stages={self.stages}" if self.stages else "",
            "warps={}x{}x{}".format(*self.warps) if self.warps else "",
            "cluster={}x{}".format(*self.cluster) if self.cluster != (1, 1) else "",
            "swapped" if self.swapped else "",
            "unit scales" if self.has_unit_scales else "",
        )
        return " ".join(filter(None, words))


def is_fast_accum(schedule: str) -> bool:
    return schedule.endswith(("FastAccum", "fast_accum"))

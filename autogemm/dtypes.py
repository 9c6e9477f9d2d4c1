"""Element types, by the short names that problems and stored files use."""

from dataclasses import dataclass

from autogemm.errors import InputError


@dataclass(frozen=True)
class DType:
    size: int  # bytes
    torch_name: str
    aliases: tuple[str, ...] = ()
    values: int = 1  # in each element of a tensor


DTYPES = {
    "fp16": DType(2, "float16", ("f16", "half")),
    "bf16": DType(2, "bfloat16"),
    "fp32": DType(4, "float32", ("f32", "float")),
    "tf32": DType(4, "float32", ("tfloat32",)),  # fp32 operands that may be multiplied as TF32
    "e4m3": DType(1, "float8_e4m3fn", ("fp8", "e4m3fn", "fp8_e4m3")),
    "e5m2": DType(1, "float8_e5m2", ("fp8_e5m2",)),
    "e2m1": DType(1, "float4_e2m1fn_x2", values=2),
    "e8m0": DType(1, "float8_e8m0fnu"),  # only as scales
    "int8": DType(1, "int8", ("s8", "i8")),
    "int32": DType(4, "int32", ("s32", "i32")),
}
HALF = ("fp16", "bf16")
FP8 = ("e4m3", "e5m2")
FLOATS = (*HALF, "fp32")
SCALED = (*FP8, "e2m1")  # these come with scales
OPERANDS = (*FLOATS, "tf32", *SCALED, "int8")

_SPELLINGS = {
    spelling: name
    for name, dtype in reversed(DTYPES.items())  # so that float32 means fp32, not tf32
    for spelling in (name, dtype.torch_name, *dtype.aliases)
}


def lookup(spelling: object) -> str | None:
    """The short name for "BF16", "bfloat16" or torch.bfloat16; None for a type that we lack."""
    return _SPELLINGS.get(str(spelling).strip().lower().removeprefix("torch."))


def parse(spelling: object, allowed: tuple[str, ...] = OPERANDS, what: str = "dtype") -> str:
    name = lookup(spelling)
    if name is None or name not in allowed:
        raise InputError(f"{what} must be one of {', '.join(allowed)}, not {str(spelling)!r}")
    return name


def size(name: str) -> int:
    return DTYPES[name].size


def values_in(name: str) -> int:
    """Of one element. A Problem's K counts values, and a tensor's shape and strides count elements."""
    return DTYPES[name].values


def bytes_of(name: str, values: int) -> int:
    return values * size(name) // values_in(name)


def outputs(dtype: str, has_epilogue: bool = False) -> tuple[str, ...]:
    """What the product of this dtype may be stored as, the default first."""
    if dtype == "int8" and not has_epilogue:
        return ("int32",)
    if size(dtype) == 1:
        return ("bf16", "fp16", "fp32", "e4m3")
    return (dtype, "fp32", "e4m3") if dtype in HALF else ("fp32",)

# mypy: disable-error-code="no-untyped-def, untyped-decorator"
"""The Triton kernel that rounds rows to 8 bits, as `activations.in_torch` defines it."""

import triton
import triton.language as tl


@triton.jit
def round_rows(
    x,
    values,
    scales,
    pitch,
    scale_rows,
    k: tl.constexpr,
    groups: tl.constexpr,
    width: tl.constexpr,
    copies: tl.constexpr,
    largest: tl.constexpr,
    least: tl.constexpr,
):
    """A program holds its row as `groups` of `width`, each with a scale. Those lie by columns."""
    row, group = tl.program_id(0).to(tl.int64), tl.arange(0, groups)
    columns = group[:, None] * width + tl.arange(0, width)[None, :]
    wide = tl.load(x + row * pitch + columns, columns < k, other=0).to(tl.float32)
    most = tl.max(wide.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)  # as floats, it would pass over a NaN
    scale = tl.maximum(most.to(tl.float32, bitcast=True), least) * (1 / largest)
    scale = tl.where(most < 0x7F800000, scale, float("nan"))
    levels = wide * tl.math.div_rn(1.0, scale)[:, None]
    if values.dtype.element_ty == tl.int8:  # this sum has the nearest integer in its low bits
        levels = (levels + 1.5 * 2**23).to(tl.int32, bitcast=True)
    tl.store(values + row * k + columns, levels.to(values.dtype.element_ty), columns < k)
    for copy in tl.static_range(copies):
        tl.store(scales + group * scale_rows + row * copies + copy, scale, group * width < k)


def build(capability: int, dtype: str, format: str, is_aligned: bool, warps: int, **constants):
    """Compiles it ahead. Triton's own launcher would need a C compiler, and costs the host more."""
    types = {"x": f"*{dtype}", "values": "*i8" if format == "int8" else "*fp8e4nv", "scales": "*fp32"}
    types |= {"pitch": "i64", "scale_rows": "i64", **dict.fromkeys(constants, "constexpr")}
    aligned = {"values": 16} | ({"x": 16, "pitch": 8} if is_aligned else {})
    attrs = {(round_rows.arg_names.index(name),): [["tt.divisibility", x]] for name, x in aligned.items()}
    source = triton.compiler.ASTSource(round_rows, types, constants, attrs)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    return triton.compile(source, target, {"num_warps": warps, "enable_fp_fusion": False})

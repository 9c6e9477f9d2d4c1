"""Gives a signature its one spelling, and refuses one that means nothing. Families say which they have."""

import functools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from autogemm import dtypes, epilogue
from autogemm.epilogue import UP, Apply, Epilogue, Expr, Input
from autogemm.errors import InputError
from autogemm.problem.formats import ACTIVATION_FORMATS, SLAB_ROWS
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.signature import ALIGNED, NORMS, SCALINGS, STRIDED, Signature
from autogemm.settings import one_of

OPS = ("matmul", "gated_linear", "scaled_mm", "grouped_mm")
MAX_PARTS, MAX_LOW_RANK = 3, 256
UNCUT_K = 2048  # up to here, all of K is one piece

_MOST_K_PIECES = 8
_INPUTS_BESIDE_FOUR_SCALES = 4  # they share an array of autogemm_call
_ALIGNMENTS = (STRIDED, 1, 2, 4, 8, ALIGNED)
_DTYPES = {
    "scaled_mm": dtypes.SCALED,
    "grouped_mm": (*dtypes.HALF, *dtypes.FP8, "int8"),
    "gated_linear": (*dtypes.FLOATS, "tf32", *dtypes.FP8, "int8"),
}


def spelled(op: str, dtype: object, layout: str, epilogue: object, **given: Any) -> Signature:
    """The signature for a Problem's keywords as people write them, with every default filled in."""
    scaling = given["scaling"] and one_of("scaling", given["scaling"], tuple(SCALINGS))
    if micro := MICROSCALINGS.get(scaling):
        a = dtypes.parse(dtype or micro.values[0], micro.values, f"dtype for {scaling}")
        given["fast_accum"] = False  # the instruction has one precision
    elif (a := dtypes.parse("bf16" if dtype == "" else dtype)) == "e2m1":
        raise InputError("e2m1 needs its scaling named: mxfp4, nvfp4 or nvfp4_global")
    is_packed = bool(given["weights"])
    is_fp8 = a in dtypes.FP8 and not is_packed  # a packed weight has its own scales
    if str(op).strip().lower() in ("matmul", "linear"):
        op = "scaled_mm" if a in dtypes.SCALED and not is_packed else "matmul"  # torch has no other way
    if (op := one_of("op", op, OPS)) in _DTYPES:
        dtypes.parse(a, _DTYPES[op], f"dtype for {op}")
    if not re.fullmatch("[rc]{3}", orders := str(layout).strip().lower()):
        raise InputError(f"layout is r or c for each of A, B and the output, as in rcr, not {layout!r}")
    given["scaling"] = scaling or (("tensor" if op == "scaled_mm" else "row") if is_fp8 else None)
    text, given["out_dtype"], is_gated = _epilogue(epilogue, op, a, given["out_dtype"], is_packed)
    if not is_packed and (given["group_size"] or given["zero_points"]):
        raise InputError("group_size and zero_points belong to quantized weights; name their format")
    given["b_dtype"] = dtypes.parse(given["b_dtype"] or a, dtypes.FP8 if is_fp8 else (a,), "b_dtype")
    given["norm"] = one_of("norm", given["norm"], NORMS) if given["norm"] else ""
    given["b_count"] = 2 if is_gated else given["b_count"]
    return Signature.of(op, text, dtype=a, layout=orders, **given)


def _epilogue(
    given: object, op: str, dtype: str, out_dtype: object, is_packed: bool
) -> tuple[str, str, bool]:
    """Its one text, the output's dtype, and whether it is gated."""
    if not isinstance(given, str | Epilogue | Expr | None):
        raise InputError(f"epilogue must be text, such as 'bias,gelu', not {given!r}")
    fused = epilogue.parse(str(given or ""), gated=op == "gated_linear")
    if (is_gated := UP in fused.nodes) != (op == "gated_linear") and op != "grouped_mm":
        raise InputError("the epilogue of gated_linear uses both acc and up, and no other has an up")
    outputs = dtypes.outputs(dtype, is_packed or not fused.is_identity)
    out = dtypes.parse(out_dtype or outputs[0], outputs, f"out_dtype for {dtype}")
    fused = fused.rewrite(lambda x: replace(x, dtype=None) if isinstance(x, Input) and x.dtype == out else x)
    fused = fused.rewrite(lambda x: x.args[0] if isinstance(x, Apply) and x.op == out == "fp32" else x)
    return "" if fused.is_identity else str(fused), out, is_gated


@functools.lru_cache(1024)
def check(signature: Signature) -> None:
    """Raises InputError for features that contradict each other."""
    a, layout, features = signature.a, signature.layout, signature.features
    if signature.microscaling and (signature.op != "scaled_mm" or signature.b_count > 1):
        raise InputError(f"{signature.scaling} belongs to scaled_mm, with one B")
    if signature.scaling == "nvfp4_global" and len(signature.having("input")) > _INPUTS_BESIDE_FOUR_SCALES:
        raise InputError(f"with nvfp4_global, an epilogue has at most {_INPUTS_BESIDE_FOUR_SCALES} inputs")
    if (packing := signature.b.packing) and packing.is_bytewise:
        raise InputError(f"{a.dtype} by {a.dtype} needs no packing: leave out weights, and name a scaling")
    if (packing or a.dtype not in dtypes.SCALED) and (signature.scaling or signature.fast_accum):
        raise InputError(f"scaling and fast_accum belong to scaled_mm, with {' or '.join(dtypes.FP8)}")
    if signature.gated and layout[2] != "r" and not signature.grouped:
        raise InputError(f"gated_linear has a row-major output, so its layout cannot be {layout}")
    if any(x.alignment not in _ALIGNMENTS or x.alignment % dtypes.size(x.dtype) for x in signature.operands):
        raise bad_alignment(signature.keywords["alignment"])
    if not signature.grouped and (signature.top or signature.along_k):
        raise InputError("top and along_k belong to grouped_mm")
    if signature.along_k:
        if layout != "crr" or not features.isdisjoint({"epilogue", "routed"}) or a.dtype not in dtypes.HALF:
            raise InputError("groups along K take 16 bits, the layout crr, and no epilogue or top")
    elif signature.grouped and signature.scaling and (signature.scaling == "tensor" or layout != "rcr"):
        raise InputError("grouped_mm in fp8 takes row or block scales, and the layout rcr")
    elif signature.grouped and layout not in ("rcr", "rrr"):
        raise InputError("grouped_mm takes the layouts rcr and rrr")
    if not (isinstance(signature.norm_eps, int | float) and 0 <= signature.norm_eps <= bool(signature.norm)):
        raise InputError(f"norm_eps belongs to a norm, and is from 0 to 1, not {signature.norm_eps!r}")
    if signature.low_rank:
        dtypes.parse(a.dtype, dtypes.FLOATS, "dtype with low_rank")
        is_plain = signature.op == "matmul" and signature.b_count == 1 and not _of_a_layer(signature)
        if not is_plain or layout not in ("rcr", "rrr") or signature.low_rank > MAX_LOW_RANK:
            raise InputError(f"low_rank is up to {MAX_LOW_RANK}, for a matmul by one plain B, in rcr or rrr")
    if signature.k_pieces > _MOST_K_PIECES * signature.batch_invariant:
        raise InputError(f"k_pieces belongs to batch_invariant, and is up to {_MOST_K_PIECES}")
    if signature.expression.needs_one_matrix and (layout[2] != "r" or signature.grouped):
        raise InputError("an epilogue with sums, heads or fp32() takes a row-major output, and no groups")
    if what := _of_a_layer(signature):
        allowed = dtypes.HALF if signature.norm else dtypes.HALF + ACTIVATION_FORMATS
        dtypes.parse(a.dtype, allowed, f"dtype with {what}")


def check_sizes(signature: Signature, n: int, k: int, batch: int, parts: Sequence[int]) -> None:
    """Raises InputError for sizes that a signature cannot have. Any M will do."""
    layout, is_batched = signature.layout, batch > 1 and not signature.grouped
    if signature.scaling and not signature.grouped and (layout != "rcr" or is_batched):
        raise InputError("scaled_mm takes the layout rcr and no batch, as torch._scaled_mm does")
    if signature.low_rank and is_batched:
        raise InputError("with low_rank there is no batch")
    if signature.expression.needs_one_matrix and (is_batched or (parts and signature.expression.has_sums)):
        raise InputError("an epilogue with sums, heads or fp32() takes no batch, and one with sums no parts")
    if (head := signature.expression.head) and any(width % head for width in parts or (n,)):
        raise InputError(f"the epilogue's heads have {head} columns, which must divide n and each part")
    if k % dtypes.values_in(signature.a.dtype):
        raise InputError(f"{signature.a.dtype} has two values in a byte, so K must be even, not {k}")
    if parts and (signature.op != "matmul" or layout[2] != "r" or len(parts) > MAX_PARTS or sum(parts) != n):
        raise InputError(f"parts are up to {MAX_PARTS} widths that add up to n, for a row-major matmul")
    if (what := _of_a_layer(signature)) and (
        layout != "rcr" or is_batched or (signature.norm and signature.grouped)
    ):
        raise InputError(f"with {what}, the layout is rcr and there is no batch, as in F.linear")
    if packing := signature.b.packing:
        packing.groups_in(k)
        if any(width % SLAB_ROWS for width in parts) or signature.b.alignment != ALIGNED:
            raise InputError(f"quantized weights lie on 16 bytes, and have parts of {SLAB_ROWS}n rows")


def usual_k_pieces(signature: Signature, n: int, k: int) -> int:
    """As many as a narrow layer needs to fill a card with few rows. Packed weights have wider tiles.

    The bits must follow from N and K alone, since a copy or Inductor's padding can change a layout with the
    batch. No kernel cuts a short K, so one needs no pieces, unless it varies and the next may be long.
    """
    if not signature.suits_k_pieces or (k <= UNCUT_K and not signature.has_tokens_along_k):
        return 0
    return 4 if n <= 1536 else 2 if n <= 4096 and signature.b.packing else 0


def bad_alignment(alignment: object) -> InputError:
    return InputError(
        "alignment is 3 numbers of bytes, each 0 or a power of two from the element's size to 16, "
        f"not {alignment}"
    )


def _of_a_layer(signature: Signature) -> str | None:
    """What it has that only a linear layer can have."""
    return "a norm" if signature.norm else "quantized weights" if signature.b.packing else None

"""The Problem that a call poses at run time, from what a file says of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from autogemm import dtypes, epilogue
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.formats import Packing
from autogemm.problem.layout import Matrix, pose
from autogemm.problem.microscaling import MICROSCALINGS
from autogemm.problem.rules import OPS
from autogemm.problem.signature import ALIGNED, NORMS, SCALINGS, Signature, keywords_for
from autogemm.settings import one_of
from autogemm.workloads.reading import UnservedError, shown, unserved

_PREFERRED = "rcr"  # of A, B and the output, for a matrix that is in both orders
_C_NAMES = {"signed char": "int8", "char": "int8", "int": "int32"}
_REAL_DTYPES = re.compile(
    r"(?:[usi]|u?int|c?f|fp|c?float|complex|b|[a-z]{2}fp?)[0-9]{1,3}(?:_\w+)?|u?e[0-9]m[0-9]\w*"
    r"|double|long|short|bool|byte|complex.*|(?:unsigned|long|short) .*"
)

# For each of BLAS's column-major transposes: the order of the matrix that a row-major program holds.
BLAS_ORDERS = {"n": "r", "t": "c", "c": "c"}


def dtype_named(spelling: object) -> str:
    """Our name for a dtype. A type that we lack skips the row, and a misspelling is an error."""
    word = str(spelling).strip().lower().removeprefix("torch.").removeprefix("c10::")
    if (name := dtypes.lookup(_C_NAMES.get(word, word.replace("-", "_")))) and name != "e8m0":
        return name
    if _REAL_DTYPES.fullmatch(word) and not re.fullmatch(r"(?:bf|fp|f|float)(?!4|6|8|64|128)[0-9]+", word):
        raise UnservedError(f"dtype {shown(word)} is not supported")
    raise InputError(f"dtype must be one of {', '.join(dtypes.OPERANDS)}, not {shown(spelling)}")


def dense(layout: str, m: int, n: int, k: int, batch: int = 1, leading: Sequence[Any] = ()) -> list[Matrix]:
    """A, B and the output, as matrices that are dense but for any `leading` dimensions."""
    shapes = zip(layout, ((m, k), (k, n), (m, n)), leading or [None] * 3, strict=True)
    return [Matrix.laid_out(order, batch, *shape, pitch) for order, shape, pitch in shapes]


def posed(matrices: Sequence[Matrix], dtype: str, b_dtype: str, out_dtype: str, **fields: Any) -> Problem:
    """The problem of A, B and the output as a program had them. One that is refused skips the row."""
    typed = [replace(x, dtype=name) for x, name in zip(matrices, (dtype, b_dtype, out_dtype), strict=True)]
    with unserved():
        return pose(Signature.of(**fields), dict(zip(("a", "b0", "out0"), typed, strict=True)))


def check_each(fields: Mapping[str, Any]) -> None:
    """Raises for a keyword of Problem that is wrong by itself, whatever the others are."""
    m, n, k, batch = (fields.get(name, 1) for name in ("m", "n", "k", "batch"))
    Problem(m, n, k, batch=batch, layout=fields.get("layout", "rcr"))
    one_of("op", fields.get("op", "matmul"), (*OPS, "linear"))
    one_of("scaling", fields.get("scaling", "tensor"), tuple(SCALINGS))
    epilogue.parse(fields.get("epilogue", ""))
    one_of("norm", fields.get("norm", NORMS[0]), NORMS)


def problem_for(m: int, n: int, k: int, **fields: Any) -> Problem:
    """As Problem, but the very one that a call with dense tensors looks up.

    A single row or column is in both orders, and a call always names the same one of them.
    scaled_mm is `usual_dtype` unless told, and for int8 it is a matmul with the scales in its epilogue.
    """
    if activations := fields.pop("activations", None):
        if not (weights := fields.pop("weights", None)):
            raise InputError("activations needs the format of the weights, as in --weights int4")
        how = fields.pop("group_size", None), fields.pop("zero_points", False), activations
        return packed(problem_for(m, n, k, **fields), Packing.of(weights, *how))
    if str(fields.get("op")).strip().lower() == "scaled_mm" or fields.get("scaling"):
        fields.setdefault("dtype", usual_dtype(str(fields.get("scaling")).strip().lower()))
        if dtypes.lookup(fields["dtype"]) == "int8" and fields.get("op") != "grouped_mm":
            fields = _int8_scaled(fields)
    if fields.get("dtype") == "e2m1" and not fields.get("scaling"):
        raise UnservedError("e2m1 is supported only with its scaling named: mxfp4, nvfp4 or nvfp4_global")
    problem = Problem(m, n, k, **fields)
    if 1 not in (m, n, k) or problem.alignment != problem.dense_alignment:
        return problem
    matrices = zip(dense(problem.layout, m, n, k), _PREFERRED, strict=True)
    orders = (replace(matrix, dtype=problem.dtype).layout(preferred).order for matrix, preferred in matrices)
    return problem.replace(layout="".join(orders), alignment=())


def usual_dtype(scaling: str | None, otherwise: str = "e4m3") -> str:
    """Of operands that are scaled so."""
    return MICROSCALINGS[scaling].values[0] if scaling in MICROSCALINGS else otherwise


def _int8_scaled(fields: dict[str, Any]) -> dict[str, Any]:
    scaling, steps = fields.get("scaling"), fields.get("epilogue", "")
    plain = Problem(1, 1, 2, dtype=usual_dtype(scaling), scaling=scaling, epilogue=steps)
    if plain.scaling not in ("tensor", "row") or plain.epilogue not in ("", "acc + row0"):
        raise InputError("scaled_mm for int8 takes tensor or row scales, and no epilogue but a bias")
    scaled = "acc * one0_fp32 * one1_fp32" if plain.scaling == "tensor" else "acc * col0_fp32 * row1_fp32"
    return fields | {
        "op": "matmul",
        "scaling": None,
        "epilogue": scaled + (" + row2" if plain.epilogue else ""),
    }


def packed(plain: Problem, packing: Packing) -> Problem:
    """The problem with packed weights, which set the order and the alignment of B."""
    a, _, out = plain.alignment
    layout = f"{plain.layout[0]}c{plain.layout[2]}"
    if not packing.activations:
        return plain.replace(layout=layout, alignment=(a, ALIGNED, out), **packing.keywords)
    dtypes.parse(plain.dtype, dtypes.HALF, "the dtype of activations that are to be rounded")
    packing.groups_in(plain.k)
    if packing.has_blocks and plain.signature.gated:  # no kernel gates block scales
        wanted = {"op": "grouped_mm", "n": 2 * plain.n} if plain.signature.grouped else {"op": "matmul"}
        plain = plain.replace(epilogue="", **wanted)
    keywords = keywords_for(packing, plain.out_dtype, plain.epilogue)
    return plain.replace(layout=layout, alignment=(), b_dtype="", **keywords)


def affine(addend: str | None, alpha: float = 1, beta: float = 1) -> str:
    """The epilogue of addmm. `addend` is an input, such as "row0"."""
    if addend is None or not beta:
        return "" if alpha == 1 else "s0 * acc"
    return f"acc + {addend}" if alpha == beta == 1 else f"s0 * acc + s1 * {addend}"


def addend(kind: str, dtype: str) -> str:
    """The epilogue's first input."""
    if dtype not in (*dtypes.FLOATS, "tf32"):
        raise UnservedError(f"adding {dtype} to the product is not supported")
    return f"{kind}0_{'fp32' if dtype == 'tf32' else dtype}"

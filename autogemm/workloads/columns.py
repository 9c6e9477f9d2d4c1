"""What the columns of a table mean. One that could change a problem is read or refused, and never a label.

Common other spellings are read too: `b`, `batch_size` and `batch_count` for the batch, `calls` for the count,
`outdtype`, `a_type` and the like. One such as `transposed` or `num_experts` is an error unless it is off.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from autogemm import dtypes, epilogue
from autogemm.errors import InputError
from autogemm.problem.formats import ACTIVATION_FORMATS, Format, Packing
from autogemm.problem.problem import KEYWORDS, Problem
from autogemm.problem.signature import ALIGNED, SCALINGS
from autogemm.settings import one_of
from autogemm.workloads import calls, cells
from autogemm.workloads.reading import Reading, UnservedError, shown, unserved

SIZES = ("m", "n", "k")
TIMES = "[xX×*✕]"
_COUNTS = ("batch", "top", "low_rank", "k_pieces")
_STEPS = ("alpha", "beta", "bias", "activation")
_BLAS = ("transa", "transb", "lda", "ldb", "ldc", "ldd")
KNOWN = (*KEYWORDS, *_STEPS, *_BLAS, "activations", "shape", "q_dtype_w", "count", "varies")

_SPELLINGS = {
    "batch": "batch_count batch_size b",
    "dtype": "data_type datatype in_dtype indtype input_dtype a_dtype dtype_a a_type",
    "b_dtype": "dtype_b b_type weight_dtype w_dtype",
    "out_dtype": "outdtype output_dtype d_type",
    "weights": "weight_format",
    "group_size": "groupsize q_group_size",
    "zero_points": "zero_point has_zp",
    "op": "operation",
    "count": "calls",
    "bias": "has_bias use_bias bias_vector",
    "activation": "act activation_type",
    "transa": "trans_a transpose_a a_t",
    "transb": "trans_b transpose_b b_t",
}
_ALIASES = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings.split()}

_ORDER = re.compile(r"(?<![a-z])([mnk])\s*[x×*✕,_ ]\s*(?!\1)([mnk])\s*[x×*✕,_ ]\s*(?!\1|\2)([mnk])(?![a-z])")
_DOUBTFUL = re.compile(
    r"trans(pose|posed)?(_?[a-dw])?|.*dtype(_.*)?|(.*_)?layout(_.*)?|.*(row|col|column)_?major.*"
    r"|scale_?(a|b|ab)|(num_|n_)?(experts|groups)|grouped(_gemm)?|w_?bits|quant(ization)?(_type|_method)?"
)
_SCALED = (*dtypes.SCALED, "int8")
_OFF = ("0", "0.0", "false", "no", "none", "-", "n/a")


def meaning(name: str) -> str:
    return "shape" if _ORDER.fullmatch(name) else _ALIASES.get(name, name)


def order_of_sizes(texts: Iterable[str]) -> tuple[str, ...]:
    """The order of M, N and K in the first of `texts` that spells one out, such as "Shape (MxKxN)"."""
    return next((found.groups() for text in texts if (found := _ORDER.search(text.lower()))), SIZES)


def refuse_doubtful(labels: dict[str, str]) -> None:
    for name, cell in labels.items():
        if _DOUBTFUL.fullmatch(name) and cell.lower() not in _OFF:
            raise InputError(
                f"{name} is {shown(cell)}, which may change the GEMM in a way that is not understood; "
                "say it with op, dtype, layout, batch or scaling, and rename or remove that column"
            )


def problem_of(given: dict[str, str], delimiter: str, reading: Reading, order: tuple[str, ...]) -> Problem:
    """The problem of a row's cells, by column. `order` is that of the sizes in a shape."""
    if shape := given.pop("shape", None):
        sizes = re.split(TIMES, shape)
        if len(sizes) != 3:
            raise InputError(f"{shown(shape)} is not a shape; write MxNxK, as in 4096x4096x4096")
        given |= zip(order, sizes, strict=True)
    if missing := [name for name in SIZES if name not in given]:
        raise InputError(f"{missing[0]} is missing")
    fields = _keywords(_from_aiter(given, reading) if "q_dtype_w" in given else given, delimiter)
    if given.keys() & set(_BLAS):
        fields = _from_blas(fields, given)
    if any(fields.get(name) == 0 for name in (*SIZES, "batch")):
        raise UnservedError("a matrix is empty")
    fields |= _packing(given, reading.packing)
    if "op" in fields:
        _split_op(fields)
    if steps := _epilogue(given):
        if epilogue.parse(fields.get("epilogue", steps)) != epilogue.parse(steps):
            raise InputError("the epilogue is given twice, and differently; keep one of the columns")
        fields["epilogue"] = steps
    calls.check_each(fields)
    with unserved():  # each cell is sound, but no kernel may take them together
        problem = calls.problem_for(**_applicable(reading.defaults, fields) | fields)
    return problem.replace(alignment=_alignment(problem, given, delimiter))


def _keywords(given: dict[str, str], delimiter: str) -> dict[str, Any]:
    """Those of Problem's keywords that one cell gives by itself."""
    readers: dict[tuple[str, ...], Callable[[str, str], Any]] = {
        (*SIZES, *_COUNTS): lambda name, cell: cells.whole_number(name, cell, delimiter),
        ("dtype", "b_dtype", "out_dtype"): lambda _, cell: calls.dtype_named(cell.removesuffix("_r")),
        ("op", "layout", "epilogue", "scaling", "norm"): lambda _, cell: cell.lower(),
        ("alignment", "parts"): lambda _, cell: tuple(map(int, re.findall("[0-9]{1,18}", cell))),
        ("fast_accum", "along_k", "batch_invariant"): cells.boolean,
        ("norm_eps",): cells.real_number,
    }
    return {key: read(key, given[key]) for keys, read in readers.items() for key in keys if key in given}


def _from_blas(fields: dict[str, Any], given: dict[str, str]) -> dict[str, Any]:
    """Turns BLAS's sizes, transposes and dtypes into ours: it computes out' = b' @ a'."""
    if not {"transa", "transb"} <= given.keys() or "layout" in given:
        raise InputError("a table in column-major BLAS terms needs both transA and transB, and no layout")
    swapped = {"m": "n", "n": "m"} | ({"dtype": "b_dtype", "b_dtype": "dtype"} if "b_dtype" in given else {})
    layout = _order("transB", given["transb"]) + _order("transA", given["transa"]) + "r"
    return {swapped.get(name, name): value for name, value in fields.items()} | {"layout": layout}


def _order(name: str, cell: str) -> str:
    return calls.BLAS_ORDERS.get(cell.lower()) or ("c" if cells.boolean(name, cell) else "r")


def _from_aiter(given: dict[str, str], reading: Reading) -> dict[str, str]:
    """Turns AITER's q_dtype_w into our columns: it is the type of both operands, which have row scales."""
    dtype, *others = (calls.dtype_named(given[x]) for x in ("q_dtype_w", "dtype", "b_dtype") if x in given)
    if dtypes.size(dtype) > 1 or set(others) - {dtype}:
        raise InputError(
            f"q_dtype_w is {shown(given['q_dtype_w'])}, but must be the 8-bit dtype of both operands; "
            "for quantized weights alone, name the column weights"
        )
    reading.note("q_dtype_w is read as AITER's: both operands have that dtype, and row scales unless told")
    has_scaling = "scaling" in reading.defaults or set(re.split(r"\W+", given.get("op", ""))) & set(SCALINGS)
    return {"op": "scaled_mm", "dtype": dtype} | ({} if has_scaling else {"scaling": "row"}) | given


def _alignment(problem: Problem, given: dict[str, str], delimiter: str) -> tuple[int, ...]:
    """The alignment of A, B and the output, from BLAS's leading dimensions where a row has them."""
    names = ("ldb", "lda", "ldd" if "ldd" in given else "ldc")
    sizes = map(dtypes.size, (problem.dtype, problem.b_dtype, problem.out_dtype))
    return tuple(
        math.gcd(ALIGNED, size * cells.whole_number(name, given[name], delimiter)) if name in given else dense
        for name, size, dense in zip(names, sizes, problem.alignment, strict=True)
    )


def _epilogue(given: dict[str, str]) -> str:
    """What the columns alpha, beta, bias and activation ask for together."""
    alpha, beta = (
        cells.real_number(name, given.get(name, usual)) for name, usual in (("alpha", "1"), ("beta", "0"))
    )
    text = calls.affine("full0", alpha, beta)
    if cells.boolean("bias", given.get("bias", "no")):
        text = f"{text or 'acc'} + row{int(bool(beta))}"
    activation = given.get("activation", "none").lower()
    return text if activation in _OFF else f"{activation}({text or 'acc'})"


def _packing(given: dict[str, str], flags: Packing | None) -> dict[str, Any]:
    """Problem's keywords, from the columns weights, group_size, zero_points and activations."""
    fields: dict[str, Any] = {}
    if size := cells.group_size("group_size", given.get("group_size", "0")):
        fields["group_size"] = size
    if cells.boolean("zero_points", given.get("zero_points", "no")):
        fields["zero_points"] = True
    if given.get("activations", "no").lower() not in _OFF:
        fields["activations"] = one_of("activations", given["activations"], ACTIVATION_FORMATS)
    elif flags and flags.activations and (fields or "weights" in given) and "activations" not in given:
        fields["activations"] = flags.activations
    if "weights" in given:
        fields["weights"] = one_of("weights", given["weights"], tuple(Format.known))
    elif fields and flags:
        return {"weights": flags.name, "group_size": flags.group_size} | fields
    elif fields:
        raise InputError(
            f"{next(iter(fields))} belongs to quantized weights; give their format in a column weights "
            "or with --weights, or rename the column"
        )
    return fields


def _split_op(fields: dict[str, Any]) -> None:
    """Splits `linear+bias+gelu` or `scaled_mm+row` into an operation, an epilogue and a scaling."""
    op, *steps = (word.strip() for word in fields["op"].split("+"))
    fields["op"] = "matmul" if op in ("mm", "bmm", "gemm") else re.sub(r"[\s-]+", "_", op)
    if fields["op"] == "linear":
        fields.setdefault("layout", "rcr")
    scalings, steps = [s for s in steps if s in SCALINGS], [s for s in steps if s not in SCALINGS]
    for name, words in (("scaling", scalings), ("epilogue", steps)):
        if words and fields.setdefault(name, "+".join(words)).replace(",", "+") != "+".join(words):
            raise InputError(f"both op and the {name} column give the {name}; keep one")


def _applicable(defaults: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """The flags, less those that make no sense for this row: --scaling in a table of fp8 and bf16, say."""
    op, dtype = fields.get("op"), fields.get("dtype")
    if op == "scaled_mm" or dtype in dtypes.SCALED:
        unwanted = ["layout", "batch", *(["dtype"] if defaults.get("dtype") not in _SCALED else [])]
    else:
        is_plain = dtype not in (None, "int8") or (op and defaults.get("dtype") not in dtypes.SCALED)
        unwanted = ["scaling", "fast_accum"] if is_plain else []
    return {name: value for name, value in defaults.items() if name not in unwanted}

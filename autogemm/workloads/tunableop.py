"""PyTorch TunableOp's results and untuned files.

They speak column-major BLAS, which computes out' = b' @ a': its m is our n, and its first operand our B.

They hold no counts or batch strides, so each row counts once, as a dense batch. Rows with a wildcard,
swizzled scales or bf16x9 are skipped.
"""

import re
from collections.abc import Iterator

from autogemm import dtypes
from autogemm.errors import InputError
from autogemm.problem import Problem
from autogemm.problem.layout import SCALING_TYPES
from autogemm.workloads import calls, cells
from autogemm.workloads.reading import Reading, Row, UnservedError, shown

_START = re.compile(r"[\s\"']*(validator\W|\w+tunableop_)", re.IGNORECASE)
_OPERATOR = re.compile(r"(\w+?)tunableop_(.+)_[nt]{2}")
_DTYPE = re.compile(r"float[48]_[a-z0-9]+(?:_x2)?|[^_]+")
_NUMBER = "[0-9]{1,18}"
_SIGNATURE = re.compile(
    rf"(?P<b>[nt])(?P<a>[nt])_(?P<n>{_NUMBER})_(?P<m>{_NUMBER})_(?P<k>{_NUMBER})(?:_b_(?P<batch>{_NUMBER}))?"
    rf"(?:_ld_(?P<ld_b>{_NUMBER})_(?P<ld_a>{_NUMBER})_(?P<ld_out>{_NUMBER}))?"
    r"(?:_compute_(?P<compute>[a-z0-9]+_r))?(?:_act_(?P<activation>relu|gelu))?(?:_rw_(?P<rowwise>[01]))?"
    r"(?:_a_\w+?_ast_(?P<scale_b>[0-9])_bst_(?P<scale_a>[0-9])_dscale_(?P<scaled_out>[01])_fast_(?P<fast>[01]))?"
    r"(?:_bias_(?P<bias>\w+?))?(?P<swizzled>_swz_\w+)?"
)
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu_tanh"}  # as cuBLASLt computes them
_DTYPE_COUNTS = {"gemm": 1, "gemmandbias": 1, "gemmstridedbatched": 1, "scaledgemm": 3}


def is_tunableop(text: str) -> bool:
    return any(_START.match(line) for _, line in cells.head(text))


def read_tunableop(text: str, reading: Reading) -> Iterator[Row]:
    has_begun = False
    for number, line in cells.lines(text):
        words = [word for word in map(cells.tidy, re.split("[,;\t|]", line.lower())) if word]
        if not words or words[0].startswith(("validator", "#")):
            continue
        has_begun = (
            has_begun or "tunableop_" in words[0] or any(_SIGNATURE.fullmatch(word[:300]) for word in words)
        )
        if has_begun:
            with reading.row(number):
                yield Row(_problem(words[0], "".join(words[1:2]), reading))
        else:
            reading.title(number, line)


def _problem(operator: str, signature: str, reading: Reading) -> Problem:
    named = _OPERATOR.fullmatch(operator[:200])
    if not named:
        raise InputError(f"{shown(operator)} is not an operator such as GemmTunableOp_Half_TN")
    kind, names = named[1], _DTYPE.findall(named[2])
    if kind not in _DTYPE_COUNTS:
        raise UnservedError(f"the operator {shown(kind)} is not supported")
    if "*" in signature and _SIGNATURE.fullmatch(signature[:300].replace("*", "1")):
        raise UnservedError("a size is a wildcard")
    found = _SIGNATURE.fullmatch(signature) if len(signature) < 300 else None
    if not found or (kind == "gemmstridedbatched") != bool(found["batch"]):
        example = "tn_64_16_32" + ("_B_8" if kind == "gemmstridedbatched" else "") + "_ld_32_32_64"
        raise InputError(f"{shown(signature)} is not a signature such as {example}")
    if len(names) != _DTYPE_COUNTS[kind]:
        raise InputError(f"{shown(operator)} must name {_DTYPE_COUNTS[kind]} dtype(s)")
    types = [calls.dtype_named(name) for name in names]
    if found["compute"]:
        raise UnservedError(
            f"fp32 that is computed as {found['compute'].removesuffix('_r')} is not supported"
        )
    if found["swizzled"] or found["scaled_out"] == "1":
        raise UnservedError("swizzled scales, and a scale for the output, are not supported")
    if not found["ld_a"]:
        reading.note("rows with no leading dimensions are taken to be dense")

    m, n, k, batch = (int(found[name] or 1) for name in ("m", "n", "k", "batch"))
    leading = [found[name] and int(found[name]) for name in ("ld_a", "ld_b", "ld_out")]
    layout = calls.BLAS_ORDERS[found["a"]] + calls.BLAS_ORDERS[found["b"]] + "r"
    matrices = calls.dense(layout, m, n, k, batch, leading)
    if kind != "scaledgemm":
        dtype = reading.operand_dtype(types[0])
        added = "" if kind != "gemmandbias" else "acc + full0" if found["bias"] == "none" else "acc + row0"
        epilogue = f"{_ACTIVATIONS[found['activation']]}({added or 'acc'})" if found["activation"] else added
        return calls.posed(matrices, dtype, dtype, dtypes.outputs(dtype)[0], epilogue=epilogue)
    has_bias = found["bias"] not in (None, "none")
    bias = calls.addend("row", calls.dtype_named(found["bias"])) if has_bias else None
    by_rows = found["rowwise"] or "0"
    scaling = SCALING_TYPES.get((int(found["scale_a"] or by_rows), int(found["scale_b"] or by_rows)))
    if scaling is None:
        raise UnservedError("only tensor, row and 1x128 by 128x128 block scales are supported")
    a, b, out = types  # unlike the sizes, in torch's order
    fast_accum = found["fast"] == "1" if found["fast"] else reading.defaults.get("fast_accum", False)
    return calls.posed(
        matrices, a, b, out, epilogue=calls.affine(bias), scaling=scaling, fast_accum=fast_accum
    )

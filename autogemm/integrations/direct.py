"""A layer's commonest call, taken straight to `Gemm.launch`.

Eager decoding is bound by the host, so a layer must cost it no more than torch's own call does.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from autogemm import settings
from autogemm.errors import InputError
from autogemm.ops import QuantizedWeight, checks, composite, routing
from autogemm.ops.products import How
from autogemm.ops.routing import is_ours, needs_grad
from autogemm.problem.formats import Packing
from autogemm.problem.signature import Signature
from autogemm.runtime import groups, stock
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.host import any_autocast

_BIASED = "acc + row0"
_SCALES = "_float_scales"  # an attribute that a QuantizedWeight gains, and never saves


class Calls:
    """Each gives None for a call that is not a plain one, such as under autograd, autocast or a tracer."""

    def __init__(self, tunes: bool) -> None:
        self._gemm = functools.cache(functools.partial(_gemm, tunes))

    def linear(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor | None:
        epilogue, biases = ("", ()) if bias is None else (_BIASED, (bias,))
        if type(weight) is QuantizedWeight:
            if not (_is_plain((x, *biases)) and _fits(x, weight)):
                return None
            tensors: tuple[Any, ...] = (x, weight._buffers["words"], *biases, _scales(weight))
            return self._gemm(epilogue, 1, weight.how).run(tensors)[0]
        tensors = (x, weight, *biases)
        if not _is_plain(tensors):
            return None
        y = _launch(self._gemm(epilogue, 1, None), tensors)
        return stock.linear(x, weight, bias) if y is None else y

    def gated_linear(self, x: Tensor, gate: Any, up: Any, activation: str) -> Tensor | None:
        epilogue = f"{activation}(acc) * up"
        if type(gate) is QuantizedWeight:
            if not (_is_plain((x,)) and _fits(x, gate) and _fits(x, up) and gate.how == up.how):
                return None
            words: tuple[Any, Any] = gate._buffers["words"], up._buffers["words"]
            tensors = (x, *words, _scales(gate), _scales(up))
            return self._gemm(epilogue, 2, gate.how).run(tensors)[0]
        if not _is_plain((x, gate, up)):
            return None
        y = _launch(self._gemm(epilogue, 2, None), (x, gate, up))
        return (
            composite.ACTIVATIONS[activation](stock.linear(x, gate)) * stock.linear(x, up) if y is None else y
        )


def _gemm(tunes: bool, epilogue: str, b_count: int, how: How | None) -> Gemm:
    signature = Signature.of(epilogue=epilogue, b_count=b_count, packing=Packing(*how) if how else None)
    check = _check_packed if how else checks.linear if b_count == 1 else checks.gated_linear
    gemm = routing.gemm(signature, check, not how)
    return gemm if tunes else Gemm(signature, None, check, not how)


def _is_plain(tensors: tuple[Tensor, ...]) -> bool:
    if not is_ours(tensors) or needs_grad(tensors) or any_autocast():
        return False
    return tensors[0].dim() > 1 and tensors[0].dtype in checks.FLOATS


def _launch(gemm: Gemm, tensors: tuple[Tensor, ...]) -> Tensor | None:
    """Where torch has won, to ask again would add half to its cost. A shorter key remembers that."""
    x = tensors[0]
    if gemm.declined and _sizes(tensors) in gemm.declined and not settings.batch_invariant():
        return None
    if outs := gemm.launch(tensors):
        return outs[0]
    if x.is_contiguous() and not groups.is_capturing(x):
        gemm.declined.add(_sizes(tensors))
    return None


def _sizes(tensors: tuple[Tensor, ...]) -> tuple[object, ...]:
    x = tensors[0]
    return x.numel(), x.dtype, tensors[1].shape


def _fits(x: Tensor, weight: QuantizedWeight) -> bool:
    return x.dtype is weight.dtype and x.shape[-1] == weight.k and weight._buffers["order"] is None


def _scales(weight: QuantizedWeight) -> Tensor:
    """As floats. The view is kept, since one costs two microseconds."""
    stored, view = weight._buffers["row_scales"], weight.__dict__.get(_SCALES)
    assert stored is not None
    if view is None or view.data_ptr() != stored.data_ptr():
        view = weight.__dict__[_SCALES] = stored.view(torch.float32)
    return view


def _check_packed(x: Tensor, words: Tensor, *rest: Tensor) -> None:
    for tensor in (words, *rest):
        checks.tensors(x=x, weight=tensor)
    if len(rest) == 2:
        checks.same_dtype(x=x, bias=rest[0])
    if len(vectors := {each.shape for each in rest if each.dim() == 1}) != 1:
        raise InputError(f"a layer's weights and bias must have one N, not {sorted(map(tuple, vectors))}")

"""`autogemm::gemm`: the one operator, of which every tensor function, layer and graph is a caller.

An eager call on plain tensors skips torch's dispatcher, and goes the same way from there.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from autogemm.epilogue import ACC, UP, Expr
from autogemm.imports import when_imported
from autogemm.ops import gradient
from autogemm.ops.eligibility import PLAIN, is_ours
from autogemm.ops.gemms import gemm_for, parse
from autogemm.runtime import host, invariance
from autogemm.runtime.dispatch import Gemm
from autogemm.runtime.operands import new_outputs

F = TypeVar("F", bound=Callable[..., Tensor])

# Function.apply first looks for functorch's wrappers, which takes microseconds, and none gets this far.
_join: Callable[..., Any] = super(torch.autograd.Function, gradient.Gradient).apply


def opaque_to_dynamo(function: F) -> F:
    """Keeps Dynamo out of a function of tensors and constants, which AOTAutograd then traces as it runs."""
    when_imported("torch._dynamo", lambda dynamo: dynamo.allow_in_graph(function))
    return function


def call(gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float] = ()) -> Tensor:
    """The output, with its gradient, for any tensors. A tracer sees the operator."""
    if is_ours(tensors):
        return call_eagerly(gemm, tensors, scalars)
    if gemm.check:
        gemm.check(*tensors)
    if host.is_transformed() or any(map(is_traceable_wrapper_subclass, tensors)):
        return _on_torch(gemm, tensors, scalars)
    more = [list(scalars)] if scalars else []
    result: Tensor = torch.ops.autogemm.gemm.default(gemm.oriented(tensors), gemm.signature.text, *more)
    return result


def _on_torch(gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
    """For transforms and subclasses, which know only torch's own operations."""
    invariance.forbid_torch(tensors[0], "only torch takes this call", "pass plain tensors")
    return gemm.fallback(tensors, scalars)[0]


def call_eagerly(gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float] = ()) -> Tensor:
    """`call`, for tensors that `is_ours` has passed."""
    trained = _trained(gemm)
    if not (host.needs_grad(tensors) or (trained is not gemm and host.may_be_recomputed())):
        return gemm.run(tensors, scalars)[0]
    signature = gemm.signature
    if trained is None:
        return _in_steps(gemm, tensors, scalars)
    # Both passes of a checkpoint must save the same tensors, whoever runs the GEMM in each.
    if signature.grouped or signature.b.packing or host.has_saved_tensor_hooks():
        outs: Sequence[Tensor] | None = trained.run(tensors, scalars)
    else:
        outs = (trained if host.may_be_recomputed() else _choosy(trained, tensors[0])).launch(
            tensors, scalars
        )
    if not outs:
        return gemm.fallback(tensors, scalars)[0]  # torch has won, and its own autograd costs the host least
    joined = _join((trained, scalars, outs, _product), *tensors)
    return joined if isinstance(joined, Tensor) else joined[0]


def known_linear(gemm: Gemm, tensors: Sequence[Any]) -> Tensor | None:
    """`call` for a plain or a gated layer, if a recent call had such tensors: they then need no checks.

    A model makes hundreds of these in a step. Those of a checkpoint go the long way, in both its passes.
    """
    if is_compiling() or host.is_overridden() or host.may_be_recomputed():
        return None
    for x in tensors:
        if type(x) not in PLAIN or x.is_nested:  # torch's guards abort the process on a nested one
            return None
    needs_grad = host.needs_grad(tensors)
    if (_dear(gemm) if needs_grad else gemm).is_torchs(tensors):
        return gemm.fallback.as_a_model(*tensors)  # type: ignore[misc]
    gemm = _choosy(gemm, tensors[0]) if needs_grad else gemm
    if host.is_intercepted() or (outs := gemm.launch(tensors, (), (), True)) is None:
        return None
    if not outs:
        return gemm.fallback.as_a_model(*tensors)  # type: ignore[misc]
    return _join((gemm, (), outs, _product), *tensors) if needs_grad else outs[0]


def _choosy(gemm: Gemm, x: Tensor) -> Gemm:
    """For a call whose gradient torch's own autograd would otherwise take. A replay needs no Python."""
    return gemm if x.is_cuda and host.is_capturing_on(x.get_device()) else _dear(gemm)


@functools.cache
def _dear(gemm: Gemm) -> Gemm:
    return gemm_for(gemm.signature, gemm.check, gemm.weights, "all")


def is_training(tensors: Sequence[Tensor]) -> bool:
    """Whether a gradient may be asked of this call, or of a checkpoint's recompute of it."""
    return host.needs_grad(tensors) or (is_ours(tensors) and host.may_be_recomputed())


@functools.cache
def _trained(gemm: Gemm) -> Gemm | None:
    """What runs in its place where a gradient is needed; None if that is several steps."""
    signature = gradient.for_training(gemm.signature) if gradient.is_derivable(gemm.signature) else None
    if signature is None:
        return None
    return gemm if signature == gemm.signature else gemm_for(signature, gemm.check, gemm.weights)


def _in_steps(gemm: Gemm, tensors: Sequence[Tensor], scalars: Sequence[float]) -> Tensor:
    """Each product by itself, and then the epilogue in torch's operations, which autograd follows."""
    signature = gemm.signature
    if not gradient.is_derivable(signature) and not host.needs_grad(tensors):
        return gemm.run(tensors, scalars)[0]
    if gemm.check:
        gemm.check(*tensors)
    if not gradient.is_derivable(signature):
        return gemm.fallback(tensors, scalars)[0]
    given = dict(zip(signature.slots, tensors, strict=False))
    bare = replace(signature, epilogue="", b_count=1, out=replace(signature.out, dtype=""))
    products: dict[Expr, Tensor] = {}
    for node, b in zip((ACC, UP), signature.having("b"), strict=False):
        further = (signature.scale_of(b.name), *signature.having("groups"))
        operands = [given["a"], *(given[slot.name] for slot in (b, *further) if slot)]
        products[node] = call(gemm_for(bare, None, gemm.weights), operands)
    with torch._C._DisableAutocast():
        return gemm.fallback.finish(products, given, scalars)[0]


def _product(gemm: Gemm, tensors: Sequence[Tensor]) -> Tensor:
    """A GEMM of a backward pass. The wrappers of `is_grads_batched` look plain, but lack storage."""
    if not torch.is_grad_enabled() and is_ours(tensors):
        return gemm.run(tensors)[0]
    if torch._C._has_storage(tensors[0]) and torch._C._has_storage(tensors[1]):
        return call(gemm, tensors)
    return gemm.fallback(tensors)[0]


# The operator's kernels, by the names that integrations/autoload.py gives them.


def run(tensors: Sequence[Tensor], signature: str, scalars: Sequence[float] = ()) -> Tensor:
    return parse(signature).run(tensors, scalars)[0]


def fake(tensors: Sequence[Tensor], signature: str, scalars: Sequence[float] = ()) -> Tensor:
    return new_outputs(parse(signature).signature, tensors)[0]


def autograd(tensors: Sequence[Tensor], signature: str, scalars: Sequence[float] = ()) -> Tensor:
    """In a trace, an activation is a step of its own: the compiler then decides what to keep of it."""
    gemm = parse(signature)
    if is_ours(tensors):
        return call_eagerly(gemm, tensors, scalars).contiguous()
    if host.is_transformed():
        return _on_torch(gemm, tensors, scalars)
    if (needs_grad := host.needs_grad(tensors)) and _trained(gemm) is not gemm:
        return _in_steps(gemm, tensors, scalars)
    with torch._C._AutoDispatchBelowAutograd():
        result: Tensor = torch.ops.autogemm.gemm.default(tensors, signature, scalars)
    return _join((gemm, scalars, [result], _product), *tensors) if needs_grad else result

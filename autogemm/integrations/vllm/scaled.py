"""fp8 products, with a scale for each tensor, row or block.

Ours stand behind vLLM's own operators, whose weights they read as they are. So its graphs are untouched, and
so are its fusions of a norm or an activation with the quantizing. Each size goes to the faster kernel.
"""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autogemm import dtypes
from autogemm.device import Device
from autogemm.inductor.codegen.repeats import Repeat, on_kernel
from autogemm.integrations.vllm import rivals
from autogemm.integrations.vllm.plain import bias_of
from autogemm.ops.scaled import scaled_gemm
from autogemm.problem import Problem
from autogemm.problem.layout import block_shapes
from autogemm.problem.signature import SCALE_BLOCK
from autogemm.runtime import host
from autogemm.runtime.dispatch import Gemm

Product = Callable[..., object]  # takes the tensors of a Call

_FLASHINFER = "dynamic_flashinfer_deepgemm_blockscale_gemm"
_ITS_CALLER = "vllm.model_executor.kernels.linear.fp8.flashinfer"
_RACED_KERNELS = re.compile("Cutlass|DeepGemm|FlashInferFp8DeepGemm", re.IGNORECASE)
_libraries: list[object] = []  # one that is collected takes its kernels with it


class Call(NamedTuple):
    """The arguments of vLLM's `cutlass_scaled_mm`."""

    out: Tensor
    a: Tensor  # (M, K)
    b: Tensor  # (K, N)
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None = None


@functools.cache
def install(key: str = "CUDA") -> None:
    _override("_C", "cutlass_scaled_mm", key, _for_cutlass)
    _override("vllm", "fp8_gemm_nt_op", key, _for_deep_gemm)
    _override("vllm", _FLASHINFER, key, _for_flashinfer)
    caller, bypass = sys.modules.get(_ITS_CALLER), f"_{_FLASHINFER}_op"
    if hasattr(caller, bypass):  # after 0.26, an eager call would go round the operator
        setattr(caller, bypass, getattr(torch.ops.vllm, _FLASHINFER))


def rehearse(layer: Any, tokens: int) -> None:
    """Makes our side of the call of a linear layer, if its kernel is one that we race."""
    kernel = getattr(getattr(layer, "scheme", getattr(layer, "quant_method", None)), "fp8_linear", None)
    if not _RACED_KERNELS.match(type(kernel).__name__):
        return
    weight, scales = layer.weight.data, getattr(layer, "weight_scale_inv", None)
    scales, bias = (layer.weight_scale if scales is None else scales).data, bias_of(layer)
    if _are_blocks(weight.t(), scales.t()):  # vLLM adds their bias afterwards
        weight, scales, bias = weight.t(), scales.t(), None
        of_rows = scales.new_ones(len(scales), tokens).mT
    elif (of_rows := getattr(layer, "input_scale", None)) is None:
        of_rows = scales.new_ones(tokens, 1)
    out = weight.new_empty(tokens, weight.shape[1], dtype=layer.params_dtype)
    _ours(out, weight.new_zeros(tokens, len(weight)), weight, of_rows.data, scales, bias)


def _override(space: str, name: str, key: str, ours: Callable[[Callable[..., Any]], Any]) -> None:
    """If vLLM has that operator. It has by now, where the model needs it."""
    operator = getattr(getattr(torch.ops, space), name, None)
    if operator is None or not operator.default.has_kernel_for_dispatch_key(key):
        return
    kernel = torch.library.get_kernel(operator.default, key)
    theirs = functools.partial(kernel.call_boxed, torch.DispatchKeySet(getattr(torch.DispatchKey, key)))
    _libraries.append(library := torch.library.Library(space, "IMPL"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Warning only once for all operators")  # of the override
        library.impl(name, ours(theirs), key, allow_override=True)


def _for_cutlass(theirs: Product) -> Product:
    return functools.partial(_Choice("cutlass_scaled_mm").run, theirs)


def _for_deep_gemm(theirs: Callable[..., Any]) -> Callable[..., None]:
    choice = _Choice("DeepGEMM", padding=4)

    def run(a: Tensor, scale_a: Tensor, weight: Tensor, scales: Tensor, out: Tensor, is_e8m0: bool) -> None:
        def product(out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, _: object) -> None:
            theirs(a, scale_a, b.mT, scale_b.mT, out, is_e8m0)

        choice.run(product, out, a, weight.mT, scale_a, scales.mT, None)

    return run


def _for_flashinfer(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Hopper's default for block scales. It takes 16-bit rows, so their rounding counts in both times."""
    known = rivals.Known()

    def run(x: Tensor, weight: Tensor, scales: Tensor, group: int, is_e8m0: bool) -> Tensor:
        def compare(device: Device) -> rivals.Speedups:
            n, k = weight.shape
            if (x.dtype, group) != (torch.bfloat16, SCALE_BLOCK) or not _are_blocks(weight.t(), scales.t()):
                return rivals.Speedups()
            weights = _copies(weight)

            def pair(tokens: int, copy: int, random: torch.Generator) -> Any:
                given = rivals.random_rows(tokens, k, x.dtype, random), weights(copy), scales, group, is_e8m0
                return [functools.partial(each, *given) for each in (_ours_with_rounding, theirs)]

            problem = Problem(1, n, k, dtype="e4m3", scaling="block", out_dtype="bf16")
            return rivals.compare("FlashInfer" + " in powers of two" * is_e8m0, problem, pair, device, len(x))

        key = x.dtype, weight.shape, scales.shape, scales.dtype, group, is_e8m0
        product = _ours_with_rounding if known.wins(key, x, compare) else theirs
        return product(x, weight, scales, group, is_e8m0)

    return run


class _Choice:
    """`padding`: vLLM keeps each column of A's scales a multiple of this apart."""

    def __init__(self, rival: str, padding: int = 1) -> None:
        self._rival, self._padding, self._known = rival, padding, rivals.Known()
        self._recent: dict[object, tuple[Callable[..., bool], Repeat | None]] = {}  # None stands for theirs

    def run(self, theirs: Product, *tensors: Any) -> None:
        """A start captures each layer at each size, so all but the first of a shape must cost little."""
        out, a, b, scale_a, scale_b, bias = call = Call(*tensors)
        given = (a, b, scale_a, scale_b) if bias is None else (a, b, bias, scale_a, scale_b)
        is_alike, repeat = self._recent.get(sort := (b.shape, len(given)), (None, None))
        if not (is_alike and is_alike(out, *given)):
            repeat = self._first(theirs, call)
            self._recent[sort] = host.exact_guards((out, *given))[0], repeat
        elif repeat:
            repeat(*given, out=out)
        else:
            theirs(*call)

    def _first(self, theirs: Product, call: Call) -> Repeat | None:
        """Runs it, and gives what runs its like. A lone row's scale may pass for a tensor's."""
        out, a, b, scale_a, scale_b, bias = call
        key = a.dtype, b.shape, scale_a.shape[1:], scale_a.dtype, scale_b.shape, out.dtype, bias is None
        if not self._known.wins(key, a, functools.partial(self._compare, theirs, call)):
            theirs(*call)
            return None
        gemm, tensors = _ours(*call)
        bound = gemm.bound_for((*tensors, out), 0)
        return on_kernel(bound, len(tensors), (), _again) if bound and bound.launch else _again

    def _compare(self, theirs: Product, call: Call, device: Device) -> rivals.Speedups:
        out, a, b, scale_a, scale_b, bias = call
        if not (scaling := _scaling(a, b, scale_a, scale_b)) or len(a) <= 1:
            return rivals.Speedups()
        sort: dict[str, Any] = {"scaling": scaling, "out_dtype": dtypes.parse(out.dtype)}
        problem = Problem(1, *b.shape[::-1], dtype="e4m3", epilogue="bias" * (bias is not None), **sort)
        rival = f"{self._rival} with scales of {[*scale_a.shape[1:]]} and {[*scale_b.shape]}"
        return rivals.compare(rival, problem, _pair(theirs, self._padding, call), device, len(a))


def _scaling(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> str | None:
    """None for what we leave to vLLM: int8, and the packed scales of Blackwell."""
    if not (a.dtype == b.dtype == torch.float8_e4m3fn and scale_a.dtype == scale_b.dtype == torch.float32):
        return None
    if scale_a.numel() in (1, len(a)) and scale_b.numel() in (1, b.shape[1]):
        return "tensor" if scale_a.numel() == scale_b.numel() == 1 and scale_a.dim() < 2 else "row"
    return "block" if _are_blocks(b, scale_b) else None


def _are_blocks(b: Tensor, scale_b: Tensor) -> bool:
    _, shape = block_shapes(1, b.shape[1], b.shape[0])
    return (b.dtype, scale_b.dtype, scale_b.shape) == (torch.float8_e4m3fn, torch.float32, shape)


def _ours(
    out: Tensor, a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None
) -> tuple[Gemm, tuple[Tensor, ...]]:
    """Gives what ran, and on what.

    As in vLLM's kernels, the tensor cores sum all of K unless blocks have scales.
    """
    scaling = _scaling(a, b, scale_a, scale_b)
    if scaling == "row":
        scale_a, scale_b = scale_a.view(-1, 1).expand(len(a), 1), scale_b.view(1, -1).expand(1, b.shape[1])
    biases = () if bias is None else (bias.data,)
    gemm = scaled_gemm(False, scaling, bool(biases), out.dtype, scaling != "block")
    gemm.run(tensors := (a, b.data, *biases, scale_a, scale_b.data), (), (out,))
    return gemm, tensors


def _again(a: Tensor, b: Tensor, *rest: Tensor, out: Tensor) -> None:
    """`_ours`, as a `Repeat`."""
    _ours(out, a, b, rest[-2], rest[-1], rest[0] if rest[2:] else None)


def _ours_with_rounding(x: Tensor, weight: Tensor, scales: Tensor, group: int, is_e8m0: bool) -> Tensor:
    """By vLLM's own function, as it rounds the rows for DeepGEMM."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import per_token_group_quant_fp8

    rows, of_rows = per_token_group_quant_fp8(x, group, column_major_scales=True, use_ue8m0=is_e8m0)
    _ours(out := x.new_empty(len(x), len(weight)), rows, weight.mT, of_rows, scales.mT, None)
    return out


def _copies(weight: Tensor) -> Callable[[int], Tensor]:
    """For a race, in which no call may find its weight in L2."""
    return functools.cache(lambda copy: weight.clone() if copy else weight)


def _pair(theirs: Product, padding: int, like: Call) -> rivals.Pair:
    out, a, b, scale_a, scale_b, bias = like
    weights = _copies(b)

    def pair(tokens: int, copy: int, random: torch.Generator) -> Any:
        rows, scales = rivals.random_rows(tokens, a.shape[1], a.dtype, random), torch.ones_like(scale_a)
        if scale_a.numel() > 1:  # they are powers of two, as DeepGEMM may need
            scales = scale_a.new_empty(scale_a.shape[1], tokens + -tokens % padding).mT[:tokens]
            scales.copy_(2.0 ** torch.randint(-2, 2, scales.shape, generator=random, device=a.device))

        def call(product: Product, out: Tensor) -> Tensor:
            product(out, rows, weights(copy), scales, scale_b, bias)
            return out

        weights(copy)
        return [functools.partial(call, each, out.new_empty(tokens, b.shape[1])) for each in (_ours, theirs)]

    return pair

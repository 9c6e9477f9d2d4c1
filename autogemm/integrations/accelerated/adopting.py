"""Repacks the layers that another library has quantized, with their values as they are."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations.accelerated import layers
from autogemm.ops import PackedTensor
from autogemm.ops.eligibility import PLAIN
from autogemm.ops.quantized import Encoded, checkpoints
from autogemm.ops.quantized.encoding import HALF, exact
from autogemm.problem.signature import SCALE_BLOCK

_PROBED_ROWS, _MOST_ERROR = 4, 0.03
_FP8_MODULE, _FP8_CLASSES = "transformers.integrations.finegrained_fp8", ("FP8Linear", "FP8Experts")
_BLOCK = [SCALE_BLOCK, SCALE_BLOCK]
_ADOPTED = "_autogemm_adopted"  # a layer's attribute


def is_quantized(module: nn.Module) -> bool:
    """Whether it is a layer of a sort that `adopt` knows."""
    return _converter(module) is not None


def dtype_of(model: nn.Module) -> torch.dtype | None:
    """The one 16-bit type that its parameters have, which a layer with only fp8 and fp32 cannot tell."""
    found = {x.dtype for x in model.parameters() if x.dtype in HALF}
    return found.pop() if len(found) == 1 else None


def adopt(module: Any, dtype: torch.dtype | None) -> None:
    """Makes such a layer one of ours. An error says why it cannot be, and leaves it as it was."""
    own = _tensors(module)
    if any(x.is_meta for x in own.values()):
        raise InputError("its weight is offloaded or not loaded")
    convert = _converter(module, dtype)
    try:
        if "down_proj" in own:
            return _adopt_experts(module, own, convert)
        weight = convert(module, own)
    except (InputError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, LookupError, AttributeError, ValueError) as error:
        raise InputError(f"its tensors are in a form that we do not know: {error!r}") from error
    if "bias" in own and own["bias"].dtype != weight.dtype:
        raise InputError(f"its bias is {own['bias'].dtype}; load the model in {weight.dtype}")
    for name in own.keys() - {"bias"}:
        delattr(module, name)
    for name in ("quantization_scheme", "quantization_status", "extra_repr", "weight"):
        vars(module).pop(name, None)
    if "_hf_hook" not in vars(module):
        vars(module).pop("forward", None)
    layers.become(module, layers.Linear, nn.Linear)
    setattr(module, _ADOPTED, True)
    module.set_packed("weight", weight)
    module.out_features, module.in_features = weight.rows[0], weight.k
    if not hasattr(module, "bias"):
        module.bias = None
    return None


def _adopt_experts(module: Any, own: dict[str, Tensor], convert: Callable[..., Encoded]) -> None:
    """They keep their class, whose gating is the model's."""
    from autogemm.integrations import experts  # not at the top: it imports transformers

    if option := experts.unknown_option(module):
        raise InputError(f"these experts declare {option}, which only transformers' own code knows")
    packed = {name: convert(module, own, name) for name in experts.weight_names(module)}
    layers.become(module, layers.Experts)
    setattr(module, _ADOPTED, True)
    for name, weight in packed.items():
        delattr(module, f"{name}_scale_inv")
        module.set_packed(name, weight)


def settle(model: nn.Module) -> None:
    """Drops the hook that would decompress a model at its first call, once it has nothing to do."""
    for owner in model.modules():
        if "ct_decompress_hook" in vars(owner) and not any(map(is_foreign, owner.modules())):
            vars(owner).pop("ct_decompress_hook").remove()


def was_changed(module: nn.Module) -> bool:
    """Whether its tensors are no longer its checkpoint's: they are packed, or have been unpacked since."""
    is_packed = any(isinstance(x, PackedTensor) for x in _tensors(module).values())
    return is_packed or (hasattr(module, _ADOPTED) and not is_foreign(module))


def is_foreign(module: nn.Module) -> bool:
    """Whether it still holds what another library has quantized."""
    tensors = (x for x in _tensors(module).values() if not isinstance(x, PackedTensor))
    return (
        hasattr(module, "quantization_scheme")
        or hasattr(module, "qweight")
        or any(type(x) not in PLAIN or (x.element_size() == 1 and x.dtype != torch.bool) for x in tensors)
    )


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}


def _converter(module: nn.Module, dtype: torch.dtype | None = None) -> Any:
    own = _tensors(module)
    if own.keys() >= {"qweight", "qzeros", "scales"}:
        return _gptq_or_awq
    if hasattr(module, "quantization_scheme") and isinstance(module, nn.Linear):
        return _compressed_tensors
    is_fp8 = type(module).__module__ == _FP8_MODULE and type(module).__name__ in _FP8_CLASSES
    if is_fp8 and not isinstance(module, layers.Layer):
        return functools.partial(_block_fp8, dtype=dtype)
    is_torchaos = type(own.get("weight")).__module__.startswith("torchao.")
    if is_torchaos and type(module).forward in (nn.Linear.forward, layers.Linear.forward):
        return lambda _, own: checkpoints.torchao(own["weight"])
    return None


def _compressed_tensors(module: Any, own: dict[str, Tensor]) -> Encoded:
    scheme = module.quantization_scheme
    if scheme.output_activations or not scheme.weights:
        raise InputError("its scheme quantizes its output, or only its input")
    activations = _declared_activations(scheme) if scheme.input_activations else None
    if str(getattr(module.quantization_status, "value", None)) != "compressed":
        raise InputError("compressed-tensors has decompressed it; call accelerate before the first forward")
    if own["weight_scale"].dtype == torch.float32 and "weight_global_scale" not in own:
        raise InputError("it is torch.float32; load the model in bfloat16 or float16")
    declared = {name: getattr(scheme.weights, name) for name in ("group_size", "block_structure", "num_bits")}
    return checkpoints.compressed_tensors(own, **declared, activations=activations)


def _declared_activations(scheme: Any) -> str:
    """The format of a scheme's inputs, if they are rounded as ours are."""
    inputs, weights = scheme.input_activations, scheme.weights
    if inputs.num_bits != 8 or not inputs.symmetric or inputs.scale_dtype not in (None, torch.float32):
        raise InputError("its activations are not symmetric in 8 bits, with plain scales")
    if inputs.dynamic is not True:
        raise InputError("its activations have a fixed scale, and ours take each row's own")
    if weights.strategy == "block":
        declared = weights.type, list(weights.block_structure), inputs.strategy, inputs.group_size
        is_like_ours = weights.num_bits == 8 and declared == ("float", _BLOCK, "group", SCALE_BLOCK)
    else:
        is_like_ours = inputs.strategy == "token" and (weights.num_bits == 4 or weights.strategy != "group")
    if not is_like_ours:
        raise InputError(
            "its scales are not for each token and output, nor for 128 activations and 128×128 weights"
        )
    return "e4m3" if inputs.type == "float" else "int8"


def _block_fp8(
    module: Any, own: dict[str, Tensor], name: str = "weight", *, dtype: torch.dtype | None
) -> Encoded:
    """A weight of transformers' layers for checkpoints such as DeepSeek's and Qwen's."""
    values, scales = own[name], own[f"{name}_scale_inv"]
    if module.activation_scheme != "dynamic" or list(module.block_size or ()) != _BLOCK:
        raise InputError("its fp8 is not in blocks of 128×128 with dynamic activations")
    if scales.element_size() == 1:
        raise InputError("its scales are powers of two, and ours for the activations are not")
    if dtype is None:
        raise InputError("its activations' dtype is unknown; accelerate a whole model in bfloat16 or float16")
    return exact(values, scales, format="e4m3", group_size=SCALE_BLOCK, dtype=dtype, activations="e4m3")


@torch.no_grad()
def _gptq_or_awq(module: Any, own: dict[str, Tensor]) -> Encoded:
    """Loaders shift zero points and repack words, and say so nowhere. So the layer itself is asked.

    A row with a single 1 reads out a column of its weight. One from each group shows every zero point.
    """
    for weight in _readings(own, getattr(module, "group_size", None)):
        plain, scales = weight.dequantize(torch.float32), own["scales"].float().abs()
        (_, k), count = plain.shape, len(scales)
        groups = own["g_idx"].long() if "g_idx" in own else torch.arange(k, device=plain.device)
        columns = groups.argsort(stable=True)[torch.linspace(0, k - 1, 2 * count + 1)[1::2].long()]
        noise = torch.randn(_PROBED_ROWS, k, generator=torch.Generator().manual_seed(0), device="cpu")
        x = torch.cat([nn.functional.one_hot(columns, k), noise.to(plain.device)]).to(weight.dtype)
        ours, bias = x.float() @ plain.mT, own.get("bias", plain.new_zeros(())).float()
        theirs = module.forward(x).float() - bias
        if theirs.shape != ours.shape:
            continue
        errors = (ours - theirs).abs()
        rounding = torch.finfo(weight.dtype).eps * (ours[:count].abs() + bias.abs())
        is_exact = (errors[:count] <= torch.maximum(scales / 2, rounding)).all()
        if is_exact and errors[count:].norm() <= _MOST_ERROR * theirs[count:].norm():
            return weight
    raise InputError("its weight is in no form of GPTQ's or AWQ's that our formats hold exactly")


def _readings(own: dict[str, Tensor], group_size: int | None) -> Iterator[Encoded]:
    words, zeros, scales = own["qweight"], own["qzeros"], own["scales"]
    if any(x.dim() != 2 or not x.numel() for x in (words, zeros, scales)):
        return
    if words.shape[1] != scales.shape[1]:
        yield checkpoints.awq(words, zeros, scales, group_size=group_size)
        return
    tensors, bits = (words, zeros, scales, own.get("g_idx")), 32 * zeros.shape[1] // scales.shape[1]
    for version, quantizer in (("gptq_v2", None), ("gptq", "gptqmodel"), ("gptq", "autogptq")):
        with contextlib.suppress(InputError):  # misread, 8 bits need a zero point, which int8 lacks
            yield checkpoints.gptq(
                *tensors, bits=bits, checkpoint_format=version, group_size=group_size, quantizer=quantizer
            )

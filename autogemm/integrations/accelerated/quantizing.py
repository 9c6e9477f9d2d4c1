"""Gives a model's layers quantized weights: from their plain ones, or from another library's."""

import dis
import functools
import inspect
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations.accelerated import layers
from autogemm.ops import QuantizedWeight, quantize
from autogemm.ops.quantized.encoding import HALF
from autogemm.ops.routing import PLAIN
from autogemm.problem.formats import WHOLE_ROW, Format

_ROUTERS = ("gate", "router")
_ALSO_OF_OURS = ("dtype", "device", "shape")  # attributes of a tensor that a QuantizedWeight has
_PROBED_ROWS, _MOST_ERROR = 4, 0.03  # a zero point that is off by one makes an error of about 0.25


class Quantizer:
    def __init__(self, model: nn.Module, format: Format) -> None:
        self._model, self._format = model, format
        holders = [x for module in model.modules() for x in module.parameters(recurse=False)]
        self._tied = {key for key, count in Counter(map(id, holders)).items() if count > 1}
        owners = [each for each in model.modules() if hasattr(type(each), "get_output_embeddings")]
        self._heads = {each.get_output_embeddings() for each in owners}  # type: ignore[operator]

    def quantize(self, name: str, module: Any) -> None:
        """All of a layer's weights; or none, with an error that says why."""
        weights = {key: getattr(module, key) for key in weight_names(module)}
        if any(isinstance(weight, QuantizedWeight) for weight in weights.values()):
            return
        if module in self._heads:
            raise InputError("it is the output head")
        if isinstance(module, layers.Linear):
            self._check_parents(name)
        packed = {key: self._rounded(weight, is_transposed(module)) for key, weight in weights.items()}
        for key, weight in packed.items():
            delattr(module, key)
            setattr(module, key, weight)

    def _check_parents(self, name: str) -> None:
        path = name.split(".") if name else []
        for depth in range(len(path)):
            parent = self._model.get_submodule(".".join(path[:depth]))
            if path[-1] in _weights_read_by(type(parent)):  # type: ignore[arg-type]
                raise InputError(f"{type(parent).__name__} reads the weight itself")
            if depth == len(path) - 1 and path[-1] in _ROUTERS and hasattr(parent, "experts"):
                raise InputError("it is a router")

    def _rounded(self, weight: Tensor, is_transposed: bool) -> QuantizedWeight:
        if id(weight) in self._tied:
            raise InputError("its weight is tied to another")
        if type(weight) not in PLAIN or weight.is_meta:
            raise InputError("its weight is sharded, offloaded or not loaded")
        if weight.dtype not in HALF:
            raise InputError(f"it is {weight.dtype}; cast the model to bfloat16 or float16 first")
        weight = weight.mT if is_transposed else weight
        usual, *others = self._format.groups
        sizes = [usual, *sorted((size for size in others if size != WHOLE_ROW), reverse=True)]
        size = next((size for size in sizes if weight.shape[-1] % size == 0), sizes[-1])
        return quantize(weight, self._format.name, size)


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    if not isinstance(layer, layers.Experts):
        return ("weight",)
    from autogemm.integrations import experts  # not at the top: it imports transformers

    return experts.weight_names(layer)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its plain weights are (K, N)."""
    return isinstance(layer, layers.Transposed) or (
        isinstance(layer, layers.Experts) and bool(layer.is_transposed)
    )


@functools.cache
def _weights_read_by(kind: type) -> set[str]:
    """The children whose weight its methods use as a tensor, as in `x @ self.dt_proj.weight`."""
    found = set()
    methods = [each for base in kind.__mro__ if base is not nn.Module for each in vars(base).items()]
    for name, method in methods:
        if inspect.isfunction(method) and not any(word in name for word in ("init", "reset", "tie")):
            loads = [
                each.argval if each.opname in ("LOAD_ATTR", "LOAD_METHOD") else None
                for each in dis.get_instructions(inspect.unwrap(method))
            ]
            for child, attribute, after in zip(loads, loads[1:], loads[2:], strict=False):
                if child and attribute == "weight" and after not in _ALSO_OF_OURS:
                    found.add(child)
    return found


def adopt(module: Any) -> bool:
    """Makes a layer that another library has quantized one of ours. An error says why it cannot be."""
    own = {name: x for name, x in (*module._parameters.items(), *module._buffers.items()) if x is not None}
    if own.keys() >= {"qweight", "qzeros", "scales"}:
        convert = _gptq_or_awq
    elif hasattr(module, "quantization_scheme") and isinstance(module, nn.Linear):
        convert = _compressed_tensors
    elif type(own.get("weight")).__module__.startswith("torchao.") and type(module) is nn.Linear:
        convert = _torchao
    else:
        return False
    if any(x.is_meta for x in own.values()):
        raise InputError("its weight is offloaded or not loaded")
    weight = convert(module, own)
    if "bias" in own and own["bias"].dtype != weight.dtype:
        raise InputError(f"its bias is {own['bias'].dtype}; load the model in {weight.dtype}")
    for name in own.keys() - {"bias"}:
        delattr(module, name)
    for name in ("quantization_scheme", "quantization_status", "extra_repr", "weight"):
        vars(module).pop(name, None)
    if "_hf_hook" not in vars(module):
        vars(module).pop("forward", None)
    layers.become(module, layers.Linear, nn.Linear)
    module.weight, (module.out_features, module.in_features) = weight, weight.shape
    if not hasattr(module, "bias"):
        module.bias = None
    return True


def settle(model: nn.Module) -> None:
    """Drops the hook that would decompress a model at its first call, once it has nothing to do."""
    for owner in model.modules():
        if "ct_decompress_hook" in vars(owner) and not any(map(is_foreign, owner.modules())):
            vars(owner).pop("ct_decompress_hook").remove()


def is_foreign(module: nn.Module) -> bool:
    """Whether it still holds what another library has quantized."""
    tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    return (
        hasattr(module, "quantization_scheme")
        or hasattr(module, "qweight")
        or any(type(x) not in PLAIN or (x.element_size() == 1 and x.dtype != torch.bool) for x in tensors)
    )


def _torchao(module: Any, own: dict[str, Tensor]) -> QuantizedWeight:
    return QuantizedWeight.from_torchao(own["weight"])


def _compressed_tensors(module: Any, own: dict[str, Tensor]) -> QuantizedWeight:
    scheme = module.quantization_scheme
    if scheme.input_activations or scheme.output_activations:
        raise InputError("its scheme quantizes the activations too")
    if str(getattr(module.quantization_status, "value", None)) != "compressed":
        raise InputError("compressed-tensors has decompressed it; call accelerate before the first forward")
    if own["weight_scale"].dtype == torch.float32 and "weight_global_scale" not in own:
        raise InputError("it is torch.float32; load the model in bfloat16 or float16")
    return QuantizedWeight.from_compressed_tensors(own)


@torch.no_grad()
def _gptq_or_awq(module: Any, own: dict[str, Tensor]) -> QuantizedWeight:
    """Loaders shift zero points and repack words, and say so nowhere. So the layer itself is the judge."""
    for weight in _readings(own):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(_PROBED_ROWS, weight.k, generator=generator).to(weight.device, weight.dtype)
        ours = x.float() @ weight.dequantize().float().mT
        theirs = module.forward(x).float() - own.get("bias", 0)
        if theirs.shape == ours.shape and (ours - theirs).norm() <= _MOST_ERROR * theirs.norm():
            return weight
    raise InputError(f"{type(module).__name__} holds its weight in neither GPTQ's form nor AWQ's")


def _readings(own: dict[str, Tensor]) -> Iterator[QuantizedWeight]:
    words, zeros, scales = own["qweight"], own["qzeros"], own["scales"]
    if any(x.dim() != 2 or not x.numel() for x in (words, zeros, scales)):
        return
    if words.shape[1] != scales.shape[1]:
        yield QuantizedWeight.from_awq(words, zeros, scales)
        return
    bits = 32 * zeros.shape[1] // scales.shape[1]
    for version in ("gptq", "gptq_v2"):
        yield QuantizedWeight.from_gptq(
            words, zeros, scales, own.get("g_idx"), bits=bits, checkpoint_format=version
        )

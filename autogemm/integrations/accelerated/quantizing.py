"""Rounds the plain weights of a model's layers to a format."""

from collections import Counter
from collections.abc import Iterator

from torch import Tensor, nn

from autogemm.errors import InputError
from autogemm.integrations.accelerated.layers import Layer
from autogemm.ops import PackedTensor, quantize
from autogemm.ops.eligibility import PLAIN
from autogemm.ops.quantized import Encoded
from autogemm.ops.quantized.encoding import HALF
from autogemm.problem.formats import WHOLE_ROW, Packing

_ROUTERS = ("gate", "router")


class Quantizer:
    def __init__(self, model: nn.Module, usual: Packing) -> None:
        self._model, self._usual = model, usual
        holders = [x for module in model.modules() for x in module.parameters(recurse=False)]
        self._tied = {key for key, count in Counter(map(id, holders)).items() if count > 1}
        self._heads = {part for owner in model.modules() for head in _heads(owner) for part in head.modules()}

    def quantize(self, name: str, layer: Layer) -> None:
        """All of a layer's weights; or none, with an error that says why."""
        weights: dict[str, Tensor | None] = {key: layer._parameters.get(key) for key in layer.weight_names()}
        if held := [x.encoded.packing for x in weights.values() if isinstance(x, PackedTensor)]:
            if self._usual.activations not in ("", held[0].activations):
                raise InputError(f"its weight is already packed, as {held[0]}")
            return
        if layer in self._heads:
            raise InputError("it is the output head")
        parent, _, leaf = name.rpartition(".")
        if leaf in _ROUTERS and hasattr(self._model.get_submodule(parent), "experts"):
            raise InputError("it is a router")
        packed = {key: self._rounded(weight, layer.holds_transposes()) for key, weight in weights.items()}
        for key, encoded in packed.items():
            layer.set_packed(key, encoded)

    def _rounded(self, weight: Tensor | None, is_transposed: bool) -> Encoded:
        if weight is None:
            raise InputError("its weight is computed at each call, as a pruned or a normalized one is")
        if id(weight) in self._tied:
            raise InputError("its weight is tied to another")
        if type(weight) not in PLAIN or weight.is_meta:
            raise InputError("its weight is sharded, offloaded or not loaded")
        if weight.dtype not in HALF:
            raise InputError(f"it is {weight.dtype}; cast the model to bfloat16 or float16 first")
        weight = weight.mT if is_transposed else weight
        usual, *others = self._usual.format.groups
        sizes = [usual, *sorted((size for size in others if size != WHOLE_ROW), reverse=True)]
        size = next((size for size in sizes if weight.shape[-1] % size == 0), sizes[-1])
        return quantize(weight, self._usual.name, size, activations=self._usual.activations).packed.encoded


def _heads(owner: nn.Module) -> Iterator[nn.Module]:
    """What a model of transformers or timm has beyond its backbone. A task's head is often new."""
    kind = type(owner)
    for getter in ("get_output_embeddings", "get_classifier"):
        if hasattr(kind, getter) and isinstance(head := getattr(owner, getter)(), nn.Module):
            yield head
    backbone = owner._modules.get(getattr(kind, "base_model_prefix", ""))
    if backbone is not None:  # a tower or a decoder beside it is a model too
        others = (child for child in owner.children() if child is not None and child is not backbone)
        yield from (x for x in others if not any(isinstance(part, nn.ModuleList) for part in x.modules()))

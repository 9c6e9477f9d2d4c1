"""Chooses whose kernels a layer's quantized weights are packed for.

A weight is held once, so it goes to ours or to vLLM's, whichever are faster over the sizes that the engine
captures. It is read before vLLM repacks it, while its tensors still have the checkpoint's form.
"""

import contextlib
import copy
import statistics
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import OutOfMemoryError, Tensor, nn

from autogemm import patching, settings
from autogemm.device import Device
from autogemm.errors import InputError
from autogemm.integrations.vllm import rivals
from autogemm.log import warn_once
from autogemm.ops.quantized.encoding import Encoded
from autogemm.runtime import serving
from autogemm.runtime.dispatch import Gemm
from autogemm.tuning import awaited


class Repacking(ABC):
    """Stands for one layer's `process_weights_after_loading`.

    vLLM calls it again for each later load into the layer, whose graphs then stay as they are.
    """

    def __init__(self, layer: Any, name: str) -> None:
        self.theirs, self.name, self._is_decided = layer.quant_method, name, False
        self._twins: list[nn.Module] = []
        layer.quant_method = copy.copy(self.theirs)  # one method may serve several layers
        layer.quant_method.process_weights_after_loading = self

    @abstractmethod
    def read(self, layer: Any, given: dict[str, Tensor]) -> list[Encoded]:
        """Its weights, from its parameters as they were loaded."""

    @abstractmethod
    def compare(self, layer: Any, weights: list[Encoded], device: Device) -> rivals.Speedups:
        """Ours against vLLM's, on `twins`."""

    @abstractmethod
    def install(self, layer: Any, weights: list[Encoded]) -> None:
        """Under the names of vLLM's parameters, which it looks for. Its others stay, and are small."""

    @abstractmethod
    def rehearse(self, layer: Any, tokens: int) -> None:
        """Runs a layer that has become ours."""

    def __call__(self, layer: Any) -> None:
        is_decided, self._is_decided = self._is_decided, True
        weights = (self._read(layer) if is_ours(layer) else []) if is_decided else self.if_faster(layer)
        if not weights:
            type(self.theirs).process_weights_after_loading(layer.quant_method, layer)
            return
        packing = " and ".join(map(str, weights))
        if (before := vars(layer).setdefault("autogemm_packing", packing)) != packing:
            raise InputError(f"a layer that has {before} cannot load {packing}; start vLLM on these weights")
        self.install(layer, weights)

    def twins(self, layer: Any, weights: list[Encoded]) -> tuple[Any, Any]:
        """Copies of the layer, one packed for our kernels and one for vLLM's."""
        ours, theirs = _twin(layer, layer.quant_method), _twin(layer, self.theirs)
        self._twins += ours, theirs
        self.install(ours, weights)
        theirs._parameters = {name: x if x is None else _clone(x) for name, x in theirs._parameters.items()}
        theirs.quant_method.process_weights_after_loading(theirs)
        return ours, theirs

    def _read(self, layer: Any) -> list[Encoded]:
        return self.read(layer, {name: each.data for name, each in layer.named_parameters(recurse=False)})

    def if_faster(self, layer: Any) -> list[Encoded]:
        if not (device := rivals.device_for(max(layer.parameters(), key=Tensor.numel))):
            return []
        try:
            weights = self._read(layer)
        except (InputError, LookupError, AttributeError, OutOfMemoryError) as error:
            warn_once(f"vLLM keeps some layers of {self.name}: {error}")
            return []
        speedups = self.compare(layer, weights, device).raced.values()
        while self._twins:  # a kernel may hold its layer, and the collector would come too late
            vars(self._twins.pop()).clear()
        return weights if speedups and statistics.geometric_mean(speedups) > rivals.MARGIN else []


@contextlib.contextmanager
def racing(model: nn.Module) -> Iterator[None]:
    """For as long as vLLM processes the weights. Under batch invariance no layer is raced."""
    assert serving.server
    with patching.attribute(serving.server, "is_sampling", True):
        if not serving.server.is_invariant:
            _tune_for_races(model, serving.server)
        yield
    Gemm.forget_routes()  # so that each later call sees what its table lacks


def _tune_for_races(model: nn.Module, server: serving.Server) -> None:
    """Asks for all sorts of layer at once, so that their kernels build together, and only near each race."""
    with server.listening() as heard:
        for _, layer in one_of_each_sort(model):
            if offer := offer_of(layer):
                offer.if_faster(layer)
    for device in {each.device for each in heard}:
        octaves = [x if x.exact else replace(x, first=x.last // 2 + 1) for x, _ in heard]
        server.is_tuned &= awaited.tune_missing(octaves, device, settings.budget())


def offer_of(layer: Any) -> Repacking | None:
    process = getattr(getattr(layer, "quant_method", None), "process_weights_after_loading", None)
    return process if isinstance(process, Repacking) else None


def one_of_each_sort(model: nn.Module) -> Iterable[tuple[str, Any]]:
    """Layers with their names."""
    first: dict[object, tuple[str, Any]] = {}
    for name, layer in model.named_modules():
        tensors = tuple((x.shape, x.dtype) for x in layer.parameters(recurse=False))
        first.setdefault((type(layer), type(getattr(layer, "quant_method", None)), tensors), (name, layer))
    return first.values()


def taken(model: nn.Module) -> list[str]:
    """The layers that have our packing, each with what a graph assumes of it."""
    return [f"{name} {x.autogemm_packing}" for name, x in model.named_modules() if is_ours(x)]


def forbid_direct_reloads(model: nn.Module) -> None:
    """After 0.26, vLLM loads other weights straight into a layer's memory, if it has recorded its layout.

    Our packing has other sizes. Without that record, vLLM loads a layer aside and copies what we make of it.
    """
    if taken(model):
        vars(model).pop("_ckpt_param_names", None)


def register(layer: nn.Module, tensors: dict[str, Tensor | None]) -> None:
    """As parameters, which vLLM offloads, and refills in place when it loads other weights."""
    for name, x in tensors.items():
        layer.register_parameter(name, None if x is None else nn.Parameter(x, requires_grad=False))


def is_ours(layer: nn.Module) -> bool:
    return hasattr(layer, "autogemm_packing")


def _twin(layer: Any, method: Any) -> Any:
    """With its own copy of all that vLLM's kernels note as they repack it."""
    twin = copy.copy(layer)
    for name in ("_parameters", "_buffers", "_modules"):
        vars(twin)[name] = dict(vars(layer)[name])
    twin.quant_method = _with_own_kernel(method)
    if hasattr(layer, "scheme"):
        twin.scheme = _with_own_kernel(layer.scheme)
    if hasattr(layer, "moe_config"):  # in which some kernels pad the sizes
        twin.moe_config = twin.quant_method.moe = copy.copy(layer.moe_config)
    return twin


def _with_own_kernel(holder: Any) -> Any:
    holder = copy.copy(holder)
    vars(holder).update({name: copy.copy(x) for name, x in vars(holder).items() if name.endswith("kernel")})
    return holder


def _clone(parameter: Tensor) -> Tensor:
    clone = Tensor._make_subclass(type(parameter), parameter.data.clone(), False)
    vars(clone).update(vars(parameter))
    return clone

"""QuantizedWeight: a module that holds a packed weight, for a model's own code."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.compiler import is_compiling

from autogemm.errors import InputError
from autogemm.ops import checks
from autogemm.ops.quantized import checkpoints, encoding, stored
from autogemm.ops.quantized.encoding import HALF, Encoded
from autogemm.ops.quantized.tensor import PackedTensor
from autogemm.problem.formats import Packing
from autogemm.runtime.host import any_autocast

P = ParamSpec("P")


def quantize(
    weight: Tensor,
    format: str,
    group_size: int | None = None,
    *,
    zero_points: bool = False,
    activations: str | None = None,
) -> QuantizedWeight:
    """Rounds a weight of (N, K) or (groups, N, K) to the nearest values of a format.

    format:      "int4", "int8", "e4m3", "mxfp4" or "nvfp4".
    group_size:  how many weights along K share a scale; -1 for a whole row. Each format has its usual one.
    activations: "e4m3" for int4 and e4m3 weights, or "int8" for int4 and int8. Each call then rounds its rows
                 to that format, and multiplies in 8 bits. It still takes and gives 16 bits.
    """
    packing = Packing.of(format, group_size, zero_points, activations)
    plain = weight.dequantize() if isinstance(weight, PackedTensor) else weight
    return QuantizedWeight(encoding.rounded(plain, packing))


def _constructor(read: Callable[P, Encoded]) -> staticmethod[P, QuantizedWeight]:
    """A method with the arguments and the docstring of `read`."""

    @functools.wraps(read, assigned=("__doc__",))
    def construct(*args: P.args, **kwargs: P.kwargs) -> QuantizedWeight:
        return QuantizedWeight(read(*args, **kwargs))

    return staticmethod(construct)


def _of_packed(name: str) -> Any:
    return property(lambda weight: getattr(weight.packed, name))


class QuantizedWeight(torch.nn.Module):
    """A weight for `linear`, `gated_linear`, `grouped_mm` and `experts`, packed as their kernels read it.

    It is a module, so it moves and is saved with the module that holds it. Its `dtype` is that of the
    activations. `quantize`, `pack` and the `from_` methods make one.
    """

    packed: PackedTensor
    format, group_size, activations = map(_of_packed, ("format", "group_size", "activations"))
    shape, dtype, device = _of_packed("shape"), _of_packed("dtype"), _of_packed("device")

    def __init__(self, encoded: Encoded) -> None:
        super().__init__()
        self.register_buffer("packed", PackedTensor.of(encoded))

    pack = _constructor(encoding.exact)
    from_gptq = _constructor(checkpoints.gptq)
    from_awq = _constructor(checkpoints.awq)
    from_compressed_tensors = _constructor(checkpoints.compressed_tensors)
    from_torchao = _constructor(checkpoints.torchao)
    from_state_dict = _constructor(stored.read)

    def dequantize(self) -> Tensor:
        """The plain weight that it stands for."""
        return self.packed.dequantize()

    def extra_repr(self) -> str:
        return f"{'×'.join(map(str, self.shape))}, {self.packed.encoded.packing}, {self.dtype}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> QuantizedWeight:
        """A cast to a dtype that kernels lack leaves it as it is."""
        encoded, wanted = self.packed.encoded, fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        encoded = encoding.converted(encoded, wanted) if wanted in HALF else encoded
        self.packed = PackedTensor.of(encoded.map(lambda part: fn(stored.as_integers(part)).view(part.dtype)))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """As plain tensors. Who asks for the variables themselves, as torch.export does, gets the buffer."""
        destination.update(
            {f"{prefix}packed": self.packed} if keep_vars else stored.write(self.packed.encoded, prefix)
        )

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        key = f"{prefix}packed"
        if key not in state and f"{prefix}header" not in state:
            rest[2].append(f"{prefix}header")
            return
        new = state[key] if key in state else PackedTensor.of(stored.read(state, prefix))
        super()._load_from_state_dict({key: new}, prefix, *rest)

    def __getstate__(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizedWeight.__init__(self, stored.read(state))


Weight = Tensor | QuantizedWeight


def refuse_torchscript() -> None:
    """Its writer reads a tensor's own memory. A packed weight has none, and would be saved as zeros."""
    if not is_compiling() and torch._C._is_tracing():
        raise InputError("TorchScript cannot hold a packed weight; use torch.export")


def as_tensor(x: Any, name: str, weight: Weight) -> Any:
    """The tensor that a QuantizedWeight holds, which is checked against `x`; or any other weight as it is."""
    if isinstance(weight, QuantizedWeight | PackedTensor):
        refuse_torchscript()
    if not isinstance(weight, QuantizedWeight):
        return weight
    checks.tensors(x=x)
    if x.dtype != (packed := weight.packed).dtype and not any_autocast():
        raise InputError(
            f"x is {x.dtype}, but {name} is packed for {weight.dtype}; cast x, or call .to() on {name}"
        )
    return packed


QuantizedWeight.__module__ = "autogemm"  # as a pickle names it, wherever it comes to live
torch.serialization.add_safe_globals([QuantizedWeight])

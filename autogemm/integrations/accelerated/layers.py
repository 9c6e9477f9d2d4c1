"""What a model's modules become.

Each changes its class to a subclass of the same name. So it keeps its parameters, hooks and place, and
whatever finds it by its class or its name still does.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as every_module

from autogemm import settings
from autogemm.integrations import activations, direct
from autogemm.ops import QuantizedWeight, gated_linear, linear
from autogemm.ops.routing import PLAIN, is_ours, needs_grad
from autogemm.runtime.host import any_autocast

PLAN = "_autogemm_plan"  # a Gated module's attribute

_DIRECT = direct.Calls(tunes=True)


class Plan(NamedTuple):
    """The names of a gated MLP's children. Where gate and up are one layer, they are its halves."""

    gate: str
    up: str
    down: str
    activation: str
    activator: str | None  # the child that applies the activation, if one does


class Mixin(nn.Module):
    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot find a derived class by its name."""
        return _new, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


class Linear(Mixin):
    weight: Tensor | QuantizedWeight
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.operands()
        if is_compiling():
            return self._traced(input, weight, bias)
        y = _DIRECT.linear(input, weight, bias)
        if y is not None:
            return y
        if isinstance(weight, QuantizedWeight) or _is_for_function(input, weight):
            return linear(input, weight, bias)
        return self._as_before(input)

    def operands(self) -> tuple[Any, Tensor | None]:
        """The weight as (N, K), and the bias. A module's own attribute look-up costs a microsecond."""
        own = self._parameters
        weight: Any = own.get("weight")
        if weight is None:
            weight = self._modules.get("weight") or self.weight
        return weight, own["bias"] if "bias" in own else self.bias  # noqa: SIM401

    def describe(self) -> str:
        return _described("linear layer", self.weight)

    def _traced(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if isinstance(weight, QuantizedWeight):
            return linear(x, weight, bias)
        if _is_exporting() and not hasattr(type(weight), "__tensor_flatten__"):
            y: Tensor = torch.ops.autogemm.linear(x, weight, bias)
            return y
        return self._as_before(x)

    def _as_before(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x)
        return y


class Transposed(Linear):
    """transformers' Conv1D, whose weight is (K, N)."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def operands(self) -> tuple[Any, Tensor | None]:
        weight, bias = super().operands()
        return weight if isinstance(weight, QuantizedWeight) else weight.mT, bias


class Gated(Mixin):
    """One launch stands for the gate, the up and their product, unless something could tell."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (_is_exporting() or not is_compiling()):
            plan: Plan = getattr(self, PLAN)
            children: dict[str, Any] = self._modules
            hidden = _gate(args[0], plan, children)
            if hidden is not None:
                return children[plan.down](hidden)
        return super().forward(*args, **kwargs)


class Experts(Mixin):
    """transformers' experts, whichever implementation their config names."""

    down_proj: Tensor | QuantizedWeight

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        from autogemm.integrations import experts  # not at the top: it imports transformers

        return experts.forward(self, *args, **kwargs)

    def describe(self) -> str:
        return _described("experts", self.down_proj)


def become(module: nn.Module, mixin: type, base: type | None = None) -> None:
    if not isinstance(module, mixin):
        own: type = type(module)
        module.__class__ = _derived(mixin, base or own)
        if "_old_forward" in vars(module):  # what the hooks of a `device_map` call
            vars(module)["_old_forward"] = type(module).forward.__get__(module)


def has_replaced_forward(module: nn.Module) -> bool:
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


@functools.cache
def _derived(mixin: type, base: type) -> type[nn.Module]:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__})


def _new(mixin: type, base: type) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_derived(mixin, base))


def _is_exporting() -> bool:
    """torch 2.11's Dynamo takes `torch.compiler.is_exporting()` for true in any compile."""
    return torch.compiler._is_exporting_flag


def _described(kind: str, weight: Tensor | QuantizedWeight) -> str:
    return f"{kind}, {weight.format}" if isinstance(weight, QuantizedWeight) else kind


def _is_for_function(x: Tensor, weight: Tensor) -> bool:
    """Not so for inference on fp32 weights under autocast, whose casts torch keeps from token to token."""
    if not is_ours((x, weight)):
        return False
    is_recast = any_autocast() and weight.dtype is torch.float32 and not needs_grad((x, weight))
    return not is_recast or settings.batch_invariant()


def _gate(x: Tensor, plan: Plan, children: dict[str, Any]) -> Tensor | None:
    gate, up = children[plan.gate], children[plan.up]
    if not (isinstance(gate, Linear) and isinstance(up, Linear)) or _is_watched(gate) or _is_watched(up):
        return None
    if plan.activator:
        activator = children[plan.activator]
        if _is_watched(activator) or activations.name_of(activator) != plan.activation:
            return None
    (of_gate, bias), (of_up, other_bias) = gate.operands(), up.operands()
    is_packed = isinstance(of_gate, QuantizedWeight)
    if bias is not None or other_bias is not None or is_packed != isinstance(of_up, QuantizedWeight):
        return None
    if gate is up:
        if is_packed or (type(of_gate) not in PLAIN and not is_compiling()):
            return None
        of_gate, of_up = of_gate.chunk(2)
    if not is_compiling():
        return _DIRECT.gated_linear(x, of_gate, of_up, plan.activation)
    if is_packed:
        return gated_linear(x, of_gate, of_up, activation=plan.activation)
    y: Tensor = torch.ops.autogemm.gated_linear(x, of_gate, of_up, activation=plan.activation)
    return y


def _is_watched(module: nn.Module) -> bool:
    """Whether a call of it does more than run its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
    )

"""What a model's modules become.

Each changes its class to a subclass of the same name. So it keeps its parameters, hooks and place, and
whatever finds it by its class or its name still does. Pickled models name these classes.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.nn.modules import module as every_module

from autogemm import settings
from autogemm.cache import migrations
from autogemm.integrations import activations
from autogemm.integrations.accelerated import gating
from autogemm.integrations.accelerated.gating import Plan
from autogemm.ops import PackedTensor, checks, dense
from autogemm.ops.eligibility import PLAIN, is_ours
from autogemm.ops.operator import call_eagerly, is_training, known_linear
from autogemm.ops.quantized import Encoded, SavedTensor, stored
from autogemm.ops.quantized.weight import refuse_torchscript
from autogemm.runtime.host import any_autocast, in_a_layer, needs_grad

T = TypeVar("T")

PLAN = "_autogemm_plan"  # a Gated module's attribute


class Mixin(nn.Module):
    _their_forward: Any  # the forward that the module's own class had when it became this one

    def __reduce_ex__(self, protocol: Any) -> Any:
        """pickle cannot find a derived class by its name."""
        return _new, type(self).__bases__, self.__getstate__()  # type: ignore[no-untyped-call]


class Layer(Mixin):
    """A module with weights that may be packed."""

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def holds_transposes(self) -> bool:
        """Whether its weights are (K, N)."""
        return False

    def set_packed(self, name: str, encoded: Encoded) -> None:
        self._parameters[name] = PackedTensor(PackedTensor.of(encoded, self.holds_transposes()))

    def describe(self) -> str:
        weight = getattr(self, self.weight_names()[-1])
        kind = "experts" if isinstance(self, Experts) else "linear layer"
        if not isinstance(weight, PackedTensor):
            return kind
        return f"{kind}, {weight.format}" + f" by {weight.activations}" * bool(weight.activations)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name, weight in migrations.packed_children(self._modules, self.weight_names()):
            self.set_packed(name, weight.packed.encoded)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """torch moves a packed weight by a swap, which it refuses while a graph or a view holds it."""
        for name, weight in self._parameters.items():
            if isinstance(weight, PackedTensor) and weight._use_count() > 1 and not weight.requires_grad:
                self._parameters[name] = PackedTensor(weight)
        return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        for name, _ in self.named_parameters():  # a parametrization moves a weight into a child
            value = state.get(key := kwargs.get("prefix", "") + name)
            if isinstance(value, PackedTensor) and not isinstance(value, nn.Parameter):
                state[key] = SavedTensor.like(value)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
        """It takes what `packed_state_dict` gives too, and rounds plain values for a packed weight."""
        for name, own in self.named_parameters():
            value: Any = state.get(key := prefix + name)
            if f"{key}.header" in state:
                state[key] = PackedTensor.of(stored.read(state, f"{key}."), self.holds_transposes())
                for part in stored.PARTS:
                    state.pop(f"{key}.{part}", None)
            elif isinstance(value, PackedTensor):  # it may be assigned
                state[key] = PackedTensor.like(value)
            elif isinstance(own, PackedTensor) and type(value) in PLAIN and value.shape == own.shape:
                is_assigned = metadata.get("assign_to_params_buffers")
                state[key] = value if is_assigned else own.nearest(value.detach())
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class Linear(Layer):
    weight: Tensor
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.operands()
        is_transposed, y = self.holds_transposes(), None
        gemm, tensors = (
            (dense.BARE, (input, weight)) if bias is None else (dense.BIASED, (input, weight, bias))
        )
        if not is_transposed and (y := known_linear(gemm, tensors)) is not None:
            return y
        if isinstance(weight, PackedTensor):
            refuse_torchscript()
            if is_ours((input,) if bias is None else (input, bias)):
                y = at_once(dense.packed_linear, input, weight, bias, None, None, is_transposed)
            input = input.contiguous() if y is None else input  # or torch multiplies by copies of the weight
        elif is_ours((input, weight) if bias is None else (input, weight, bias)):
            if _is_for_kernels(input, weight):
                weight = weight.mT if is_transposed else weight
                y = at_once(dense.linear_by, call_eagerly, input, weight, bias, None, None)
        elif _is_exporting() and not hasattr(type(weight), "__tensor_flatten__"):
            y = torch.ops.autogemm.linear(input, weight.mT if is_transposed else weight, bias)
        return super().forward(input) if y is None else y

    def operands(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias. A module's own attribute look-up costs a microsecond."""
        own: dict[str, Any] = self._parameters
        return own["weight"] if "weight" in own else self.weight, own["bias"] if "bias" in own else self.bias  # noqa: SIM401


class Transposed(Linear):
    """transformers' Conv1D."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def holds_transposes(self) -> bool:
        return True


class Experts(Layer):
    """transformers' experts, whichever implementation their config names."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        from autogemm.integrations import experts  # not at the top: it imports transformers

        forward = functools.partial(experts.forward, self, *args, **kwargs)
        return forward() if is_compiling() else at_once(forward)

    def weight_names(self) -> tuple[str, ...]:
        from autogemm.integrations import experts

        return experts.weight_names(self)

    def holds_transposes(self) -> bool:
        return bool(self.is_transposed)


class Gated(Mixin):
    """One launch stands for the gate, the up and their product, unless something could tell."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and (_is_exporting() or not is_compiling()):
            plan: Plan | None = getattr(self, PLAN)
            children: dict[str, Any] = self._modules
            is_unchanged = is_compiling() or super().forward.__func__ is type(self)._their_forward  # type: ignore[attr-defined]
            hidden = _gate(args[0], plan, children) if plan and is_unchanged else None
            if plan and hidden is not None:
                return children[plan.down](hidden)
        return super().forward(*args, **kwargs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Its class may have another forward by now."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        vars(self)[PLAN] = gating.find(self, type(self).__bases__[1], Linear)


def become(module: nn.Module, mixin: type, base: type | None = None) -> None:
    if not isinstance(module, mixin):
        own: type = type(module)
        module.__class__ = _derived(mixin, base or own)
        if "_old_forward" in vars(module):  # what the hooks of a `device_map` call
            vars(module)["_old_forward"] = type(module).forward.__get__(module)


def forward_name(module: nn.Module) -> str:
    """The full name of its class's forward. A scripted module's has none, nor has a `partial`."""
    forward = getattr(type(module), "forward", None)
    return ".".join(getattr(forward, name, "") for name in ("__module__", "__qualname__"))


def has_replaced_forward(module: nn.Module) -> bool:
    own = vars(module)
    forward = own.get("_old_forward" if "_hf_hook" in own else "forward")
    usual = getattr(type(module), "forward", ())
    return forward is not None and getattr(forward, "__func__", None) is not usual


def _derived(mixin: type, base: Any) -> type[nn.Module]:
    return _subclass(mixin, base, base.forward)


@functools.cache
def _subclass(mixin: type, base: type, forward: object) -> type[nn.Module]:
    return type(base.__name__, (mixin, base), {"__module__": base.__module__, "_their_forward": forward})


def _new(mixin: type, base: type) -> nn.Module:
    """Pickled models name this function."""
    return object.__new__(_derived(mixin, base))


def at_once(function: Callable[..., T], *args: Any) -> T:
    """Calls one of our functions, whose first call then does not wait for the tuner."""
    token = in_a_layer.set(True)
    try:
        return function(*args)
    finally:
        in_a_layer.reset(token)


def _is_exporting() -> bool:
    """torch 2.11's Dynamo takes `torch.compiler.is_exporting()` for true in any compile."""
    return torch.compiler._is_exporting_flag


def _is_for_kernels(x: Tensor, weight: Tensor) -> bool:
    """Inference on fp32 weights under autocast is left to torch, which keeps their casts for later."""
    if x.dtype not in checks.FLOATS or weight.dim() != 2:
        return False
    is_recast = any_autocast() and weight.dtype is torch.float32 and not is_training((x, weight))
    return not is_recast or bool(settings.batch_invariant())


def _gate(x: Tensor, plan: Plan, children: dict[str, Any]) -> Tensor | None:
    gate, up = children[plan.gate], children[plan.up]
    if not (_is_bare(gate) and _is_bare(up)):
        return None
    if plan.activator:
        activator = children[plan.activator]
        if is_watched(activator) or activations.name_of(activator) != plan.activation:
            return None
    of_gate, of_up = gate.operands()[0], up.operands()[0]
    is_packed = isinstance(of_gate, PackedTensor)
    if is_packed != isinstance(of_up, PackedTensor) or (is_packed and (gate is up or is_compiling())):
        return None
    if is_compiling():
        halves = of_gate.chunk(2) if gate is up else (of_gate, of_up)
        y: Tensor = torch.ops.autogemm.gated_linear(x, *halves, activation=plan.activation)
        return y
    if not (is_packed or gate is up or torch.is_grad_enabled() or any_autocast()):
        known = known_linear(dense.gated_gemm(plan.activation, None), (x, of_gate, of_up))
        if known is not None:
            return known
    if not is_ours((x,) if is_packed else (x, of_gate, of_up)) or any_autocast():
        return None
    if is_training((x,)) or needs_grad((of_gate, of_up)):
        return None
    halves = of_gate.chunk(2) if gate is up else (of_gate, of_up)
    return at_once(lambda: dense.gated_linear(x, *halves, activation=plan.activation))


def _is_bare(layer: nn.Module) -> bool:
    """Whether a call of it is one of our GEMMs by an (N, K) weight, and nothing else."""
    is_linear = isinstance(layer, Linear) and not layer.holds_transposes() and not is_watched(layer)
    return is_linear and layer.operands()[1] is None  # type: ignore[operator]


def is_watched(module: nn.Module) -> bool:
    """Whether a call of it does more than run its class's forward."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )

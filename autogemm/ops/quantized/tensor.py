"""PackedTensor: a quantized weight that acts as the parameter that it replaced.

It has that parameter's shape, orientation and dtype. A product with it runs on our kernels, and it stays
packed when it is moved, cast, cloned or transposed. Every other operation reads its plain values, and one
that would change them is refused. So other libraries need know nothing of it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils import _pytree as pytree

from autogemm.errors import InputError
from autogemm.ops.gemms import gemm_of
from autogemm.ops.operator import call
from autogemm.ops.quantized import checkpoints, eight_bit, encoding, stored
from autogemm.ops.quantized.encoding import HALF, Encoded
from autogemm.problem.formats import Packing

aten = torch.ops.aten

_FROZEN = (
    "a packed weight cannot be trained, merged into or changed in place, since rounding would lose most of "
    "a small change; unpack it first, by `weight.data = weight.dequantize()`, or quantize afterwards; "
    "load_state_dict rounds whole new values into it, and under DDP each rank must load the same ones"
)
_OWN_ATTRIBUTES = ("words", "row_scales", "order", "_facts", "_is_param")


class _Computed(Tensor):
    """A tensor with no memory of its own, whose values `dequantize` gives."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _is_saved = False  # it is a state_dict's entry, or a view of one

    @classmethod
    def _shaped(cls, shape: Sequence[int], dtype: torch.dtype, like: Tensor, **more: Any) -> Self:
        made: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=like.device, **more)
        return made

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Itself where a plain tensor would be, lest a write go to a copy. Otherwise, the plain values.

        Whoever writes a state_dict's bytes to a file asks for this first, and so gets the plain values.
        """
        is_itself = not self._is_saved and self.is_contiguous(memory_format=memory_format)
        return self if is_itself else self.plain().contiguous(memory_format=memory_format)

    def plain(self) -> Tensor:
        """`dequantize`, with a gradient where it needs one."""
        return self + 0 if self.requires_grad else self.dequantize()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.dequantize().numpy(force=force)
        values.flags.writeable = False
        return values

    def tolist(self) -> list[Any]:
        return self.dequantize().tolist()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        # In inference mode, composite operations come whole.
        result = _RULES.get(func, func.decompose)(*args, **kwargs)
        return _on_plain_values(func, args, kwargs) if result is NotImplemented else result


class PackedTensor(_Computed):
    """What `accelerate` puts in the place of a weight. It has `format`, `group_size` and `dequantize()`."""

    words: Tensor
    row_scales: Tensor
    order: Tensor | None
    _facts: tuple[Packing, torch.dtype, bool]  # the dtype that it is packed for, and whether it is (K, N)

    def __new__(cls, data: Tensor | Mapping[str, Any], requires_grad: bool = False) -> Any:
        """Makes a parameter, since that is what other libraries ask of a parameter's class. Or unpickles."""
        if isinstance(data, Tensor):
            return nn.Parameter(PackedTensor.like(data), requires_grad)
        kind = SavedTensor if data["is_saved"] else PackedTensor
        made = kind.of(stored.read(data), data["is_transposed"], data["dtype"])
        return nn.Parameter(made, requires_grad) if data["is_parameter"] else made

    @classmethod
    def of(
        cls, encoded: Encoded, is_transposed: bool = False, dtype: Any = None, strides: Any = None
    ) -> Self:
        """With a `dtype` that kernels lack, it stays packed and torch multiplies by its plain values.

        `strides` are those of the plain tensor that it stands for, which by default is contiguous.
        """
        *leading, n = encoded.rows
        shape = (*leading, encoded.k, n) if is_transposed else (*leading, n, encoded.k)
        made = cls._shaped(shape, dtype or encoded.dtype, encoded.words, strides=strides)
        made.words, made.row_scales, made.order = encoded.words, encoded.row_scales, encoded.order
        made._facts = encoded.packing, encoded.dtype, is_transposed
        return made

    @classmethod
    def like(cls, tensor: Tensor) -> Tensor:
        """A packed one as this class, in the same memory; any other as it is."""
        if not isinstance(tensor, PackedTensor):
            return tensor
        return cls.of(tensor.encoded, tensor.is_transposed, tensor.dtype, tensor.stride())

    @property
    def encoded(self) -> Encoded:
        packing, dtype, is_transposed = self._facts
        return Encoded(
            self.words, self.row_scales, packing, self.shape[-1 - is_transposed], dtype, self.order
        )

    @property
    def is_transposed(self) -> bool:
        return self._facts[2]

    @property
    def format(self) -> str:
        return self._facts[0].name

    @property
    def group_size(self) -> int:
        return self._facts[0].group_size

    @property
    def activations(self) -> str | None:
        """The format that a call rounds its rows to, if any."""
        return self._facts[0].activations or None

    def dequantize(self) -> Tensor:
        """The plain weight that it stands for."""
        plain = self.encoded.dequantize(self.dtype)
        plain = plain.mT if self.is_transposed else plain
        return plain.contiguous() if self.stride(-1) == 1 else plain

    def nearest(self, values: Tensor) -> PackedTensor:
        """Plain values rounded to its format; or itself, if they are its own, as a second rounding loses."""
        values, old = values.to(self.device, self.dtype).expand(self.shape), self.encoded
        if self.is_meta or _are_alike(values, self.dequantize()):
            return self
        columns = old.gathered(values.mT if self.is_transposed else values)
        new = encoding.rounded(columns.to(old.dtype), old.packing)._replace(order=old.order)
        return PackedTensor.of(new, self.is_transposed, self.dtype)

    def share_memory_(self) -> Self:
        self.encoded.map(Tensor.share_memory_)
        return self

    def for_kernels(self, x: Tensor, is_transposed: bool = False) -> Encoded | None:
        """Its parts, if a kernel can multiply `x` by it as an (N, K) weight; or as a (K, N) one."""
        encoded = self.encoded
        is_alike = x.dtype is self.dtype is encoded.dtype and x.device == self.device
        fits = x.shape[-1:] == (encoded.k,) and self.is_transposed == is_transposed
        is_trained = self.requires_grad and torch.is_grad_enabled()
        return encoded if is_alike and fits and not is_trained else None

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        """Takes on other values whole. Plain ones make it a plain parameter."""
        new = new.dequantize() if isinstance(new, _ReadOnly) else PackedTensor.like(new)
        new = nn.Parameter(new, self.requires_grad) if isinstance(self, nn.Parameter) else new.detach()
        vars(new).update({name: x for name, x in vars(self).items() if name not in _OWN_ATTRIBUTES})
        torch.utils.swap_tensors(self, new)

    def __repr__(self) -> str:  # type: ignore[override]
        return (
            f"PackedTensor({'×'.join(map(str, self.shape))}, {self._facts[0]}, {self.dtype}, {self.device})"
        )

    def __reduce_ex__(self, protocol: Any) -> Any:
        facts = {"is_transposed": self.is_transposed, "dtype": self.dtype, "is_saved": self._is_saved}
        # torch 2.11 knows a compiled graph by this pickle less its tensors' values, and so misses the header.
        facts["packing"] = f"{self._facts[0]} for {self._facts[1]}"
        state = stored.write(self.encoded) | facts | {"is_parameter": isinstance(self, nn.Parameter)}
        return PackedTensor, (state, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = ["words", "row_scales", "order"][: 2 + (self.order is not None)]
        return names, (*self._facts, self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], facts: Any, shape: Any, strides: Any) -> Tensor:
        packing, packed_for, is_transposed, dtype = facts
        k = shape[-1 - is_transposed]
        encoded = Encoded(inner["words"], inner["row_scales"], packing, k, packed_for, inner.get("order"))
        return PackedTensor.of(encoded, is_transposed, dtype, strides)


class SavedTensor(PackedTensor):
    """A packed weight in a state_dict. It tells the writers of checkpoints what they have to do."""

    _is_saved = True

    def is_contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
        """It has no bytes to write, until they ask for `contiguous()`."""
        return False

    def untyped_storage(self) -> torch.UntypedStorage:
        """That of its words, by which they find the tensors that are shared."""
        return self.words.untyped_storage()


class _ReadOnly(_Computed):
    """A view of a packed weight. It holds a copy of the values, so it refuses a write."""

    values_: Tensor

    def __new__(cls, values: Tensor, is_saved: bool = False) -> Self:
        made = cls._shaped(values.shape, values.dtype, values, strides=values.stride())
        made.values_, made._is_saved = values, is_saved
        return made

    def dequantize(self) -> Tensor:
        return self.values_

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_.__reduce_ex__(protocol)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *_: Any) -> _ReadOnly:
        return _ReadOnly(inner["values_"])


def _on_plain_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an operation that has no rule. It may write to a packed weight only what is there already."""
    if func._schema.is_mutable and func.__name__.startswith("_foreach_") and len(args[0]) > 1:
        for index in range(len(args[0])):  # one by one, lest a whole model be unpacked at once
            func(*([x[index]] if isinstance(x, list) else x for x in args), **kwargs)
        return None
    given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(x.name) for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
    is_collective = func.namespace == "c10d" and func._opname.endswith("_")  # its schema hides the write
    targets = [
        x for x in pytree.tree_leaves(args[0] if is_collective else written) if isinstance(x, _Computed)
    ]
    copies = {id(x): x.dequantize().clone() for x in targets}
    args, kwargs = pytree.tree_map_only(
        _Computed, lambda x: copies[id(x)] if id(x) in copies else x.dequantize(), (args, kwargs)
    )
    result = func(*args, **kwargs)
    if is_collective and targets and (work := pytree.tree_leaves(result)[-1]) is not None:
        torch.distributed.Work.unbox(work).wait()
    if not all(_are_alike(copies[id(x)], x.dequantize(), units=0) for x in targets):
        raise InputError(_FROZEN)
    if func.is_view:
        base = given["self"]
        return pytree.tree_map_only(Tensor, lambda x: _view_of(base, _ReadOnly, x, base._is_saved), result)
    return next((x for x in targets if copies[id(x)] is result), result)


def _are_alike(new: Tensor, old: Tensor, units: int = 1) -> bool:
    """Whether they differ by at most so many units in the last place. An average of equals may, by one."""
    if new.is_meta or is_fake(new):
        return new.is_meta
    return new.shape == old.shape and torch.allclose(
        new, old, rtol=units * torch.finfo(old.dtype).eps, atol=0
    )


def _view_of(base: Tensor, make: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A view is an inference tensor only if its base is."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return make(*arguments)
    with torch.inference_mode(base.is_inference()):
        return make(*arguments)


def _permute(x: _Computed, dims: Sequence[int] = ()) -> Any:
    """It stays packed while no dimensions change places but the last two. With no `dims`, none do."""
    same = list(range(x.dim()))
    order = [dim % x.dim() for dim in dims] or same
    if not isinstance(x, PackedTensor) or order[:-2] != same[:-2]:
        return NotImplemented
    strides = [x.stride(dim) for dim in order]
    return _view_of(x, x.of, x.encoded, x.is_transposed != (order != same), x.dtype, strides)


def _transpose(x: _Computed, first: int = 0, second: int = -1) -> Any:
    dims = list(range(x.dim())) or [0]
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(x, dims) if isinstance(x, PackedTensor) else NotImplemented


def _to_copy(x: _Computed, dtype: torch.dtype | None = None, device: Any = None, **rest: Any) -> Any:
    dtype = dtype or x.dtype
    if not isinstance(x, PackedTensor) or dtype not in (*HALF, torch.float32, torch.float64):
        return NotImplemented
    encoded = encoding.converted(x.encoded, dtype) if dtype in HALF else x.encoded
    copy = encoded.map(lambda part: part.to(device, non_blocking=rest.get("non_blocking", False), copy=True))
    strides = None if rest.get("memory_format") == torch.contiguous_format else x.stride()
    return x.of(copy, x.is_transposed, dtype, strides)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Writes into the memory that it has, which a captured graph may be reading.

    It refuses plain values that rounding would change, since this is also how PEFT merges an adapter.
    """
    if not isinstance(target, PackedTensor):
        return NotImplemented
    if target.is_meta:
        return target
    old = target.encoded
    if type(source).__module__.startswith("torchao.") and not target.is_transposed:
        source = PackedTensor.of(checkpoints.torchao(source))
    layout = target.shape, target.is_transposed
    if not isinstance(source, PackedTensor) or (source.shape, source.is_transposed) != layout:
        plain = source.dequantize() if isinstance(source, _Computed) else source
        plain = plain.to(target.device, target.dtype).expand(target.shape)
        source = target.nearest(plain)
        if source is target:
            return target
        if not _are_alike(plain, source.dequantize()):
            raise InputError(_FROZEN)
    new = encoding.converted(source.encoded, old.dtype)
    if new.packing != old.packing or (new.order is None) != (old.order is None):
        raise InputError(
            f"a weight of {old} cannot take {new} in place; "
            "load with assign=True, and capture any CUDA graph again"
        )
    for own, part in zip(old.tensors, new.tensors, strict=True):
        own.copy_(part, non_blocking)
    return target


def _new_empty(x: _Computed, size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Any:
    """One of its own shape has its values, since `async_save` writes that to the checkpoint unfilled."""
    if tuple(size) != x.shape:
        return NotImplemented
    return x.dequantize().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, is_transposed: bool = False) -> Any:
    with torch.no_grad():  # autograd has seen this operation, and follows it by the plain values
        is_packed = isinstance(weight, PackedTensor) and weight.dim() == 2 and not isinstance(x, _Computed)
        if not (is_packed and (encoded := weight.for_kernels(x, is_transposed))):  # type: ignore[attr-defined]
            return NotImplemented
        rows, packing = x.reshape(math.prod(x.shape[:-1]), encoded.k), encoded.packing
        if packing.activations:
            y = eight_bit.product(rows, (encoded,))
        else:
            y = call(gemm_of(**packing.keywords), (encoded.gathered(rows), encoded.words, encoded.row_scales))
        y = y.view(*x.shape[:-1], y.shape[1]) if x.dim() != 2 else y
        return y if bias is None else y + bias


def _addmm(c: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    return _linear(a, b, c, is_transposed=True) if alpha == beta == 1 else NotImplemented


_RULES: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _permute,
    aten.alias.default: _permute,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.copy_.default: _copy,
    aten.new_empty.default: _new_empty,
    aten.linear.default: _linear,
    aten.mm.default: lambda a, b: _linear(a, b, is_transposed=True),
    aten.addmm.default: _addmm,
}

PackedTensor.__module__ = "autogemm"  # as a pickle names it, wherever it comes to live

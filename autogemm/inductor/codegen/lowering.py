"""Our call in Inductor's IR: as a choice for a plain GEMM, and as the operation that a fusion leaves."""

import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch._inductor import config, ir
from torch._inductor.lowering import empty_strided, lowerings
from torch._inductor.utils import convert_shape_to_inductor
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import is_fake

from autogemm.inductor import values
from autogemm.inductor.codegen.call import Call, Runner, halved
from autogemm.runtime.dispatch import LaunchOrder
from autogemm.runtime.operands import new_outputs

CALL_NAME = "extern_kernels.autogemm"

_MOST_ROWS_TO_STREAM = 128
_fenced: MutableMapping[object, set[object]] = weakref.WeakKeyDictionary()  # devices, by wrapper
# By wrapper and layout: the first call, and the name of what it returns for its repeats.
_firsts: MutableMapping[object, dict[object, tuple["ExternCall", str]]] = weakref.WeakKeyDictionary()


def realized(operand: Any) -> Any:
    """The operand in memory, with strides that no longer change."""
    operand = ir.ExternKernel.realize_input(operand)
    ir.as_storage_and_layout(operand, freeze=True)
    return operand


def fixed(layout: Any) -> Any:
    return layout.as_fixed() if isinstance(layout, ir.FlexibleLayout) else layout


def meta_of(layout: Any) -> Tensor:
    hints = V.graph.sizevars.optimization_hints
    return values.meta(hints(layout.size), hints(layout.stride), hints([layout.offset])[0], layout.dtype)


class ExternCall(ir.ExternKernelOut):
    def __init__(self, call: Call, operands: Sequence[Any], layout: Any) -> None:
        super().__init__(layout, operands, kwargs={"gemm": str(call)}, python_kernel_name=CALL_NAME)
        self._call, self._operands = call, operands

    def codegen(self, wrapper: Any) -> None:
        """The import defines our call, wherever the generated file is run from."""
        outermost = wrapper
        while hasattr(outermost, "parent_wrapper"):
            outermost = outermost.parent_wrapper
        outermost.add_import_once("import autogemm")
        self.python_kernel_name = CALL_NAME
        self.kwargs = {"gemm": str(replace(self._call, order=self._order(wrapper)))}
        if not getattr(config.trace, "provenance_tracking_to_timeline", False):  # it wraps each call by name
            self._join_alike(wrapper)
        if self.get_name() in V.graph.removed_buffers:  # nothing reads the first output, but it is written
            V.graph.removed_buffers.remove(self.get_name())
            wrapper.codegen_allocation(self)
        super().codegen(wrapper)

    def _join_alike(self, wrapper: Any) -> None:
        """Inductor writes a call only once all lines are known, so the first's can still change."""
        layouts = (x.get_layout() for x in (*self._operands, self))
        key = V.graph.name, self.kwargs["gemm"], *((x.device, x.dtype, *x.size, *x.stride) for x in layouts)
        firsts = _firsts.setdefault(wrapper, {})
        first, name = firsts.setdefault(key, (self, f"gemm{len(firsts)}"))
        if first is not self:
            first.python_kernel_name = f"{name} = {CALL_NAME}"
            first.kwargs["repeats"] = first.kwargs.get("repeats", 0) + 1
            self.python_kernel_name, self.kwargs = name, {}

    def _order(self, wrapper: object) -> LaunchOrder | None:
        module: Any = V.graph.module
        if not values.overlaps(module.graph):
            follows_ours = isinstance(V.graph.try_get_buffer(self._operands[0].get_name()), ExternCall)
            return "early" if follows_ours else None
        if not self._may_load_early():
            return "early"
        # The first such call makes sure that no earlier graph is still writing.
        fenced = _fenced.setdefault(wrapper, set())
        is_first = self.get_device() not in fenced
        fenced.add(self.get_device())
        return "fence" if is_first else "steady"

    def _may_load_early(self) -> bool:
        """Whether it streams weights that come from outside the graph, and that the graph never writes."""
        problem, graph = self._call.problem, V.graph
        names = [
            x.get_name()
            for slot, x in zip(problem.signature.arguments, self._operands, strict=False)
            if slot.role == "b"
        ]
        written = {*graph.mutated_buffers, *graph.mutated_inputs}
        given = (
            name in graph.constants or (name in graph.graph_inputs and not graph.is_backward)
            for name in names
        )
        is_small = problem.m <= _MOST_ROWS_TO_STREAM or self._call.dynamic is not None
        return is_small and not problem.signature.grouped and all(given) and written.isdisjoint(names)


def planned_gemm(tensors: Sequence[Tensor], gemm: str) -> list[Tensor]:
    """What our pass leaves in a graph for a GEMM that it has taken. `gemm` is the text of its Call."""
    call = Call.parse(gemm)
    outs = new_outputs(call.problem.signature, tensors)
    if call.is_joined:
        outs[-2:] = [outs[-1].new_empty(*outs[-1].shape[:-1], 2 * outs[-1].shape[-1])]
    if not is_fake(outs[0]):
        Runner(call)(tensors, halved(outs) if call.is_joined else outs)
    return outs


def _lower(tensors: list[Any], gemm: str) -> list[Any]:
    call, node = Call.parse(gemm), V.graph.current_node
    raced = values.resolve(node.args[0], values.meta_of)
    operands = [_as_raced(x, meta) for x, meta in zip(tensors, raced, strict=True)]
    layout, *others = map(_dense, values.value(node))
    # Inductor may have padded an operand's rows, which makes another problem; the first call tunes it.
    metas = [meta_of(x.get_layout()) for x in operands]
    problem = values.problem_of(call.problem.signature, metas)
    call = replace(call, problem=problem or call.problem)
    more = [empty_strided(x.size, x.stride, dtype=x.dtype, device=x.device) for x in others]
    kernel = ExternCall(call, [*operands, *more], layout)
    kernel.mutation_outputs += [
        ir.MutationOutput(ir.NoneLayout(device=layout.device), x, kernel) for x in more
    ]
    return [ir.TensorBox.create(kernel), *more]


def _dense(fake: Tensor) -> Any:
    sizes = convert_shape_to_inductor(fake.shape)
    return ir.FixedLayout(fake.device, fake.dtype, sizes, ir.FlexibleLayout.contiguous_strides(sizes))


lowerings[planned_gemm] = _lower


def _as_raced(operand: Any, meta: Tensor) -> Any:
    """Inductor lays out what it computes as it likes, unless it is told the order that was tuned."""
    operand = ir.ExternKernel.realize_input(operand)
    if sum(size > 1 for size in meta.shape) > 1 and all(meta.stride()):
        operand = ir.ExternKernel.require_stride_order(operand, ir.get_stride_order(meta.stride()))
    return realized(operand)

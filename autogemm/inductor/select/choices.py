"""A plain GEMM at lowering: our kernel, ATen or one of Inductor's templates.

Inductor's own timer picks wrongly between close rivals, so ours decides and Inductor gets only the winner.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch._inductor import config, ir, select_algorithm
from torch._inductor.codegen.subgraph import SubgraphChoiceCaller
from torch._inductor.select_algorithm import ExternKernelCaller, TritonTemplateCaller
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.utils._ordered_set import OrderedSet

from autogemm import settings
from autogemm.cache import store
from autogemm.cache.results import Result
from autogemm.device import Device
from autogemm.errors import NotTunedError
from autogemm.inductor import caching, guessing, tuning, values
from autogemm.inductor.codegen import lowering
from autogemm.inductor.codegen.call import Call, Runner
from autogemm.inductor.graph import sites
from autogemm.inductor.select import race, report, standalone
from autogemm.log import logger
from autogemm.runtime import eight_bit, journal, serving
from autogemm.runtime.ranges import stored_result
from autogemm.tuning import awaited
from autogemm.tuning.cost import can_repay, least_us
from autogemm.tuning.timer import Contender

# A template that wins alone may lose again once Inductor has fused other code into it, untimed.
_TEMPLATE_MARGIN = 1.03
_OFFERED = "autogemm_offered_to_the_tuner"  # in a node's meta
# The inputs whose producers Inductor may fuse into a template. torch 2.16 split the first into the others.
_PROLOGUES = (
    "allowed_prologue_inps",
    "load_input_fusion_allowed_inputs",
    "store_output_fusion_allowed_inputs",
)


class _Choice(ir.ChoiceCaller):
    def __init__(self, call: Call, operands: list[Any], layout: Any, device: Device) -> None:
        super().__init__("autogemm", operands, layout, description=str(call.problem))
        self._call, self._device = call, device

    def output_node(self) -> Any:
        return ir.TensorBox.create(lowering.ExternCall(self._call, self.input_nodes, self.layout))

    def call_name(self) -> str:
        return lowering.CALL_NAME

    def hash_key(self) -> str:
        return str(self._call)

    def to_callable(self) -> Any:
        """For Inductor's timer, beside other backends' choices. Its tensors are in their order, not ours."""
        metas = [lowering.meta_of(x.get_layout()) for x in self.input_nodes] + [lowering.meta_of(self.layout)]
        (tensors,) = race.RandomTensors(self._call.problem, self._device, 1).like(metas)
        runner = Runner(self._call)
        return lambda *_, **__: runner(tensors[:-1], tensors[-1:])

    def info_dict(self) -> dict[str, Any]:
        return {"backend": "autogemm"}


def choose(choices: list[Any]) -> list[Any] | None:
    """The winner among Inductor's choices and ours. None for a GEMM that we do not take."""
    node = V.graph.current_node
    externs = [choice for choice in choices if _is_torch_call(choice, node)]
    site = sites.read(node) if externs else None
    device = site and tuning.served_device(values.value(node).device)
    if not site or not device:
        return None
    torch_call = next((choice for choice in externs if choice.name == "bias_addmm"), externs[0])
    if len(torch_call.input_nodes) != len(site.operands):
        return None
    layout = lowering.fixed(torch_call.layout)
    operands = [lowering.realized(x) for x in values.resolve(site.operands, V.graph.env.__getitem__)]
    metas = [*(lowering.meta_of(x.get_layout()) for x in operands), lowering.meta_of(layout)]
    call = site.call(metas)
    if call is None:
        return None
    ours, result = _Choice(call, operands, layout, device), _tuned(call, device)
    if eight_bit.needs_padded_scales(call.problem):  # Inductor's call of torch would leave them as they are
        return [ours]
    if call.dynamic and tuning.defers_tables(device):
        return [ours]
    ranges = store.ranges(device.model, call.job) if call.dynamic else []
    # A row for each sequence will stay few, and each new length would be a new layout for the host to read.
    may_gain = can_repay(call.problem if site.picks_rows else call.job.at(call.job.last), device)
    is_open = call.dynamic or not (call.to_tune(device) or (result and result.is_finished))
    if is_open and may_gain and awaited.may_tune(device) and not tuning.wants_whole_ranges():
        report.log(node, call.problem, "its sizes are tuned as they are met", {})
        return [ours]
    if may_gain and guessing.is_under_way():
        is_ours = not (result and result.is_finished and result.winner.is_torch)
        guessing.holds_if(functools.partial(_has_won, is_ours, node, call, device))
        return [ours if is_ours else torch_call]
    if result is None and not ranges:
        if may_gain and tuning.hurries():  # it would have been tuned as it was met, if this process could
            caching.leave_uncached()
        reason = journal.why_torch(None) if may_gain else "too small to gain"
        journal.note(journal.Entry(call.problem, "inductor", reason=reason))
        return None
    if result is None or not result.measured:
        return [ours]

    times, winner = report.times_of(result), report.kernel_of(result)
    templates = {_name(choice): choice for choice in choices if _can_time(choice, call)}
    if templates and _leaves_room(result, device):
        key = winner, [x.stride() for x in metas], sorted(templates)
        enter = functools.partial(_enter, winner, call, metas, list(templates.values()))
        raced = race.race(call.problem, device, key, enter) or {}
        if rival := min(raced.keys() - {winner}, key=raced.__getitem__, default=None):
            times[rival] = times[winner] * raced[rival] / raced[winner]  # only ratios hold between races
            if times[rival] * _TEMPLATE_MARGIN < times[winner]:
                report.log(node, call.problem, rival, times)
                journal.note(journal.Entry(call.problem, "inductor", reason="its template was faster"))
                for inputs in _PROLOGUES:  # each tile would repeat a prologue
                    setattr(templates[rival], inputs, OrderedSet())
                return [templates[rival]]
    is_ours = not all(each.winner.is_torch for each in (result, *ranges))
    _announce(node, call, result, times, is_ours)
    # Those of backends that our timer cannot run, such as Inductor's CUTLASS, are left for its own.
    known = ExternKernelCaller | TritonTemplateCaller | SubgraphChoiceCaller
    others = [] if config.autotune_in_subproc else [c for c in choices if not isinstance(c, known)]
    return [ours if is_ours else torch_call, *others]


def _has_won(is_ours: bool, node: Node, call: Call, device: Device) -> bool:
    """Whether the tuner has decided as was guessed."""
    result = stored_result(call.problem, device)
    if not (result and result.is_decided and result.measured) or result.winner.is_torch == is_ours:
        return False
    _announce(node, call, result, report.times_of(result), is_ours)
    return True


def _announce(node: Node, call: Call, result: Result, times: Mapping[str, float], is_ours: bool) -> None:
    report.log(node, call.problem, report.kernel_of(result), times)
    if not is_ours:
        journal.note(journal.Entry(call.problem, "torch", reason=journal.why_torch(result)))


def _is_torch_call(choice: Any, node: Node | None) -> bool:
    """Of the whole node: a lowering may also ask for the choices of a part, as the mm within an addmm."""
    if node is None or node.target not in sites.READERS or not isinstance(choice, ExternKernelCaller):
        return False
    name = node.target.overloadpacket.__name__.removesuffix("_v2")  # type: ignore[union-attr]
    return choice.name in (name, f"{name}_dtype", f"{name}_v2", f"bias_{name}")


def _tuned(call: Call, device: Device) -> Result | None:
    """After our graph pass all is tuned. Without it, the first GEMM tunes the whole graph's."""
    may_wait = settings.tunes_or_records() and not guessing.is_under_way()
    if may_wait and any(tuning.is_missing(job, device) for job in call.to_tune(device)):
        calls = call, *_later_calls(V.graph.current_node)
        tuning.tune_missing([job for each in calls for job in each.to_tune(device)], device)
    result = stored_result(call.problem, device)
    if result is None and serving.must_be_tuned(call.problem) and can_repay(call.problem, device):
        raise NotTunedError(f"{call.problem} is not tuned for {device.name}, and AUTOGEMM_MODE is strict")
    return result


def _later_calls(first: Node) -> Iterator[Call]:
    """The GEMMs after `first` on its device. Each is given once, even where its tuning then fails."""
    node = first.next
    while node.op != "output" and not first.meta.get(_OFFERED):
        if (site := sites.read(node)) and values.value(node).device == values.value(first).device:
            node.meta[_OFFERED] = True
            yield from filter(None, [site.call()])
        node = node.next


def _leaves_room(result: Result, device: Device) -> bool:
    """Building twenty templates takes seconds. None of them beats a kernel that is near the card's limits."""
    return (result.time_us or 0) > 1.4 * least_us(result.problem, device) + 4


def _can_time(choice: Any, call: Call) -> bool:
    """A template is tuned for one size, so where that varies our kernels, which follow it, stand alone."""
    if call.problem.dtype == "fp32" and settings.forbids_tf32():  # a template obeys only torch's setting
        return False
    return not call.dynamic and isinstance(choice, TritonTemplateCaller | SubgraphChoiceCaller)


def _name(choice: Any) -> str:
    """Inductor numbers its choices anew in each process."""
    return f"{choice.name.rsplit('_', 1)[0]} {choice.description}"


def _enter(
    ours: str, call: Call, metas: Sequence[Tensor], templates: Sequence[Any], random: race.RandomTensors
) -> dict[str, Contender]:
    runner, tensors = Runner(call), random.like(metas)
    contenders: dict[str, Contender] = {ours: lambda copy: runner(tensors[copy][:-1], tensors[copy][-1:])}
    kernels = [choice for choice in templates if isinstance(choice, TritonTemplateCaller)]
    selector = select_algorithm.get_algorithm_selector_cache()
    wait = selector.make_precompile_fn(kernels, "autogemm", str(call))

    @functools.cache
    def buffers(*layouts: tuple[Any, ...]) -> list[list[Tensor]]:
        return random.like([values.meta(*layout) for layout in layouts])

    def subgraph(choice: Any) -> Contender:
        metas = [lowering.meta_of(x.get_layout()) for x in choice.input_nodes]
        copies = buffers(*((tuple(x.shape), x.stride(), x.storage_offset(), x.dtype) for x in metas))
        function = standalone.compiled(choice.gm, copies[0])
        return lambda copy: function(copies[copy])

    def kernel(request: Any) -> Contender:
        described = (*request.input_tensor_meta, request.output_tensor_meta)
        copies = buffers(*((tuple(x.sizes), tuple(x.strides), x.offset, x.dtype) for x in described))
        # A template adds its operands' offsets itself, and binds the stream that is current.
        return lambda copy: request.make_run_fn(*map(_from_start, copies[copy][:-1]), out=copies[copy][-1])()

    subgraphs = {_name(choice): subgraph(choice) for choice in templates if choice not in kernels}
    wait()
    built = {_name(choice): kernel(choice.bmreq) for choice in kernels if not choice.failed}
    return contenders | subgraphs | {name: each for name, each in built.items() if _runs(name, each)}


def _runs(name: str, contender: Contender) -> bool:
    """Some templates ask for more shared memory than the card has."""
    try:
        contender(0)
    except Exception as error:
        logger().debug("%s cannot run: %s", name, error)
        return False
    return True


def _from_start(tensor: Tensor) -> Tensor:
    return tensor.as_strided(tensor.shape, tensor.stride(), 0) if tensor.storage_offset() else tensor

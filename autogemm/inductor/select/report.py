"""What won, and by how much: a line for each race in the log, at the info level."""

import re
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from torch._guards import CompileContext
from torch.fx import Node

from autogemm.cache.results import Result
from autogemm.log import logger
from autogemm.problem import Problem

_logged = WeakKeyDictionary[CompileContext, set[object]]()  # a compile's id recurs after Dynamo's reset


def kernel_of(result: Result) -> str:
    return "torch" if result.winner.is_torch else f"{result.family} {result.kernel}"


def times_of(result: Result) -> dict[str, float]:
    """From the tuner's last race: torch, and our best."""
    times = {"torch": result.baseline_us}
    if best := result.best_generated:
        times[f"{best['family']} {best['kernel']}"] = best["time_us"]
    return {name: time for name, time in times.items() if time}


def log(node: Node, problem: Problem, winner: str, times: Mapping[str, float]) -> None:
    rivals = [
        f"{name} {time:.1f} µs ({time / times[winner]:.2f}×)"
        for name, time in sorted(times.items(), key=lambda item: item[1])
        if name != winner and winner in times
    ]
    outcome = f"{winner} {times[winner]:.1f} µs, against {', '.join(rivals)}" if rivals else winner
    logged = _logged.setdefault(context, set()) if (context := CompileContext.try_get()) else set()
    if (problem, outcome) not in logged:  # by another layer
        logged.add((problem, outcome))
        logger().info("%s, %s: %s", _place(node), problem, outcome)


def _place(node: Node) -> str:
    """The module that holds the GEMM, such as "layers.0.mlp.down_proj", or else the node's name."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return node.name
    path, _ = list(stack.values())[-1]
    name = ".".join(word for word in re.findall(r"\w+", path)[1:] if word not in ("self", "_modules"))
    return (name or node.name) + ("" if "nn_module_stack" in node.meta else " (backward)")

"""How `tune` and `check-upgrade` tell of a cluster's nodes. On one machine, they say nothing."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from autogemm.cli import output
from autogemm.cli.output import Cell, Styled
from autogemm.report import wording
from autogemm.tuning.machines import Node


def announce(nodes: Sequence[Node]) -> None:
    if used := [node for node in nodes if node.is_working]:
        cores = wording.count(sum(node.cores for node in used), "core")
        gpus = _counted(name for node in used for name in node.gpus)
        output.note(f"Ray: {wording.count(len(used), 'node')}, with {cores}{gpus and ' and '}{gpus}.")


def table(nodes: Sequence[Node]) -> None:
    if nodes:
        rows: list[list[Cell]] = [
            [
                node.name,
                *(f"{number:,}" for number in (node.cores, node.built, node.timed)),
                _counted(node.gpus),
                Styled(f"left out: {node.left_out}" if node.left_out else "", "yellow"),
            ]
            for node in nodes
        ]
        output.line()
        numbers = ("cores", "built", "timed")
        output.table(("node", *numbers, "GPUs", ""), rows, right=numbers)


def as_json(nodes: Sequence[Node]) -> dict[str, Any]:
    return {"nodes": list(map(asdict, nodes))} if nodes else {}


def _counted(names: Iterable[str]) -> str:
    return ", ".join(f"{count} × {name}" for name, count in sorted(Counter(names).items()))

"""Imports point one way, towards the values, wherever in a file they stand."""

import ast
import functools
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "autogemm"

# A module or package may import its own row and those above it.
LAYERS = (
    "version errors settings log trouble locks driver dtypes epilogue problem forms kernel device",
    "cache occupancy processes",
    "compiler",
    "cutlass_bridge",
    "families",
    "results store wording upkeep",
    "runtime",
    "tuning",
    "ops workloads upgrade bundle report",
    "inductor",
    "cli",
    "__init__ __main__",
)
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names.split()}


def imports_of_files():
    """Each file's place in the package, with each dotted name that it imports."""
    for path in PACKAGE.rglob("*.py"):
        place = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((place, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((place, f"{node.module}.{alias.name}") for alias in node.names)


@functools.cache
def imports():
    return set(imports_of_files())


def importers(module):
    return {place for place, name in imports() if f"{name}.".startswith(f"{module}.")}


def test_no_module_imports_a_later_layer():
    edges = {(place, name.split(".")[1]) for place, name in imports() if name.startswith("autogemm.")}
    assert not {(place, other) for place, other in edges if RANKS[other] > RANKS[place]}


def test_each_dependency_stays_where_it_belongs():
    assert importers("torch._inductor") == {"inductor"}
    assert importers("torch") == {"runtime", "tuning", "ops", "inductor"}
    assert importers("cutlass_library") <= {"cutlass_bridge"}
    assert importers("typer") | importers("rich") == {"cli"}

"""The shape of the package, file by file. `lint-imports` checks the order of its folders."""

import ast
import graphlib
from pathlib import Path

import grimp

import autogemm


def test_no_file_is_in_an_import_circle():
    """Imports within functions count, and so do those under TYPE_CHECKING."""
    graph = grimp.build_graph("autogemm", cache_dir=None)
    assert graph.direct_import_exists(importer="autogemm.ops.gemms", imported="autogemm.tuning.on_demand")
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # its error names the circle


def is_reexport(statement):
    """Whether it is an import, a docstring, `__all__`, or another name for something."""
    match statement:
        case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()) | ast.Assign([ast.Name("__all__")]):
            return True
        case ast.Assign(value=ast.Name() | ast.Attribute()):
            return True
        case ast.If(body=body, orelse=orelse):
            return all(map(is_reexport, body + orelse))
    return False


def test_no_module_but_an_init_only_reexports():
    files = [file for file in Path(autogemm.__file__).parent.rglob("*.py") if file.name != "__init__.py"]
    assert files
    assert not [file for file in files if all(map(is_reexport, ast.parse(file.read_bytes()).body))]

"""Imports point down the layers of CONTRIBUTING.md, form no cycle, and leave other packages' private modules alone."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import gpytorch_dekl

PACKAGE = Path(gpytorch_dekl.__file__).parent
TABLE = (
    (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text(encoding="utf-8").split("| Layer |")[1].split("\n\n")[0]
)
LAYERS = [re.findall(r"`(\w+)`", row.split("|")[2]) for row in reversed(TABLE.splitlines()[2:])]
HEIGHT = {module: height for height, modules in enumerate(LAYERS) for module in modules}
FOLDERS = sorted({path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "py"})
# The lowest module, or the only adapter, that may use each library.
LIBRARIES = dict.fromkeys(["torch", "numpy", "scipy"], "_utils")
LIBRARIES |= {"gpytorch": "kernels", "linear_operator": "kernels", "tqdm": "_utils"}
ADAPTERS = {"sklearn": "sklearn", "narwhals": "sklearn", "botorch": "botorch", "matplotlib": "plotting"}
ADAPTERS |= {"ax": "botorch"}
# A surrogate may wrap an estimator's model_, so its files name the parts of a table.
BETWEEN_ADAPTERS = {("botorch", "sklearn")}


def imports(path):
    """Yield the dotted path of each imported name, also under TYPE_CHECKING and inside functions."""
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = (
                [] if isinstance(node, ast.Import) else [resolve_name("." * node.level + (node.module or ""), package)]
            )
            yield from (".".join([*base, alias.name]).split(".") for alias in node.names)


def imports_of(module):
    paths = [*PACKAGE.glob(f"{module}.py"), *PACKAGE.glob(f"{module}/**/*.py")]
    return [name for path in paths for name in imports(path)]


def defining_file(parts):
    path = PACKAGE.joinpath(*parts)
    found = [each for each in (path.with_suffix(".py"), path / "__init__.py") if each.exists()]
    return found[0] if found else defining_file(parts[:-1])


def test_the_table_lists_the_folders():
    assert sorted(HEIGHT) == FOLDERS


@pytest.mark.parametrize("module", FOLDERS)
def test_imports_point_down(module):
    for library, *parts in imports_of(module):
        if library == "gpytorch_dekl":
            assert HEIGHT[parts[0]] <= HEIGHT[module], f"{module} imports {parts[0]}"
            is_other_adapter = parts[0] != module and parts[0] in LAYERS[-1]
            assert not is_other_adapter or (module, parts[0]) in BETWEEN_ADAPTERS, f"{module} imports another adapter"
        elif library in ADAPTERS:
            assert module == ADAPTERS[library]
        elif library not in sys.stdlib_module_names:
            assert HEIGHT[LIBRARIES[library]] <= HEIGHT[module], f"{module} imports {library}"


@pytest.mark.parametrize("module", FOLDERS)
def test_no_package_imports_anothers_private_module(module):
    others = [parts for library, *parts in imports_of(module) if library == "gpytorch_dekl" and parts[0] != module]
    assert [".".join(parts) for parts in others if any(part.startswith("_") for part in parts[1:])] == []


def test_no_files_import_each_other_in_a_cycle():
    graph = {
        path: {defining_file(parts) for library, *parts in imports(path) if library == "gpytorch_dekl"}
        for path in PACKAGE.rglob("*.py")
    }
    assert len(list(TopologicalSorter(graph).static_order())) == len(graph)

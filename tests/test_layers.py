"""Imports point down the layers of CONTRIBUTING.md."""

import ast
import re
import sys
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
# The lowest layer, or the only adapter, that may use each library.
LIBRARIES = {"torch": 0, "numpy": 0, "scipy": 0, "gpytorch": 1, "linear_operator": 1, "tqdm": 2}
ADAPTERS = {"sklearn": "sklearn", "botorch": "botorch", "matplotlib": "plotting"}


def imports(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = (
                [] if isinstance(node, ast.Import) else [resolve_name("." * node.level + (node.module or ""), package)]
            )
            yield from (".".join([*base, alias.name]).split(".") for alias in node.names)


@pytest.mark.parametrize(
    "module", sorted({path.stem for path in PACKAGE.iterdir()} - {"__init__", "__pycache__", "py"})
)
def test_imports_point_down(module):
    paths = [*PACKAGE.glob(f"{module}.py"), *PACKAGE.glob(f"{module}/**/*.py")]
    for library, *parts in (name for path in paths for name in imports(path)):
        if library == "gpytorch_dekl":
            assert HEIGHT[parts[0]] <= HEIGHT[module], f"{module} imports {parts[0]}"
            assert parts[0] == module or parts[0] not in LAYERS[-1], f"{module} imports another adapter"
        elif library in ADAPTERS:
            assert module == ADAPTERS[library]
        elif library not in sys.stdlib_module_names:
            assert LIBRARIES[library] <= HEIGHT[module], f"{module} imports {library}"

"""The public names and signatures are those of public_api.txt.

A released line there may only gain keyword-only arguments with defaults; see docs/compatibility.md.
"""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import gpytorch_dekl
from gpytorch_dekl.sklearn._targets.distribution import TargetDistribution

ADAPTERS = ["botorch", "distributed", "plotting", "sklearn"]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in [gpytorch_dekl, *(import_module(f"gpytorch_dekl.{name}") for name in ADAPTERS)]
    for name in module.__all__
}


def is_ours(value):
    value = inspect.unwrap(value.fget if isinstance(value, property) else getattr(value, "__func__", value))
    return getattr(value, "__module__", "").startswith("gpytorch_dekl")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters if each.name != "self"])
    return re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(bare))


def describe(name, value):
    if not inspect.isclass(value):
        return [name + signature(value)]
    members = [
        f"    .{member}" + ("" if isinstance(found, property) else signature(getattr(value, member)))
        for member in dir(value)
        if not member.startswith("_") and is_ours(found := inspect.getattr_static(value, member))
    ]
    return [name + signature(value.__init__), *members]


def test_signatures_are_the_pinned_ones():
    found = [line for name, value in PUBLIC.items() for line in describe(name, value)]
    found += ["The result of predict_distribution", *describe("", TargetDistribution)[1:]]
    assert found == Path(__file__).with_name("public_api.txt").read_text(encoding="utf-8").splitlines()


def test_no_other_module_exports_a_name_of_its_own():
    names = {module.name for module in pkgutil.iter_modules(gpytorch_dekl.__path__) if module.name[0] != "_"}
    modules = [import_module(f"gpytorch_dekl.{name}") for name in names - set(ADAPTERS)]
    assert sorted(name for module in modules for name in module.__all__) == sorted(gpytorch_dekl.__all__)


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    listed = {name.rpartition(".")[2] for name in re.findall(r"auto(?:class|function):: (\S+)", page)}
    assert listed == {name.rpartition(".")[2] for name in PUBLIC}

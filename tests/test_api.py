"""Every public call is documented, and every package that cubesr imports is declared."""

import ast
import inspect
import pydoc
import re
import sys
import tomllib
from importlib import import_module
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
import xarray as xr
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import cubesr
from cubesr.accessor import SuperResolution
from cubesr.plot.plots import Plots

ROOT = Path(__file__).parents[1]
MODULES = ["cubesr", "cubesr.demo", "cubesr.landcover", "cubesr.models"]
PUBLIC = {
    f"{module}.{name}": getattr(import_module(module), name)
    for module in MODULES
    for name in import_module(module).__all__
}
CALLS = {name: value for name, value in PUBLIC.items() if inspect.isfunction(value)}
CALLS |= {f"plot.{name}": value for name, value in vars(Plots).items() if not name.startswith("_")}

# The calls that raise no error of cubesr's own, and why.
NO_RAISES = {
    "cubesr.list_models": "it takes no input",
    "cubesr.demo.make_archive": "any folder will do",
    "cubesr.demo.make_catalog": "any folder will do",
    "cubesr.demo.make_landsat": "any folder will do",
    "cubesr.demo.make_years": "any folder will do",
}


def read_sections(call):
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", inspect.getdoc(call) or "", flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_documents_its_parameters_errors_and_an_example(name):
    sections = read_sections(CALLS[name])
    typed = re.findall(r"^(\S.*?) : \S", sections.get("Parameters", ""), flags=re.M)
    documented = {word for names in typed for word in re.findall(r"\w+", names)}
    parameters = inspect.signature(CALLS[name]).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    assert named - {"self"} <= documented
    assert ("Raises" in sections) != (name in NO_RAISES)
    assert ">>> " in sections.get("Examples", "")


@pytest.mark.parametrize("name", sorted(set(dir(SuperResolution)) & set(cubesr.__all__)))
def test_help_on_the_accessor_shows_the_whole_docstring(name):
    shown = pydoc.render_doc(getattr(xr.Dataset().sr, name), renderer=pydoc.plaintext)
    assert f"{name}(" in shown
    assert inspect.getdoc(getattr(cubesr, name)).split() == shown[shown.index("\n    ") :].split()


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    modules = [*MODULES, *(name for name, value in PUBLIC.items() if inspect.ismodule(value))]
    assert set(modules) <= set(re.findall(r"automodule:: (\S+)", page))
    # automodule lists functions and classes, but no constant that its module imports.
    constants = {name.rpartition(".")[2] for name in PUBLIC if name.rpartition(".")[2].isupper()}
    assert constants == set(re.findall(r"data:: (\S+)", page))


def test_every_imported_package_is_declared_with_a_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if name not in ("dev", "docs")]
    requirements = [Requirement(line) for lines in (project["dependencies"], *extras) for line in lines]
    assert [str(each) for each in requirements if [clause.operator for clause in each.specifier] != [">="]] == []

    imported = set()
    for path in ROOT.glob("cubesr/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    declared, owners = {canonicalize_name(each.name) for each in requirements}, packages_distributions()
    undeclared = {
        package
        for package in imported - sys.stdlib_module_names - {"cubesr"}
        if declared.isdisjoint(map(canonicalize_name, owners.get(package, [package])))
    }
    assert undeclared == {"icechunk"}  # imported only for a session that the user made with it

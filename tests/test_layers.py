"""The package's imports point one way, and nothing outside a method asks which one runs."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import gpytorch_degp
from gpytorch_degp.inference.likelihood import Likelihood
from gpytorch_degp.inference.method import Method
from gpytorch_degp.inference.process import Process
from gpytorch_degp.solvers.solver import Solver

ROOT = Path(gpytorch_degp.__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "gpytorch_degp").rglob("*.py")
}
TREES = {module: ast.parse(path.read_text(encoding="utf-8")) for module, path in FILES.items()}


def imports_of(module):
    """The package's own modules, wherever in the file they are imported."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in (f"{source}.{alias.name}" for alias in node.names):
                yield from {name if name in FILES else source} & FILES.keys()
        elif isinstance(node, ast.Import):
            yield from {alias.name for alias in node.names} & FILES.keys()


def test_there_is_no_circle():
    assert len(list(TopologicalSorter({m: set(imports_of(m)) for m in FILES}).static_order())) > 100


def test_each_folder_only_imports_from_those_above_it_in_the_manual():
    lines = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M)
    rank = {name: i for i, line in enumerate(lines) for name in re.findall(r"`(\w+)`", line)}
    for module in FILES.keys() - {"gpytorch_degp"}:
        own = module.split(".")[1]
        for other in {name.split(".")[1] for name in imports_of(module)} - {own}:
            assert rank[other] < rank[own], f"{module} imports from {other}"


def family(kind):
    return [kind, *(member for child in kind.__subclasses__() for member in family(child))]


def test_no_file_asks_for_the_class_of_a_solver_or_a_method():
    names = {k.__name__ for root in (Solver, Method, Likelihood, Process) for k in family(root)}
    for module, tree in TREES.items():
        for node in ast.walk(tree):
            asks = isinstance(node, ast.Call) and ast.unparse(node.func) in (
                "isinstance",
                "issubclass",
            )
            asks |= isinstance(node, ast.Compare) and ast.unparse(node.left).startswith("type(")
            if asks or isinstance(node, ast.MatchClass):
                assert not names & set(re.findall(r"\w+", ast.unparse(node))), module

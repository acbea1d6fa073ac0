"""The examples in the README, the manual and the tutorials run as written."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from jupyter_client import KernelManager

ROOT = Path(__file__).parents[1]


def blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def name(path):
    return path.name


@pytest.fixture(scope="module")
def kernel():
    """One for all the notebooks, since its imports take longer than most of them."""
    manager = KernelManager()
    manager.start_kernel(env={k: v for k, v in os.environ.items() if k != "MPLBACKEND"})
    yield manager
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=name)
def test_tutorials(path, kernel):
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))

    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    committed = pictures()
    nbclient.execute(notebook, km=kernel, timeout=300)
    assert pictures() == committed > 0


@pytest.mark.parametrize("page", sorted(filter(blocks, ROOT.glob("docs/*.md"))), ids=name)
def test_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page)), {})


def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(ROOT / "examples/engine.py", run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    values_only, full, ensemble = (float(line.split()[-2]) for line in lines[1:4])
    assert max(full, ensemble) < values_only / 2 and (tmp_path / "demo.png").exists()


def test_the_distributed_example(tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"
    local = "--standalone", "--local-addr", "127.0.0.1"
    printed = run(*torchrun, *local, ROOT / "examples/distributed.py", cwd=tmp_path)
    assert float(printed.split()[-1]) == pytest.approx(1.438, abs=2e-3)  # 3 sin ½


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_readme(route, tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT / "gpytorch_degp", source / "gpytorch_degp")
    for file in "pyproject.toml", "README.md", ".gitignore":
        shutil.copy(ROOT / file, source)
    pip = sys.executable, "-m", "pip"
    if route == "wheel":
        run(*pip, "wheel", "--no-deps", source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in ["init"], ["add", "."], [*identity, "commit", "-m", "Test"]:
            run("git", *step, cwd=source)
        package = f"git+{source.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", target, package, cwd=tmp_path)

    where = "import gpytorch_degp; print(gpytorch_degp.__file__)"
    example = "import torch; torch.manual_seed(0)\n" + blocks(ROOT / "README.md")[0]
    printed = run(sys.executable, "-c", example + where, cwd=target)
    assert float(re.search(r"[\d.]+", printed)[0]) == pytest.approx(1.6446, abs=1e-3)
    assert str(target) in printed and (target / "gpytorch_degp/py.typed").exists()

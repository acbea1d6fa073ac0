"""What the solvers refuse."""

from contextlib import contextmanager

import psutil
import pytest
import torch

from gpytorch_degp import ConvergenceWarning, DerivativeGP, Observed, Partial
from gpytorch_degp.data.columns import Roles
from gpytorch_degp.data.tables import observed_table
from gpytorch_degp.inference import iterative as method
from gpytorch_degp.solvers import blocked, cholesky, dense, iterative, memory, preconditioner

from ..helpers import quiet_fit, rmse, sample, smooth
from ..released import Gaussian

CPU = torch.device("cpu")
on_linux = pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's limits")


@contextmanager
def address_space(spare_bytes):
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + spare_bytes, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, before)


@on_linux
@pytest.mark.parametrize("names", memory.CGROUP_FILES)
def test_a_containers_limit_applies(names, tmp_path, monkeypatch):
    (limit := tmp_path / names[0]).parent.mkdir(exist_ok=True)
    limit.write_text("5000\n")
    (tmp_path / names[1]).write_text("3000\n")
    limit.with_name("memory.stat").write_text(f"anon 2500\n{names[2]} 500\n")
    monkeypatch.setattr(memory, "CGROUP", tmp_path)
    assert memory.free_bytes(CPU) == 2500
    limit.write_text("max\n")
    assert memory.free_bytes(CPU) > 2**20


@on_linux
def test_ulimit_applies():
    with address_space(2**28):
        assert 2**27 < memory.free_bytes(CPU) < 2**29


@on_linux
def test_a_costly_kernel_gets_tiles_that_fit_the_workspace(monkeypatch):
    monkeypatch.setattr(dense, "CPU_TILE", 10**6)  # as off the CPU
    small, large = (
        DerivativeGP(X, y, grad=G, covar_module=Gaussian(ard_num_dims=20))
        for X, y, G in (sample(2, 20), sample(30, 20))
    )
    small.loss().backward()  # loads the libraries
    with address_space(2 * 8 * dense.CPU_WORKSPACE):  # whole, it takes 1.2 GiB
        large.loss().backward()
    assert large.covar_module.raw_lengthscale.grad.all()


def test_the_iterative_solver_refuses_too_many_points(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    X, y, G = sample(8000, 2)
    with pytest.raises(MemoryError, match=r"24,000 rows.*vecchia"):
        DerivativeGP(X, y, grad=G, solver="iterative").predict(X[:1])


@pytest.mark.parametrize("iterations", [1, 200])
def test_the_iterative_solver_is_never_worse_than_its_subset(iterations, monkeypatch):
    for module in iterative, method:
        monkeypatch.setattr(module, "SUBSET_ROWS", 120)
    monkeypatch.setattr(preconditioner, "RANK", iterations)
    monkeypatch.setattr(preconditioner, "NEAR_ROWS", 0)
    monkeypatch.setattr(iterative, "MAX_ITERATIONS", iterations)
    (X, y, G), test = sample(200, 3), sample(100, 3, seed=1)[:2]
    model = DerivativeGP(X, y, grad=G, solver="iterative")
    model.covar_module.base_kernel.lengthscale = 0.4
    subset = model.given_likelihood.data
    alone = DerivativeGP(subset.points, smooth(subset.points), grad=subset.gradients())
    alone.load_state_dict(model.state_dict())
    with pytest.warns(ConvergenceWarning) as caught:
        ratio = rmse(model, *test) / rmse(alone, *test)
    replaced = any("used instead" in str(each.message) for each in caught)
    assert (replaced and abs(ratio - 1) < 1e-6) if iterations == 1 else ratio < 0.5


def test_the_iterative_solver_only_gets_kernels_with_quick_products(monkeypatch):
    monkeypatch.setattr(method, "SUBSET_ROWS", 60)
    X, y, G = sample(30, 3, f=lambda X: (9 * X).sin().sum(-1))
    options = {"grad": G, "solver": "iterative", "warp": None, "output_warp": None}
    with pytest.raises(ValueError, match="solver cannot take"):
        quiet_fit(DerivativeGP(X, y, **options), require=["additive"])
    assert "additive" not in quiet_fit(DerivativeGP(X, y, **options)).structure


def test_nan_is_a_failure_even_if_the_library_does_not_say_so(monkeypatch):
    def silent(K):
        return K.tril(), torch.zeros(K.shape[:-2], dtype=torch.int32)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", silent)
    K, ones = torch.full((3, 3), torch.nan).double(), torch.ones(3).double()
    assert blocked.factorise_(K.clone())
    with pytest.raises(torch.linalg.LinAlgError):
        cholesky.factorise(K, ones, ones, 1e-13)


def test_data_from_lists_moves_to_the_models_device(monkeypatch):
    monkeypatch.setattr("gpytorch_degp.data.tables.as_variances", lambda data, name, values: data)
    like, layout = torch.empty(1, 2, device="meta"), Roles()
    table = observed_table(Observed(Partial(0), [[0, 1]], [2]), like, None, layout)
    assert table.X.is_meta and table.values.is_meta
    with pytest.raises(ValueError, match="one device"):
        observed_table(Observed(Partial(0), torch.ones(1, 2), [2]), like, None, layout)

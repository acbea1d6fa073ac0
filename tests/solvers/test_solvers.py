"""Every solver against plain linear algebra on the explicit matrix."""

import pytest
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel, ScaleKernel

from gpytorch_degp import (
    ConvergenceWarning,
    DerivativeGP,
    Directional,
    MultiSubmodel,
    Partial,
    Trend,
    gradient,
    observe,
)
from gpytorch_degp.solvers import blocked, cholesky, dense, iterative, preconditioner, span
from gpytorch_degp.solvers.dense import Dense
from gpytorch_degp.solvers.products import multiplier
from gpytorch_degp.solvers.span import Span
from gpytorch_degp.solvers.submodels import Submodels

from ..helpers import VALUE, close, normal, quiet_fit, rmse, sample, smooth, uniform


def mixed(order=2, **options):
    """Ragged data in several blocks, with learned noise."""
    X, y, G = sample(70, 3)
    G[::3, 1], y[::7], G[50:] = torch.nan, torch.nan, torch.nan
    extra = observe(smooth, uniform(5, 3, seed=1), Directional(*normal(order, 5, 3)))
    model = DerivativeGP(X, y, grad=G, derivatives=extra, **{"warp": "asinh", **options})
    model.likelihood.active[:] = True
    return model


def wide(d=7, **options):
    X, y, G = sample(4, d)
    model = DerivativeGP(X, y, 0.01, grad=G, **options)
    for i, parameter in enumerate(model.parameters()):
        parameter.data += 0.2 * normal(*parameter.shape, seed=i)
    return model


def explicit(system):
    blocks = system.data.blocks
    return torch.cat([system.covariance.cross(rows, blocks) for rows in blocks])


def assert_conforms(model, make_solver):
    parameters, prior = list(model.parameters()), model.prior
    system, B = prior.system(model.data), normal(2, len(model.data)).requires_grad_()
    K = explicit(system) + system.noise.diag()
    logdet, gram, count = make_solver(system).evidence(B)
    assert count == len(K)
    weights = normal(2, 2, seed=1)
    totals = logdet + (gram * weights).sum(), K.logdet() + (B @ K.inverse() @ B.mT * weights).sum()
    close(*totals, rtol=1e-7)
    ours, plain = (
        torch.autograd.grad(total, [B, *parameters], retain_graph=True, materialize_grads=True)
        for total in totals
    )
    for one, other in zip(ours, plain, strict=True):
        close(one, other, atol=1e-6 * (1 + other.abs().max()))
    solver = make_solver(prior.frozen().system(model.data))
    close(solver.solve(B) @ K, B, atol=1e-6)
    close(sum(left @ right.mT for left, right in solver.explained(B)), gram, rtol=1e-6)


@pytest.mark.parametrize("tile", [3, 50, 10**6])
def test_dense(tile, monkeypatch):
    monkeypatch.setattr(dense, "CPU_TILE", tile)
    monkeypatch.setattr(blocked, "CPU_BLOCK", 37)
    model = wide(4) if tile == 3 else mixed()
    assert tile == 3 or len(model.data.blocks) > 1
    assert_conforms(model, Dense)


def test_one_submodel_is_the_dense_model():
    model = mixed()
    assert_conforms(
        model, lambda system: Submodels(system, MultiSubmodel(model, 1).given_likelihood.partition)
    )


@pytest.mark.parametrize(
    "options", [{}, {"warp": "asinh"}, {"covar_module": ScaleKernel(MaternKernel(2.5))}]
)
def test_span(options):
    model = wide(**options)
    assert Span.applies(model.prior.system(model.data))
    assert_conforms(model, Span)


def test_span_with_the_learned_noise_of_wide_data(monkeypatch):
    monkeypatch.setattr(span, "WIDE_ROWS", 0)
    model = wide()
    model.likelihood.active[1] = True
    assert Span.applies(model.prior.system(model.data))
    assert_conforms(model, Span)


def test_span_is_not_used_where_it_would_change_the_result():
    X, y, G = sample(4, 7)
    missing = G.clone()
    missing[0, 0] = torch.nan
    for options in [
        {"grad": missing},
        {"grad": G, "grad_var": 0.1},
        {"grad": G, "covar_module": PeriodicKernel()},
        {"grad": G, "covar_module": RBFKernel() + RBFKernel()},
    ]:
        model = DerivativeGP(X, y, **options)
        assert not Span.applies(model.prior.system(model.data))


def test_span_predicts_as_dense_does(monkeypatch):
    X, results = uniform(3, 7, seed=1), []
    for solver in Span, Dense:
        monkeypatch.setattr(Span, "applies", lambda system, solver=solver: solver is Span)
        model = wide(mean_module=Trend(1))
        posterior = model.posterior(X, operators=[VALUE, Partial(2), Partial(0, 3)])
        assert isinstance(model.process().base.solver, solver)
        results.append([posterior.mean, posterior.distribution.covariance_matrix])
    for pair in zip(*results, strict=True):
        close(*pair, atol=1e-7)


def test_a_thousand_inputs_fit_without_the_dense_matrix(monkeypatch):
    build = Dense.__init__

    def for_the_values_alone(solver, system):
        assert len(system.data) == 6
        build(solver, system)

    monkeypatch.setattr(Dense, "__init__", for_the_values_alone)
    X, y, G = sample(6, 1000)
    model = DerivativeGP(X, y, grad=G)
    quiet_fit(model)
    X_test, y_test, _ = sample(20, 1000, seed=1)
    assert rmse(model, X_test, y_test) < 0.5 * y_test.std()


@pytest.mark.parametrize("order", [1, 2])
def test_products(order):
    model = mixed(order)
    system, V = model.prior.frozen().system(model.data), normal(3, len(model.data))
    close(multiplier(system)(V), V @ explicit(system))


@pytest.mark.parametrize("order", [1, 2])
def test_iterative_predicts_as_dense_does(order, monkeypatch):
    monkeypatch.setattr(preconditioner, "RANK", 40)
    results = []
    for solver in "cholesky", "iterative":
        model = mixed(order, solver=solver, mean_module=Trend(1))
        X = uniform(3, 3, seed=2).requires_grad_()
        posterior = model.posterior(X, operators=[VALUE, *gradient(3)])
        slope = torch.autograd.grad(posterior.variance.sum(), X)[0]
        results.append([posterior.mean, posterior.variance, slope])
    for pair in zip(*results, strict=True):
        close(*pair, atol=1e-4, rtol=1e-3)
    assert model.residual < 2e-6


@pytest.mark.parametrize("order", [1, 2])
def test_the_preconditioner_is_the_inverse_if_every_row_is_near(order, monkeypatch):
    monkeypatch.setattr(preconditioner, "RANK", 20)
    monkeypatch.setattr(preconditioner, "NEAR_ROWS", 10_000)
    model = mixed(order)
    system = model.prior.frozen().system(model.data)
    K = explicit(system) + (floor := system.noise + 1e-4).diag()
    scale, V = K.diagonal().rsqrt(), normal(3, len(K))
    inverse = preconditioner.Preconditioner(system, scale, floor * scale**2)
    close(inverse(V @ (K * scale * scale[:, None])), V, atol=1e-6)


def test_rough_data_takes_few_iterations_and_its_variances_err_slightly_wide(monkeypatch):
    monkeypatch.setattr(preconditioner, "RANK", 50)
    for name, value in ("SUBSET_ROWS", 100), ("NEIGHBOUR_ROWS", 30), ("MAX_ITERATIONS", 30):
        monkeypatch.setattr(iterative, name, value)
    (X, y, G), found = sample(300, 2), []
    for solver in "cholesky", "iterative":
        kernel = ScaleKernel(MaternKernel(2.5)).initialize(**{"base_kernel.lengthscale": 0.1})
        model = DerivativeGP(X, y, grad=G, solver=solver, covar_module=kernel, warp=None)
        posterior = model.posterior(uniform(20, 2, seed=1), operators=[VALUE, *gradient(2)])
        found.append([posterior.mean, posterior.variance])
    close(found[0][0], found[1][0], atol=1e-6)
    ratios = found[1][1] / found[0][1]
    assert model.residual < 1e-8 and ratios.min() > 1 - 1e-6 and 1.001 < ratios.max() < 1.1


def test_iterative_says_when_it_has_not_converged_and_is_then_less_sure(monkeypatch):
    monkeypatch.setattr(preconditioner, "RANK", 5)
    monkeypatch.setattr(preconditioner, "NEAR_ROWS", 0)
    monkeypatch.setattr(iterative, "MAX_ITERATIONS", 3)
    model, X = mixed(solver="iterative"), uniform(5, 3, seed=2)
    with pytest.warns(ConvergenceWarning, match="residual"):
        assert (model.posterior(X).variance > mixed().posterior(X).variance).all()
    assert model.residual > 1e-3


def test_a_dense_problem_past_the_memory_is_refused_with_alternatives():
    X, y, G = sample(20_000, 20)
    model = DerivativeGP(X, y, grad=G)
    for work in model.loss, lambda: quiet_fit(model), lambda: model.posterior(X[:1]):
        with pytest.raises(MemoryError, match=r"420,000 rows.*GiB.*vecchia.*MultiSubmodel"):
            work()


def test_the_nugget_rises_only_as_needed():
    K = torch.stack([torch.eye(2), torch.tensor([[1, 1 + 2**-20], [1 + 2**-20, 1]])]).double()
    before, ones = K.clone(), torch.ones(2, 2).double()
    _, nugget = cholesky.factorise(K, 0 * ones, ones, 1e-13)
    close(nugget.log10(), [[-13], [-6]])
    assert torch.equal(K, before)


def test_the_basis_of_the_span_is_torchs_own_even_for_dependent_points():
    A = normal(3, 9, 4)
    A[0, :, 2], A[1, :, 0] = A[0, :, 1], 0
    for pair in zip(span._thin_qr(A), torch.linalg.qr(A), strict=True):
        close(*pair)

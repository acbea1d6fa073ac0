"""Inequalities."""

import numpy as np
import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from scipy import stats

from gpytorch_degp import Bounded, DerivativeGP, MultiSubmodel, Observed, Partial, laplacian
from gpytorch_degp.solvers.truncation import sites_for, truncated_moments

from ..helpers import (
    close,
    moments,
    normal,
    plain_fit,
    quiet_fit,
    raw_model,
    rmse,
    sample,
    tensor,
    uniform,
)

GRID = torch.linspace(0, 1, 200, dtype=torch.float64)[:, None]
RISING = Bounded(Partial(0), torch.linspace(0, 1, 40), lower=0)


def test_one_bound_has_the_exact_moments():
    model = raw_model(GRID[:0], GRID[:0], derivatives=[Bounded(Partial(0), [[0.0]], lower=0)])
    posterior = model.posterior([[0.0]], operators=Partial(0))
    close(torch.cat([posterior.mean, posterior.variance]), [[0.79788], [0.36338]], 5e-6)


def test_truncated_moments_agree_with_scipy():
    a = tensor([-np.inf, 0, -1, 2, -9, 20, -np.inf])
    b = tensor([np.inf, np.inf, 0.5, 2.1, -8, np.inf, -3])
    close(torch.stack(truncated_moments(a, b)), np.array(stats.truncnorm.stats(a, b)), 1e-8)


def test_the_chance_of_the_bounds():
    covariance = tensor([[1, 0.6, 0.2], [0.6, 1, 0.5], [0.2, 0.5, 1]])
    mean, zero = tensor([-0.5, 0.3, -1]), tensor([0, 0, 0])
    expected = stats.multivariate_normal(-mean, covariance, seed=0).logcdf(zero)
    found = sites_for(mean, covariance, zero, zero + torch.inf, zero + 1e-4).log_chance
    assert found == pytest.approx(expected, abs=0.01)


def test_several_bounds_agree_with_rejection_sampling():
    X, y, points = tensor([[0.0], [2.5]]), tensor([0, 0.6]), tensor([[0.5], [1.2], [2]])
    operators = [Partial(), Partial(0) - 0.5 * Partial(0, 0)]
    bounds = [Bounded(operators[0], points, -0.2, 0.7), Bounded(operators[1], points, lower=-0.3)]
    draws = raw_model(X, y).posterior(points, operators=operators).rsample(torch.Size([100_000]))
    values, sums = draws.unbind(-1)
    kept = draws[((values > -0.2) & (values < 0.7) & (sums > -0.3)).all(-1)]
    model = raw_model(X, y, derivatives=bounds)
    expected = torch.stack([kept.mean(0), kept.std(0)])
    close(moments(model, points, operators), expected, 0.03)
    later = raw_model(X[:1], y[:1], derivatives=bounds[:1])
    moments(later, points)
    later = later.condition_on_observations(X[1:], y[1:], derivatives=bounds[1:])
    close(moments(later, points), moments(model, points), 1e-6)
    paths = draw_matheron_paths(model, torch.Size([2000]))(points)
    close(torch.stack([paths.mean(0), paths.std(0)]), expected[..., 0], 0.04)


def test_noisy_samples_of_a_monotone_function():
    def f(X):
        return (12 * (X[:, 0] - 0.5)).sigmoid()

    ratios = []
    for seed in range(3):
        X = uniform(25, 1, seed=seed)
        y = f(X) + 0.1 * normal(25, seed=seed)
        plain_fit(free := DerivativeGP(X, y))
        plain_fit(model := DerivativeGP(X, y, derivatives=[RISING]))
        assert np.diff(model.predict(GRID)).min() > 0 > np.diff(free.predict(GRID)).min()
        ratios.append(rmse(model, GRID, f(GRID)) / rmse(free, GRID, f(GRID)))
    assert stats.gmean(ratios) < 1


def test_exact_data_with_a_plateau_is_no_contradiction():
    X = torch.linspace(0, 1, 12, dtype=torch.float64)[:, None]
    y = (X[:, 0] - 0.5).clamp_min(0) ** 2
    quiet_fit(model := DerivativeGP(X, y, derivatives=[RISING], noise="exact"))
    close(tensor(model.predict(X)), y, 1e-4)
    assert model.predict(RISING.sides[0].X, Partial(0)).min() > -1e-3


def test_convex_and_positive_in_two_dimensions():
    X, y, _ = sample(12, 2, f=lambda X: (X - 0.4).square().sum(-1))
    points = uniform(40, 2, seed=1)
    bounds = [Bounded(Partial(), points, lower=0), Bounded(laplacian(2), points, lower=0)]
    quiet_fit(model := DerivativeGP(X, y + 0.05 * normal(12), 0.05**2, derivatives=bounds))
    assert model.predict(points, [Partial(), laplacian(2)]).min() > 0
    assert "bounds: 80" in repr(model)


@pytest.mark.parametrize(
    ("y", "others"),
    [
        (lambda X: 1 - X, [RISING]),
        (lambda X: X, [Bounded(Partial(), [[0.0]], lower=0.1)]),
        (lambda X: X**2, [Observed(Partial(0), [[1]], [2]), Bounded(Partial(0), [[1]], upper=1)]),
    ],
)
def test_bounds_that_contradict_exact_data(y, others):
    model = DerivativeGP(GRID[::40], y(GRID[::40]), derivatives=others, noise="exact")
    with pytest.raises(ValueError, match="bounds contradict the data, most of all"):
        quiet_fit(model)


def test_errors():
    with pytest.raises(ValueError, match="no limit"):
        Bounded(Partial(), GRID)
    with pytest.raises(ValueError, match="lower is above upper at point 100"):
        Bounded(Partial(), GRID, GRID[:, 0], 0.5)


def test_an_ensemble_takes_bounds():
    X, y, G = sample(6, 1, f=lambda X: (20 * (X[:, 0] - 0.6)).sigmoid())
    model = DerivativeGP(X, y, 1e-3, grad=G, grad_var=0.1, derivatives=[RISING])
    model.covar_module.base_kernel.lengthscale = 0.15
    assert MultiSubmodel(model, 2).predict(RISING.sides[0].X, Partial(0)).min() > 0

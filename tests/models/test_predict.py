"""`predict`, and a mean that other libraries can differentiate in their own ways."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch
from gpytorch.kernels import PeriodicKernel, RBFKernel
from scipy.optimize import approx_fprime, minimize
from torch.func import hessian as func_hessian
from torch.func import jacfwd, jacrev, vmap

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    Observed,
    Partial,
    WarpedKernel,
    gradient,
    hessian,
)
from gpytorch_degp.inference.written_out import crossing
from gpytorch_degp.models.posterior import Posterior
from gpytorch_degp.operators.rows import Rows

from .. import released
from ..helpers import (
    KINDS,
    close,
    fitted,
    moments,
    plain_fit,
    plainly_fitted,
    rmse,
    sample,
    tensor,
    uniform,
)
from ..zoo import DEFAULT_KERNEL, made, points_for


@pytest.mark.parametrize("name", [*DEFAULT_KERNEL, "span", "trend", "ensemble", "matern"])
def test_it_is_the_posterior_in_numpy(name):
    model = made(name)
    X, operators = points_for(model).numpy(), [Partial(1), Partial(), Partial(0)]
    expected = moments(model, X, operators).numpy()
    np.testing.assert_allclose(model.predict(X, operators, return_std=True), expected, 1e-9)
    np.testing.assert_allclose(model.predict(X), expected[0, :, 1], 1e-9, strict=True)
    for point in X[0], X[:1], list(X[0]), torch.tensor(X[0], requires_grad=True):
        np.testing.assert_allclose(
            model.predict(point, operators), expected[0, :1], 1e-8, strict=True
        )
        np.testing.assert_allclose(model.predict(point), expected[0, :1, 1], 1e-8, strict=True)
    is_written_out = name in [*DEFAULT_KERNEL, "span"] and name != "every term"  # warp and subspace
    assert (model.process().point_mean is not None) == is_written_out


@pytest.mark.parametrize("name", DEFAULT_KERNEL)
def test_the_mean_of_many_values_equals_the_general_one(name, monkeypatch):
    monkeypatch.setattr("gpytorch_degp.inference.kriging.FEW_STEPS", 0)
    monkeypatch.setattr("gpytorch_degp.inference.written_out.piece_size", lambda *_: 3)
    X = points_for(model := made(name))
    general = model.posterior(X, operators=[Partial(), Partial(0)]).mean[:, :1]
    close(model.posterior(X).plain_mean, general, 0, 1e-9)


@pytest.mark.parametrize("name", DEFAULT_KERNEL)
def test_the_covariances_of_ensembles_and_fields_equal_the_general_ones(name):
    X = points_for(model := made(name)).requires_grad_()

    def with_slopes(is_traced):
        cross = crossing(model.prior, model.data, is_traced)(Rows(X))
        return cross, torch.autograd.grad(cross.sin().sum(), X)[0]

    for pair in zip(with_slopes(False), with_slopes(True), strict=True):
        close(*pair, 1e-10, 1e-12)


@pytest.mark.parametrize("name", [*DEFAULT_KERNEL, "span", "directions"])
def test_the_quick_posterior_of_values_equals_the_general_one(name):
    X, y, G = sample(5, 2)
    along = Observed(Directional(rays := uniform(5, 2, seed=3)), X, (G * rays).sum(-1))
    model = DerivativeGP(X, y, derivatives=[along]) if name == "directions" else made(name)
    points = torch.stack([points_for(model), 0.9 * points_for(model)]).requires_grad_()

    def with_slopes(operators):
        found, k = model.posterior(points, operators=operators), len(operators)
        mean, joint = found.mean[..., 0], found.distribution.covariance_matrix[:, ::k, ::k]
        total = mean.sin().sum() + found.variance[..., 0].sum() + joint.square().sum()
        (first,) = torch.autograd.grad(total, points, create_graph=True)
        return mean, joint, first, torch.autograd.grad(first.square().sum(), points)[0]

    for pair in zip(with_slopes([Partial()]), with_slopes([Partial(), Partial(0)]), strict=True):
        close(*pair, 1e-6, 1e-6)


@pytest.mark.parametrize("name", [*DEFAULT_KERNEL, "span"])
def test_the_quick_posterior_of_slopes_equals_the_general_one(name):
    model = made(name)
    points = torch.stack([points_for(model), 0.9 * points_for(model)]).requires_grad_()
    ray = Directional(uniform(*points.shape[1:], seed=3))
    rows = model._rows(points, [Partial(1), Partial(), ray])

    def with_slopes(process):
        found = process.mean(rows), process.variance(rows), process.covariance(rows, rows)
        return *found, torch.autograd.grad(sum(part.sin().sum() for part in found), points)[0]

    quick = model.process()
    for pair in zip(with_slopes(quick), with_slopes(quick.traceable()), strict=True):
        close(*pair, 1e-6, 1e-6)


def test_one_point_is_checked_and_follows_the_parameters():
    model, x = made("values"), np.array([0.3, 0.6])
    before = model.predict(x)
    model.covar_module.base_kernel.raw_lengthscale.data += 0.5
    assert model.predict(x) == pytest.approx(model.posterior(x).mean[0].numpy()) != before
    with pytest.raises(ValueError, match="holds NaN"):
        model.predict(x * np.nan)
    with pytest.raises(ValueError, match="axis out of range"):
        model.predict(x, Partial(2))


@cache
def bowl(kind):
    X = 15 * uniform(20, 2) - 5
    return plainly_fitted(kind, X, X.square().sum(-1), grad=2 * X)


@KINDS
@pytest.mark.parametrize(
    "mean", [lambda m, x: m.predict(x)[0], lambda m, x: m.posterior(x).mean.item()]
)
def test_finite_differences_find_the_slope_and_the_minimum(kind, mean):
    model = bowl(kind)
    slope = approx_fprime(np.array([3.0, 3.0]), lambda x: mean(model, x))
    np.testing.assert_allclose(slope, [6, 6], rtol=1e-3)
    np.testing.assert_allclose(minimize(lambda x: mean(model, x), [3, 3]).x, 0, atol=1e-2)


def test_the_lattice_does_not_straighten_a_logarithm():
    x = torch.logspace(-8, 0, 14).double()
    model = fitted("full", x, x.log().square(), grad=2 * x.log() / x)
    test = torch.logspace(-8, -4, 9).double()[:, None]
    tracked = model.posterior(test.clone().requires_grad_()).mean
    close(model.posterior(test).mean, tracked, atol=1e-3)
    close(tracked, np.stack([model.predict(point) for point in test.numpy()]), atol=1e-3)


@pytest.mark.parametrize("name", ["every term", "ensemble", "rq", "matern", "composed", "warped"])
def test_function_transforms_on_a_fresh_model(name):
    def mean_of_a_fresh_model():
        model = made(name)
        return lambda x: model.posterior(x).mean.sum()

    X = points_for(reference := made(name))
    d = X.shape[-1]
    slopes = reference.posterior(X, operators=gradient(d)).mean
    curvature = reference.posterior(X[0], operators=hessian(d)).mean[0]
    close(vmap(mean_of_a_fresh_model())(X), reference.posterior(X).mean[:, 0], 1e-7)
    close(jacfwd(mean_of_a_fresh_model())(X), slopes, 1e-6)
    close(vmap(jacrev(mean_of_a_fresh_model()))(X), slopes, 1e-6)
    each = vmap(mean_of_a_fresh_model())
    close(jacrev(lambda X: each(X).sum())(X), slopes, 1e-6)
    close(func_hessian(mean_of_a_fresh_model())(X[0])[*torch.triu_indices(d, d)], curvature, 1e-5)


def test_a_fitted_model_serves_as_a_mean():
    def coarse(X):
        return (6 * X[:, 0]).sin() * X[:, 1]

    X, y, G = sample(25, 2, f=coarse)
    base = DerivativeGP(X, y, grad=G)
    plain_fit(base)
    before = {name: value.clone() for name, value in base.state_dict().items()}
    (X, y, G), test = (sample(n, 2, n, lambda X: coarse(X) + 0.2 * X[:, 0]) for n in (5, 50))
    model = DerivativeGP(X, y, grad=G, mean_module=base, normalize=False)
    plain_fit(model)
    assert rmse(model, *test[:2]) < 0.01
    assert all(value.equal(before[name]) for name, value in base.state_dict().items())


def test_calling_the_model_costs_no_joint_covariance(monkeypatch):
    model, X = made("default"), uniform(6, 2, seed=1)
    close(model(X).covariance_matrix, model.posterior(X).distribution.covariance_matrix)
    assert (model.likelihood(model(X) * 2).sample(torch.Size([3]))).shape == (3, 6)
    monkeypatch.setattr(Posterior, "distribution", property(lambda _: pytest.fail("factorised")))
    close(torch.stack([model(X).mean, model(X).stddev]), moments(model, X)[..., 0])


class Stretch(torch.nn.Module):
    def __init__(self, factors):
        super().__init__()
        self.factors = factors

    def forward(self, X):
        return X * self.factors


@pytest.mark.parametrize("holder", [Stretch, lambda factors: lambda X: X * factors])
def test_a_change_to_a_feature_maps_own_tensor_is_noticed(holder):
    def with_factors(factors):
        return released.with_kernel(WarpedKernel(RBFKernel(), holder(factors)))

    model, X = with_factors(factors := tensor([2, 3])), uniform(4, 2, seed=1)
    moments(model, X)
    factors[0] = 4
    close(moments(model, X), moments(with_factors(tensor([4, 3])), X))


def test_threads_predict_from_one_periodic_model():
    model, X = released.with_kernel(PeriodicKernel()), uniform(40, 5, 2)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda points: moments(model, points, gradient(2)), X))
    close(torch.stack(found, 1), moments(model, X, gradient(2)), 1e-7)

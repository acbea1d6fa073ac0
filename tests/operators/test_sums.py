"""Sums of operators, as predictions and as data."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.sampling import IIDNormalSampler
from gpytorch.kernels import RBFKernel

from benchmarks import knowledge
from gpytorch_degp import (
    DerivativeGP,
    DerivativeKernel,
    Directional,
    Observed,
    Partial,
    Trend,
    laplacian,
    observe,
)

from ..helpers import (
    VALUE,
    autograd_covariance,
    build,
    close,
    fitted,
    moments,
    normal,
    quiet_fit,
    raw_model,
    rbf,
    rmse,
    sample,
    smooth,
    uniform,
    with_lengthscale,
)
from ..zoo import made, points_for

PARTS = [VALUE, Partial(0), Partial(1, 1), Directional([0.3, -1.2])]


def combined(weights, parts=PARTS):
    return sum(c * part for c, part in zip(weights.unbind(-1), parts, strict=True))


def mixing(weights):
    """The matrix that takes `PARTS` at each point to their sum there."""
    return torch.block_diag(*weights[:, None])


def test_covariances_agree_with_autograd():
    X, weights = uniform(3, 2), normal(3, 4)
    W, parts = mixing(weights), autograd_covariance(rbf(0.7), X, PARTS, X, PARTS)
    kernel = DerivativeKernel(with_lengthscale(RBFKernel(), 0.7), [combined(weights)])
    close(kernel.forward(X, X), W @ parts @ W.mT)
    close(kernel.forward(X, X, diag=True), (W @ parts @ W.mT).diagonal())


@pytest.mark.parametrize("name", ["every term", "warped ensemble", "trend", "conditioned"])
def test_predictions_are_sums_of_those_of_the_terms(name):
    model, weights = made(name), normal(4, 4)
    X, parts = points_for(model), [*PARTS[:3], Partial(1)]
    whole, W = model.posterior(X, operators=parts), mixing(weights)
    found = model.posterior(X[None], operators=[combined(weights, parts), Partial(0)])
    covariance = W @ whole.distribution.covariance_matrix @ W.mT
    close(found.mean[0], torch.stack([W @ whole.mean.flatten(), whole.mean[:, 1]], -1), 1e-7)
    close(found.variance[0, :, 0], covariance.diagonal(), 1e-7, 1e-6)
    close(found.distribution.covariance_matrix[0, ::2, ::2], covariance, 1e-7, 1e-6)


def test_data_agrees_with_the_written_out_posterior():
    X, y, _ = sample(3, 2)
    inner, weights, results, test = (
        uniform(4, 2, seed=1),
        normal(4, 4),
        normal(4),
        uniform(2, 2) / 2,
    )
    law = Observed(combined(weights), inner, results, var=0.01)
    points, W = (
        torch.cat([X, test, inner]),
        torch.block_diag(*[torch.eye(4)[:1]] * 5, mixing(weights)),
    )
    K = W @ autograd_covariance(rbf(0.6), points, PARTS, points, PARTS) @ W.mT
    seen, new = [0, 1, 2, 5, 6, 7, 8], [3, 4]
    noisy = K[seen][:, seen] + torch.tensor([0] * 3 + [0.01] * 4, dtype=K.dtype).diag()
    gain = torch.linalg.solve(noisy, K[seen][:, new]).mT
    variance = (K[new][:, new] - gain @ K[seen][:, new]).diagonal()
    expected = torch.stack([gain @ torch.cat([y, results]), variance.sqrt()])[..., None]
    close(moments(raw_model(X, y, derivatives=[law], lengthscale=0.6), test), expected)
    moments(before := raw_model(X, y, lengthscale=0.6), test)
    close(moments(before.condition_on_observations(X[:0], y[:0], None, [law]), test), expected)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("full", {"mean_module": Trend(1)}), ("full", {"solver": "iterative"}), ("ensemble", {})],
)
def test_a_sum_in_any_units_is_matched(kind, options):
    def f(X):
        return 500 + 100 * smooth(X / 30)

    X, inner = 30 * uniform(8, 2), 30 * uniform(7, 2, seed=1)
    operator = laplacian(2) + inner[:, 0] / 900 * VALUE
    (law,) = observe(f, inner, operator)
    model = build(kind, X, f(X), derivatives=[law, *observe(f, X, Partial(0))], **options)
    model.covar_module.base_kernel.lengthscale = 0.3
    close(model.posterior(inner, operators=operator).mean[:, 0], law.values, 1e-4)
    assert "7 sums of operators" in repr(model)


def test_large_data_in_tiles_has_the_loss_of_its_terms():
    X, y, G = sample(280, 2)
    plain = DerivativeGP(X, y, 0.01, grad=G, grad_var=0.01)
    sums = [Observed(Partial(i) + 0 * Partial(0, 0), X, G[:, i], 0.01) for i in range(2)]
    models = plain, DerivativeGP(X, y, 0.01, derivatives=sums)
    for model in models:
        model.loss().backward()
    close(*(model.covar_module.base_kernel.raw_lengthscale.grad for model in models), 1e-6)


def test_sums_have_their_own_noise():
    X, y, _ = sample(10, 2)
    (law,) = observe(smooth, inner := uniform(30, 2, seed=1), laplacian(2))
    noisy = Observed(law.operator, inner, law.values + 0.3 * normal(30))
    model = DerivativeGP(X, y, derivatives=[noisy])
    assert list(quiet_fit(model, consider=()).noise) == ["sums"]
    posterior = model.posterior(inner, None, True, operators=[law.operator, Partial(0)])
    assert 0.2 < posterior.noise[0, 0].sqrt() < 0.7 and posterior.noise[0, 1] == 0
    alone = fitted("full", X, y, consider=())
    assert rmse(model, inner, smooth(inner)) < rmse(alone, inner, smooth(inner)) / 2
    fantasy = model.fantasize(inner[:2], IIDNormalSampler(torch.Size([3])), operators=law.operator)
    assert fantasy.posterior(X).mean.shape == (3, 10, 1)


@pytest.mark.parametrize(
    ("operator", "value", "slope", "solution"),
    [
        (Partial(0, 0) + 4 * VALUE, 0, 2, lambda t: np.sin(2 * t)),
        (Partial(0) + VALUE, 2, np.nan, lambda t: 2 * np.exp(-t)),
    ],
)
def test_an_initial_value_problem(operator, value, slope, solution):
    t = np.linspace(0, 5, 25)
    model = DerivativeGP([0], [value], grad=[[slope]], derivatives=[Observed(operator, t, 0 * t)])
    quiet_fit(model)
    mean, std = model.predict(t, return_std=True)
    assert np.abs(mean - solution(t)).max() < 1e-3 and std.max() < 1e-2


def test_coefficients_of_any_type():
    X, y, _ = sample(5, 2)
    frame, c = pd.DataFrame(X.numpy(), index=list("abcde")), np.arange(1.0, 6)
    model = DerivativeGP(frame, y)
    expected = c * model.predict(X, Partial(0))[:, 0] - model.predict(X) / 2
    for factor in c, c[:, None], torch.tensor(c), list(c), pd.Series(c, frame.index)[::-1]:
        found = model.predict(frame, factor * Partial(0) - VALUE / 2)[:, 0]
        np.testing.assert_allclose(found, expected)
    vanishing = Observed(np.array([0, 1]) * laplacian(2), X[:2], [0, 1])
    assert len(DerivativeGP(X, y, derivatives=[vanishing]).data) == 6


def test_errors():
    X, y, _ = sample(5, 2)
    with pytest.raises(ValueError, match=r"coefficient has shape \(3,\)"):
        Observed(torch.ones(3) * Partial(0), X, y)
    with pytest.raises(ValueError, match="NaN"):
        torch.nan * Partial(0)
    with pytest.raises(TypeError, match="cannot be multiplied"):
        Partial(0) * Partial(1)
    with pytest.raises(ValueError, match="cannot take sums"):
        DerivativeGP(X, y + 9, derivatives=[Observed(laplacian(2), X, y)], output_warp="log")


@pytest.mark.parametrize(("problem", "most"), [(knowledge.poisson, 1e-3), (knowledge.heat, 0.1)])
def test_equations(problem, most):
    error, coverage, without = problem(0)
    assert error < most * min(without, 1) and coverage >= 0.8

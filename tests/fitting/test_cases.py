"""Worked examples, within 15% of the figures of JetGP, lsqfitgp and OpenTURNS."""

import math

import pytest
import torch
from gpytorch.kernels import MaternKernel
from gpytorch.means import ZeroMean

from gpytorch_degp import DerivativeGP, Observed, Partial, Trend, gradient, observe

from ..helpers import (
    VALUE,
    close,
    mean_derivative,
    quiet_fit,
    raw_model,
    scaled,
    tensor,
    with_lengthscale,
)
from .cases import CASES

SLACK = 1.15


@pytest.mark.parametrize("name", CASES)
def test_default_settings_are_within_15_percent_of_the_figure_and_match_the_data(name):
    case = CASES[name]
    model = case.model()
    assert quiet_fit(model).noise == {}
    assert case.error(model) <= SLACK * case.figure
    for data in case.derivatives + observe(case.f, case.X, VALUE):
        tolerance = 1e-4 * max(1, data.values.abs().max())
        if name == "G":  # the slopes across the gradient are zero, among slopes of over 100
            tolerance = 1e-3
        close(model.posterior(data.X, operators=data.operator).mean[:, 0], data.values, tolerance)
        close(mean_derivative(model, data.X, data.operator), data.values, tolerance)
    if name == "G":
        close(model.posterior([[0.5, 1]], operators=gradient(2)).mean, [[-16, 15]], atol=2e-3)
    for axis, figure in {"H": {1: 4.03e-3}, "I": {0: 9.9e-3, 1: 3.2e-2}}.get(name, {}).items():
        assert case.error(model, Partial(axis)) <= SLACK * figure


def test_a_known_maximum():
    X = tensor([-5, -4, -3, 3, 4, 5])
    known = [Observed(Partial(0), [0.0], [0.0]), Observed(Partial(0, 0), [0.0], [-1.0], var=0.09)]
    model = raw_model(X, X.cos(), 0.01, derivatives=known, lengthscale=2)
    posterior = model.posterior([[0], [1]], operators=[VALUE, Partial(0), Partial(0, 0)])
    close(posterior.mean, [[0.399411, 0, -0.773695], [0.046811, -0.639260, -0.385468]], 1e-6)
    close(posterior.variance.sqrt(), [[0.4975, 0, 0.239415], [0.407004, 0.195948, 0.138292]], 1e-6)


def kriging(degree):
    X = tensor([1, 3, 4, 6, 7.9, 11, 11.5])
    kernel = scaled(with_lengthscale(MaternKernel(1.5), 1.27453), 0.822263**2)
    return DerivativeGP(X, X.sin(), covar_module=kernel, mean_module=Trend(degree), normalize=False)


@pytest.mark.parametrize(
    ("degree", "mean", "variance"),
    [
        (0, [0.499249, -0.640526, -0.013584], [0.455366, 0.268807, 0.500605]),
        (1, [0.836408, -0.623725, -0.161238], [0.560987, 0.269069, 0.520861]),
    ],
)
def test_universal_kriging(degree, mean, variance):
    posterior = kriging(degree).posterior([[0], [5], [9.5]])
    close(posterior.mean[:, 0], mean, 1e-5)
    close(posterior.variance[:, 0], variance, 1e-5)


def test_maximum_likelihood_with_a_trend():
    model = kriging(0)
    model.covar_module.base_kernel.lengthscale = 5
    quiet_fit(model)
    close(model.covar_module.base_kernel.lengthscale, [[1.2745]], 1e-3)
    close(model.covar_module.outputscale.sqrt(), 0.76126, 1e-4)
    close(model.posterior([[1e3]]).mean, [[0.007367]], 1e-4)


def test_a_missing_slope_is_not_a_zero_slope():
    model = raw_model([[0]], [0], grad=[[math.nan]])
    close(model.posterior([[0]], operators=gradient(1)).variance, [[1]])
    close(model.posterior([[0.5]]).variance, [[0.22120]], 1e-5)


@pytest.mark.parametrize(("d", "mean", "variance"), [(1, 0.60653, 0.63212), (2, 0.36788, 0.86466)])
def test_a_single_derivative(d, mean, variance):
    data = [Observed(Partial(*range(d)), torch.zeros(1, d), [1])]
    model = raw_model(torch.zeros(0, d), torch.zeros(0), derivatives=data, mean_module=ZeroMean())
    posterior = model.posterior(torch.ones(1, d))
    close(torch.cat([posterior.mean, posterior.variance]), [[mean], [variance]], 1e-5)

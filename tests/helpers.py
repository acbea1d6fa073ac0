"""Data and independent oracles for the tests."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ZeroMean

from gpytorch_degp import DerivativeGP, Directional, MultiSubmodel, Partial, fit

tensor = partial(torch.tensor, dtype=torch.float64)
quiet_fit = partial(fit, progress=False)
KINDS = pytest.mark.parametrize("kind", ["full", "ensemble"])


def close(actual, expected, atol=1e-9, rtol=1e-9):
    expected = torch.as_tensor(expected, dtype=torch.float64)
    torch.testing.assert_close(actual.detach(), expected.detach(), atol=atol, rtol=rtol)


def uniform(*shape, seed=0):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def smooth(X):
    return (
        torch.sin(3 * X[..., 0])
        + X[..., X.shape[-1] // 2] * torch.cos(2 * X[..., -1])
        + X.square().mean(-1)
    )


def with_gradient(f, X):
    X = X.clone().requires_grad_()
    y = f(X)
    return X.detach(), y.detach(), torch.autograd.grad(y.sum(), X)[0]


def sample(n, d, seed=0, f=smooth):
    return with_gradient(f, uniform(n, d, seed=seed))


def rmse(model, X, y):
    return float((model.posterior(X).mean[:, 0] - y).square().mean().sqrt())


def with_lengthscale(kernel, lengthscale):
    kernel = kernel.double()
    kernel.lengthscale = tensor(lengthscale)
    return kernel


def scaled(kernel, variance):
    kernel = ScaleKernel(kernel).double()
    kernel.outputscale = tensor(variance)
    return kernel


def raw_model(X, y, *args, lengthscale=1.0, **options):
    """Zero mean, an RBF of variance 1, exact data and raw units."""
    kernel = with_lengthscale(RBFKernel(), lengthscale)
    defaults = {"covar_module": kernel, "mean_module": ZeroMean(), "noise": "exact"}
    return DerivativeGP(X, y, *args, normalize=False, **{**defaults, **options})


def build(kind, X, y, *args, groups=3, **options):
    model = DerivativeGP(X, y, *args, **options)
    return model if kind == "full" else MultiSubmodel(model, groups)


def fitted(kind, *args, consider=None, **options):
    model = build(kind, *args, **options)
    quiet_fit(model, consider=consider)
    return model


def plain_fit(model, *args, **options):
    """`fit` without its search through terms and warps. It still decides on noise and trust."""
    model.warp.automatic = model.chooses_output_warp = False
    return quiet_fit(model, *args, consider=(), **options)


def plainly_fitted(kind, *args, **options):
    plain_fit(model := build(kind, *args, **options))
    return model


def moments(model, X, operators=None):
    posterior = model.posterior(X, operators=operators)
    return torch.stack([posterior.mean, posterior.variance.sqrt()])


def well_conditioned(kind="full", n=9, d=2, **options):
    """Unfitted, with a lengthscale short enough for results to agree to many digits."""
    X, y, G = sample(n, d)
    model = build(kind, X, y, grad=G, **options)
    model.covar_module.base_kernel.lengthscale = 0.3
    return model


def differentiate(result, x, operator, i=0):
    """`operator`, as at point i, applied to a scalar `result` by reverse-mode autograd."""
    if isinstance(operator, Directional):
        rays = [ray if ray.ndim == 1 else ray[i] for ray in operator.rays]
    else:
        rays = torch.eye(x.shape[-1], dtype=x.dtype)[list(operator.axes)]
    for ray in rays:
        result = (torch.autograd.grad(result + 0 * x.sum(), x, create_graph=True)[0] * ray).sum()
    return result


def autograd_covariance(formula, X1, operators1, X2, operators2):
    """The covariance matrix, one entry at a time, from a written-out k(x, x′)."""
    rows = []
    for i, x1 in enumerate(X1):
        for left in operators1:
            rows.append([])
            for j, x2 in enumerate(X2):
                a, b = x1.clone().requires_grad_(), x2.clone().requires_grad_()
                partly = differentiate(formula(a, b), a, left, i)
                rows[-1] += [differentiate(partly, b, right, j).item() for right in operators2]
    return tensor(rows)


def rbf(lengthscale):
    return lambda a, b: torch.exp(-((a - b) / tensor(lengthscale)).square().sum() / 2)


def mean_derivative(model, X, operator):
    """`operator` applied to the predicted surface by autograd, one point at a time."""
    points = [x.clone().requires_grad_() for x in X]
    means = [model.posterior(x[None]).mean.sum() for x in points]
    return tensor([differentiate(means[i], x, operator, i).item() for i, x in enumerate(points)])


VALUE = Partial()


def run(program, cwd):
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=cwd, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

"""`SymmetricKernel`."""

from itertools import permutations, product

import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from gpytorch_degp import DerivativeGP, DerivativeKernel, Partial, SymmetricKernel, WarpedKernel

from ..helpers import (
    VALUE,
    autograd_covariance,
    close,
    moments,
    quiet_fit,
    rbf,
    rmse,
    tensor,
    uniform,
    with_gradient,
    with_lengthscale,
)

CYCLE, OPERATORS = [[1, 2, 0]], [VALUE, Partial(0), Partial(1, 2)]
GROUP = [[0, 1, 2], [1, 2, 0], [2, 0, 1]]


def matern(a, b):
    r = (5 * (a - b).square().sum()).sqrt() / 0.7
    return (1 + r + r**2 / 3) * (-r).exp()


def through(feature_map):
    kernel = WarpedKernel(with_lengthscale(RBFKernel(), 0.7), feature_map)
    return kernel, lambda a, b: rbf(0.7)(feature_map(a[None]), feature_map(b[None]))


@pytest.mark.parametrize(
    ("inner", "formula", "invariant"),
    [
        (with_lengthscale(MaternKernel(), 0.7), matern, True),
        (with_lengthscale(RBFKernel(ard_num_dims=3), [0.7] * 3), rbf(0.7), False),
        (*through(lambda X: X * X.roll(1, -1)), True),
        (*through(lambda X: X[:, :2].sin()), False),
    ],
)
def test_the_average_over_the_group(inner, formula, invariant):
    def averaged(a, b):
        return sum(formula(a[p], b[q]) for p, q in product(GROUP, GROUP)) / 9

    kernel, X1, X2 = SymmetricKernel(inner, CYCLE), uniform(1, 3), uniform(2, 3, seed=1)
    expected = autograd_covariance(averaged, X1, OPERATORS, X2, OPERATORS)
    close(DerivativeKernel(kernel, OPERATORS)(X1, X2).to_dense(), expected)
    close(kernel(X1, X2).to_dense(), expected[::3, ::3])
    assert kernel.is_invariant(X1) == invariant


def test_a_model_is_symmetric_though_its_columns_have_different_ranges():
    def f(X):
        return (2 * X).sin().prod(-1) + X.square().sum(-1)

    X, y, G = with_gradient(f, uniform(8, 3) * tensor([1, 0.7, 0.9]))
    kernel = SymmetricKernel(RBFKernel(), list(permutations(range(3))))
    model = DerivativeGP(X, y, grad=G, covar_module=ScaleKernel(kernel))
    plain = DerivativeGP(X, y, grad=G, covar_module=ScaleKernel(RBFKernel()))
    quiet_fit(model), quiet_fit(plain)
    test = uniform(50, 3, seed=1)
    close(moments(model, test), moments(model, test[:, [1, 0, 2]]), 1e-5)
    assert rmse(model, test, f(test)) < rmse(plain, test, f(test)) / 10
    paths = draw_matheron_paths(model, torch.Size([2]))
    close(paths(test), paths(test[:, [2, 1, 0]]), 1e-5)


def test_errors():
    X = uniform(5, 3)
    with pytest.raises(ValueError, match="exactly once"):
        SymmetricKernel(RBFKernel(), [[0, 0, 1]])
    with pytest.raises(ValueError, match="more than 720"):
        SymmetricKernel(RBFKernel(), [[1, 0, *range(2, 9)], [*range(1, 9), 0]])
    with pytest.raises(ValueError, match="permutes 2 columns; expected 3"):
        DerivativeGP(X, X[:, 0], covar_module=SymmetricKernel(RBFKernel(), [[1, 0]]))
    with pytest.raises(ValueError, match="SymmetricKernel: it would undo the symmetry"):
        DerivativeGP(X, X[:, 0], covar_module=SymmetricKernel(RBFKernel(), CYCLE), warp="asinh")
    with pytest.raises(ValueError, match="constructor's covar_module"):
        DerivativeGP(X, X[:, 0]).covar_module = SymmetricKernel(RBFKernel(), CYCLE)

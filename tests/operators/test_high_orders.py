"""Past third order, the terms of the chain and product rules are merged and batched."""

import pytest
from gpytorch.kernels import RBFKernel, RQKernel

from gpytorch_degp import Directional, Partial
from gpytorch_degp.kernels import covariance
from gpytorch_degp.operators.rows import Rows
from gpytorch_degp.prior.terms import Form

from ..helpers import close, mean_derivative, normal
from ..released import with_kernel
from ..zoo import made, points_for, with_terms

MIXED, RAYS = Partial(0, 0, 0, 1), Directional(*normal(2, 2)[[0, 1, 0, 0]])
CASES = {
    "input warp": (lambda: made("asinh"), RAYS),
    "output warp": (lambda: made("logarithm"), MIXED),
    "subspace": (lambda: with_terms(Form(additive=True, subspace=1), None, warp="asinh"), MIXED),
    "ensemble": (lambda: made("ensemble"), RAYS),
    "product": (lambda: with_kernel(RBFKernel() * RQKernel(), train_Yvar=1, grad_var=1), MIXED),
}


@pytest.mark.parametrize("name", CASES)
def test_it_changes_nothing(name, monkeypatch):
    def results():
        posterior = model.posterior(X, operators=operator)
        return [posterior.mean, posterior.variance, posterior.distribution.covariance_matrix]

    model, operator = CASES[name][0](), CASES[name][1]
    X = points_for(model, 2)
    merged = results()
    close(merged[0][:, 0], mean_derivative(model, X, operator), rtol=1e-6)
    monkeypatch.setattr(Rows, "is_high_order", False)
    monkeypatch.setattr(covariance, "SMALL_BLOCK", 0)
    for found, expected in zip(merged, results(), strict=True):
        close(found, expected, rtol=1e-7)

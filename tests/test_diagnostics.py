"""The summary, and the gradient check."""

import pytest
import torch

from gpytorch_degp import (
    DerivativeGP,
    MultiSubmodel,
    Observed,
    Partial,
    check_gradients,
)

from .helpers import normal, sample, tensor


def test_the_summary_is_in_the_users_units():
    X, y, G = sample(6, 2)
    X = (X - X.amin(0)) / (X.amax(0) - X.amin(0)) * tensor([1000, 2])
    curvature = Observed(Partial(0, 0), X[:2], [1, 2], var=0.1)
    model = DerivativeGP(X, y, grad=G, derivatives=[curvature], warp="asinh")
    model.covar_module.base_kernel.lengthscale = tensor([0.25, 0.5])
    text = repr(MultiSubmodel(model, 2))
    assert "6 values, 12 derivatives of order 1, 2 derivatives of order 2" in text
    assert "values exact" in text and "order 2 as stated" in text and "warp: asinh" in text
    assert "[250, 1]" in text and "groups: 2" in text


def test_the_gradient_check_accuses_nothing_where_the_values_say_little():
    def f(X):
        w = torch.linspace(1, 0.2, 18).double()
        return ((2 * X - 1) @ w) ** 2 + torch.sin(3 * (2 * X[:, 0] - 1) * (2 * X[:, 1] - 1))

    X, y, G = sample(40, 18, f=f)
    check = check_gradients(DerivativeGP(X, y, grad=G))
    assert not check.problems and "Cannot tell" in repr(check)


X, Y, G = sample(30, 3)


@pytest.mark.parametrize(
    ("slopes", "problems"),
    [
        (G, {}),
        (G + 0.05 * normal(30, 3), {}),
        (G * tensor([1, -1, 1]), {1: "wrong sign"}),
        (G * tensor([10, 1, 1]), {0: "wrong scale; the derivatives are about 10"}),
        (G * tensor([1, 1, 0.5]), {2: "wrong scale"}),
        (G[:, [2, 1, 0]], {0: "seem to be in column 2", 2: "seem to be in column 0"}),
    ],
)
def test_the_gradient_check_names_the_inputs(slopes, problems):
    check = check_gradients(DerivativeGP(X, Y, grad=slopes))
    assert check.inputs == list(problems)
    assert all(text in check.problems[axis] for axis, text in problems.items())

"""Rare failures and systems, against closed forms."""

import numpy as np
import pytest
import torch
from scipy import stats

from gpytorch_degp import DerivativeGP, MultiOutputGP, fit, uq

from ..helpers import normal, plain_fit, rmse, sample, with_gradient

NORMAL, FEW = stats.norm(), {"samples": 2**15}


def model_of(f, n, d):
    X, y, G = with_gradient(f, 3 * normal(n, d))
    plain_fit(model := DerivativeGP(X, y, grad=G))
    return model


@pytest.mark.parametrize(
    ("f", "d", "limit", "truth", "radius"),
    [
        (lambda X: X.sum(-1) / 8**0.5, 8, 6, NORMAL.sf(6), 6),
        (lambda X: X[:, 0] ** 2, 3, 25, 2 * NORMAL.sf(5), 5),
        (lambda X: X.square().sum(-1), 3, 36, stats.chi2.sf(36, 3), 6),
    ],
)
def test_a_plane_two_sides_and_a_sphere(f, d, limit, truth, radius):
    found = uq.failure_probability(model_of(f, 12, d), [NORMAL] * d, above=limit, **FEW)
    assert abs(found.value - truth) < 3 * found.std < 0.2 * truth
    assert found.surrogate_std > 0
    assert np.linalg.norm(found.design_point) == pytest.approx(radius, rel=0.01)


def test_the_surrogates_error_is_that_of_a_shift_of_the_limit():
    """With one input, an error σ in f moves the probability by σ times the density over f′."""
    model = model_of(lambda X: X[:, 0] + 0.1 * X[:, 0].sin(), 5, 1)
    found = uq.failure_probability(model, [NORMAL], above=4.2)
    (x,), (_, (std,)) = found.design_point, model.predict(found.design_point, return_std=True)
    assert found.surrogate_std == pytest.approx(
        std * NORMAL.pdf(x) / (1 + 0.1 * np.cos(x)), rel=0.4
    )


def test_systems():
    X = 3 * normal(6, 2)
    Y, J = torch.column_stack([X, X[:, 0]]), torch.eye(2).double()[[0, 1, 0]].expand(6, 3, 2)
    units = torch.tensor([1, 1e6, 1])
    fit(model := MultiOutputGP(X, Y * units, grad=J * units[:, None]), consider=())
    limits, (a, b) = {"above": {0: 3.0}, "below": [None, -3.5e6, None]}, NORMAL.sf([3, 3.5])
    for system, truth in ("series", a + b - a * b), ("parallel", a * b):
        found = uq.failure_probability(model, [NORMAL] * 2, system=system, **limits, **FEW)
        assert found.value == pytest.approx(truth, rel=0.07)
    np.testing.assert_allclose(found.design_point, [3, -3.5], atol=0.01)
    with pytest.raises(ValueError, match="system is 'both'"):
        uq.failure_probability(model, [NORMAL] * 2, above=1, system="both")


def test_the_expected_error_is_about_the_true_one():
    (X, y, G), test = sample(10, 3), sample(2000, 3, 1)[:2]
    plain_fit(model := DerivativeGP(X, y, grad=G))
    assert 0.5 < uq.expected_error(model, [(0, 1)] * 3) / rmse(model, *test) < 4

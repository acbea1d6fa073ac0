"""Dependent inputs, groups and pairs, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from gpytorch_degp import DerivativeGP, uq
from gpytorch_degp.uq.inputs import Distribution

from ..helpers import normal, plain_fit, with_gradient

COVARIANCE = np.array([[1.0, 0.6, 0], [0.6, 2.0, 0], [0, 0, 1.0]])
JOINT, PAIR = (stats.multivariate_normal(cov=C) for C in (COVARIANCE, COVARIANCE[:2, :2]))
FEW = {"samples": 2**12}


@pytest.fixture(scope="module")
def model():
    """a + b + ac. With that covariance, its parts have the variances 4.2 and 1."""
    X, y, G = with_gradient(lambda X: X[:, 0] * (1 + X[:, 2]) + X[:, 1], 2 * normal(12, 3))
    plain_fit(model := DerivativeGP(pd.DataFrame(X, columns=list("abc")), y, grad=G))
    return model


@pytest.mark.parametrize(
    "inputs",
    [
        JOINT,
        [PAIR, stats.norm()],
        {"c": stats.Normal(), ("a", "b"): PAIR},
        {("a", "b"): PAIR.rvs(50_000, 0), "c": stats.norm()},
        pd.DataFrame(JOINT.rvs(50_000, 0), columns=list("abc"))[["c", "a", "b"]],
    ],
)
def test_moments_and_slopes_under_each_spelling(model, inputs):
    assert uq.moments(model, inputs, **FEW).variance.value == pytest.approx(5.2, rel=0.04)
    slopes = uq.active_subspace(model, inputs, samples=2**11).sensitivities.value
    assert slopes == pytest.approx([2, 2, 1], rel=0.08)


def test_student_dirichlet_and_bounds():
    Z = normal(100_000, 3).numpy()
    heavy = Distribution.of(stats.multivariate_t([1, 2], COVARIANCE[:2, :2], 10))(Z)
    np.testing.assert_allclose(np.cov(heavy.T), 1.25 * COVARIANCE[:2, :2], rtol=0.03)
    shares = Distribution.of([stats.dirichlet([1, 3]), (4, 6)])(Z[:, :2])
    np.testing.assert_allclose(shares.mean(0), [0.25, 0.75, 5], atol=0.01)
    assert Distribution.of(np.array([[0, 1], [2, 3], [4, 5]])).dim == 3


def test_a_failure_probability_is_that_of_plain_sampling(model):
    a, b, c = (table := JOINT.rvs(400_000, 1)).T
    for inputs in JOINT, table:
        found = uq.failure_probability(model, inputs, above=4, samples=2**15)
        assert found.value == pytest.approx(np.mean(a + b + a * c > 4), rel=0.06)


def test_groups(model):
    found = uq.sobol_indices(
        model, JOINT, groups={"pair": ["a", 1], "c": "c"}, second_order=True, **FEW
    )
    assert found.first_order.value == pytest.approx([4.2 / 5.2, 0], abs=0.03)
    assert found.total_order["c"].value == pytest.approx(1 / 5.2, abs=0.03)
    assert found.second_order["pair", "c"].value == pytest.approx(1 / 5.2, abs=0.03)
    assert "with pair" in repr(found)


def test_pairs(model):
    found = uq.sobol_indices(model, [stats.norm()] * 3, second_order=True, **FEW).second_order
    np.testing.assert_allclose(
        found.value, np.array([[0, 0, 1], [0, 0, 0], [1, 0, 0]]) / 3, atol=0.04
    )


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        (JOINT, {}, r"\['a', 'b'\] are dependent"),
        (JOINT, {"groups": [["a"], ["b", "c"]]}, "are dependent"),
        (JOINT.rvs(99), {"groups": [["a", "b"]]}, "are dependent"),
        (JOINT, {"groups": [["z"]]}, "groups has 'z'"),
        ([0, 1, 2], {"groups": [[0, 1], [1]], "second_order": True}, "share an input"),
        (PAIR, {}, "2 distributions; expected 3"),
        ({("a", "b", "c"): PAIR}, {}, "has 2 variables; expected 3"),
        ({("a", "b"): PAIR, "b": 1, "c": 1}, {}, "more than one"),
    ],
)
def test_errors(model, inputs, options, words):
    with pytest.raises(ValueError, match=words):
        uq.sobol_indices(model, inputs, **options)

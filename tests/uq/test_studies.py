"""Uncertainty studies, against closed forms and direct sampling."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from scipy import stats

from gpytorch_degp import MultiOutputGP, Partial, laplacian, uq

from ..helpers import VALUE, close, differentiate, fitted, raw_model, sample, tensor, with_gradient
from ..zoo import made, points_for

NAMES = ["a", "b", "c"]
INPUTS = {"c": 0.5, "b": stats.Uniform(a=0, b=1), "a": stats.uniform(0, 1)}
STUDIES = uq.moments, uq.sobol_indices, uq.active_subspace


def product(X):
    return X[:, 0] * (1 + X[:, 1]) + X[:, 2]


@pytest.fixture(scope="module")
def model():
    X, y, G = sample(14, 3, f=product)
    frame = pd.DataFrame(X.numpy(), columns=NAMES)
    return fitted("full", frame, pd.Series(y.numpy(), name="load"), grad=G, consider=())


def agrees(estimate, truth, tolerance):
    errors = np.abs(estimate.value - truth)
    return np.all(errors <= tolerance) and np.all(errors <= 4 * estimate.std + 1e-12)


def test_moments(model):
    found = uq.moments(model, INPUTS)
    assert agrees(found.mean, 1.25, 1e-4) and agrees(found.variance, 31 / 144, 1e-4)
    assert agrees(found.standard_deviation, math.sqrt(31) / 12, 1e-4)


def test_an_estimate_serves_as_a_number():
    estimate = uq.Estimate(1.5, 0.03, 0.04)
    assert float(estimate) == 1.5 and f"{estimate:.2f}" == "1.50 ± 0.05"


def test_a_failure_that_no_run_shows_is_called_an_extrapolation(model):
    highest = float(model.train_targets.max())
    seen, unseen = (
        uq.failure_probability(model, INPUTS, above=highest + gap, samples=1e3)
        for gap in (-0.01, 0.01)
    )
    assert seen.observed and "extrapolation" not in repr(seen)
    assert not unseen.observed and "extrapolation" in repr(unseen)


def test_sobol_indices(model):
    found = uq.sobol_indices(model, INPUTS, samples=2**13)
    assert agrees(found.first_order, np.array([27, 3, 0]) / 31, 3e-3)
    assert agrees(found.total_order, np.array([28, 4, 0]) / 31, 3e-3)
    assert found.total_order["b"].value == found.total_order[1].value == found.total_order.value[1]
    assert [line.split()[0] for line in repr(found).splitlines()] == ["first", *NAMES]


def test_active_subspace(model):
    found = uq.active_subspace(model, INPUTS)
    C = np.array([[7 / 3, 3 / 4, 0], [3 / 4, 1 / 3, 0], [0, 0, 0]]) / 12
    values, vectors = np.linalg.eigh(C)
    np.testing.assert_allclose(found.sensitivities.value, C.diagonal(), atol=1e-4)
    np.testing.assert_allclose(found.eigenvalues.value, values[::-1], atol=1e-4)
    np.testing.assert_allclose(found.eigenvectors.value[:, 0], abs(vectors[:, -1]), atol=1e-3)


def test_failure_probabilities(model):
    high, low = 0.2 - 1.8 * math.log(2 / 1.8), 0.1 * math.log(2)
    for limits, truth in ({"above": 2.3}, high), ({"above": 2.3, "below": 0.6}, high + low):
        result = uq.failure_probability(model, INPUTS, **limits)
        assert agrees(result, truth, 0.03 * truth)
        assert result.failed.mean() == pytest.approx(result.value)
    never = uq.failure_probability(model, INPUTS, above=9, samples=1000)
    assert never.value == 0 < never.std and "P(load > 9)" in repr(never)


def test_the_surrogates_part_is_the_posteriors_own_spread():
    X, y, G = with_gradient(lambda X: (3 * X[:, 0]).sin(), tensor([[0.1], [0.5]]))
    model = raw_model(X, y, grad=G, lengthscale=0.2)
    grid = torch.linspace(0, 1, 300).double()
    exact = float(model.posterior(grid).distribution.covariance_matrix.mean().sqrt())
    assert uq.moments(model, stats.uniform()).mean.surrogate_std == pytest.approx(exact, rel=0.25)
    draws = model.posterior(grid).rsample(torch.Size([2000]))[..., 0]
    found = uq.failure_probability(model, [stats.uniform()], above=0.5, samples=2**13)
    exact = float(((draws > 0.5).double().mean(-1) - found.value).square().mean().sqrt())
    assert found.surrogate_std == pytest.approx(exact, rel=0.3)


def test_inputs_far_outside_the_data_widen_the_error_bars():
    X, y, G = sample(12, 2, f=lambda X: (3 * X).sin().sum(-1))
    model = fitted("full", X, y, grad=G)
    near, far = (uq.moments(model, [stats.norm(0.5, s)] * 2, samples=2**12) for s in (0.1, 3))
    assert far.mean.std > 100 * near.mean.std
    assert (
        abs(far.mean.value) < 3 * far.mean.std
        and abs(far.variance.value - 1) < 3 * far.variance.std
    )


@pytest.mark.parametrize("name", ["every term", "warped ensemble", "knowing", "smooth"])
def test_every_structure(name):
    model = made(name)
    ranges = zip(model.scaling.lower.tolist(), model.scaling.span.tolist(), strict=True)
    inputs = [stats.uniform(*each) for each in ranges]
    if name == "knowing":
        inputs[2:] = stats.randint(0, 3), 1
    moments, indices, subspace = (study(model, inputs, samples=256) for study in STUDIES)
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(4000) if x == 1 else x.rvs(4000, rng) for x in inputs])
    direct = model.predict(X)
    assert abs(moments.mean.value - direct.mean()) < 0.1 * direct.std()
    for estimate in moments.variance, indices.total_order, subspace.eigenvectors:
        assert np.isfinite(estimate.value).all() and 0 < np.max(estimate.surrogate_std) < np.inf


@pytest.mark.parametrize("name", ["every term", "warped ensemble", "conditioned", "knowing"])
def test_the_derivatives_of_paths_are_those_of_their_values(name):
    model, operators = made(name), [VALUE, Partial(1), laplacian(2)]
    paths, X = draw_matheron_paths(model, torch.Size([2])), points_for(model, 1)
    found = paths(X.numpy(), operators=operators)
    assert found.shape == (2, 1, 3)
    value = paths((x := X[0].clone().requires_grad_())[None])[1, 0]
    own = [
        differentiate(value, x, each) for each in (VALUE, Partial(1), Partial(0, 0), Partial(1, 1))
    ]
    close(found[1, 0], torch.stack([*own[:2], own[2] + own[3]]), atol=1e-6, rtol=1e-6)


def test_results_are_repeatable_and_drawn_and_leave_the_random_state_alone(model):
    state = torch.get_rng_state()
    for study in (*STUDIES, lambda *a, **k: uq.failure_probability(*a, above=2, **k)):
        first, second = (study(model, INPUTS, samples=256) for _ in range(2))
        assert repr(first) == repr(second) and "±" in repr(first)
        ax = first.plot()
        ax.figure.canvas.draw()
        assert "load" in ax.get_xlabel() + ax.get_ylabel()
        plt.close(ax.figure)
    assert torch.equal(state, torch.get_rng_state())


def test_several_outputs():
    X, y, _ = sample(9, 2)
    model = MultiOutputGP(X, torch.stack([y, 2 * y], -1))
    one, two = uq.moments(model, [stats.uniform()] * 2, samples=64)
    assert two.variance.value == pytest.approx(4 * one.variance.value)


@pytest.mark.parametrize(
    ("inputs", "options", "words"),
    [
        ([stats.norm()], {}, "1 distributions; expected 3"),
        ({"a": 1, "b": 1}, {}, r"lacks the columns \['c'\]"),
        (INPUTS | {"d": 1}, {}, r"has \['d'\]"),
        (INPUTS | {"a": (0, 1, 2)}, {}, "input a is"),
        (INPUTS | {"a": (1, 0)}, {}, "bounds of a"),
        (INPUTS | {"b": stats.norm(0, -1)}, {}, "distribution of b gives NaN"),
        (INPUTS | {"a": stats.norm}, {}, "The input a is"),
        (INPUTS, {"samples": 3}, "samples is 3"),
        (INPUTS, {"above": None}, "expected one of them"),
        (INPUTS, {"below": 2}, "below less than above"),
    ],
)
def test_errors(model, inputs, options, words):
    with pytest.raises(ValueError, match=words):
        uq.failure_probability(model, inputs, **{"above": 1} | options)

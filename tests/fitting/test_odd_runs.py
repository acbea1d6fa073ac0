"""Results that the rest do not predict, but that may be right. None of them may be lost."""

import warnings

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks.functions import FUNCTIONS
from benchmarks.stress import hard_problem
from gpytorch_degp import DerivativeGP, DistrustWarning, leave_one_out, uq
from gpytorch_degp.inference.vecchia import method as vecchia

from ..helpers import close, moments, plain_fit, quiet_fit, sample, tensor, with_gradient


def design(n, d, seed):
    return tensor(stats.qmc.LatinHypercube(d, seed=seed).random(n))


def g(X):
    return (3 * X[:, 0] + X[:, 2]).sin() * X[:, 1].exp() + X[:, 2] ** 2


def misses(model, f, test):
    """The median error, and the share of the truth that is within the 95% intervals."""
    mean, std = moments(model, test)[..., 0]
    errors = (mean - f(test)).abs()
    return errors.median(), (errors < 1.96 * std).double().mean()


POINTS = design(25, 2, 1)
CENTRE = POINTS[(POINTS - 0.5).norm(dim=1).argmin()] + 0.01


def well(X):
    return (X - 0.3).square().sum(-1) - (-(X - CENTRE).square().sum(-1) / 2 / 0.04**2).exp()


@pytest.mark.parametrize("confirmed", [False, True])
def test_the_only_runs_in_a_well_are_matched_named_and_counted(confirmed):
    X, y, G = with_gradient(well, torch.cat([POINTS, CENTRE[None]])[: 25 + confirmed])
    model, test = DerivativeGP(X, y, grad=G), design(500, 2, 9)
    with pytest.warns(DistrustWarning, match="row 13.* are matched"):
        plain_fit(model)
    assert not model.structure.trust.outliers and leave_one_out(model).rmse > 0.01
    close(model.posterior(X).mean[:, 0], y, 1e-3)
    error, coverage = misses(model, well, test)
    assert error < 1e-4 and coverage > 0.8
    failure = uq.failure_probability(model, [stats.uniform()] * 2, below=-0.2, samples=4096)
    assert failure.observed and abs(failure.value - 0.0118) < 2 * failure.std
    if not confirmed:
        x, value, slope = with_gradient(well, CENTRE[None])
        assert misses(model.condition_on_observations(x, value, grad=slope), well, test)[1] > 0.8


@pytest.mark.parametrize("count", [2, 5])
def test_runs_that_were_written_as_zeros_do_not_spoil_the_rest(count):
    X, y, G = with_gradient(g, design(20, 3, 0))
    y[:count], G[:count] = 0, 0
    with pytest.warns(DistrustWarning):
        assert plain_fit(model := DerivativeGP(X, y, grad=G)).distrusted_rows == list(range(count))
    assert misses(model, g, design(500, 3, 9))[0] < 0.005


def test_the_steep_edge_of_a_square_root_is_kept():
    X = design(20, 2, 0)
    X[X[:, 0].argmin(), 0] = 1e-6
    X, y, G = with_gradient(f := lambda X: X[:, 0].sqrt() + X[:, 1].sin(), X)
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        quiet_fit(model := DerivativeGP(X, y, grad=G), consider=())
    test = design(300, 2, 9)
    assert not model.structure.trust.outliers
    assert (model.posterior(test).mean[:, 0] - f(test)).abs().max() < 0.1


@pytest.mark.parametrize(("n", "seed"), [(8, 4), (11, 2), (15, 0)])
def test_few_runs_on_a_shock_are_all_kept(n, seed):
    X, y, G = FUNCTIONS["Shock"].sample(n, seed)
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        plain_fit(model := DerivativeGP(X, y, grad=G))
    assert not model.structure.trust.outliers


def test_two_runs_past_a_step_confirm_each_other():
    X = design(20, 3, 0)
    edge = X.sum(-1).topk(3).values[1:].mean()
    X, y, G = with_gradient(lambda X: g(X) - 5 * (X.sum(-1) > edge), X)
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        plain_fit(model := DerivativeGP(X, y, grad=G))
    close(model.posterior(X).mean[:, 0], y, 1e-3)


def test_a_repeat_tells_which_value_is_wrong():
    X, y, _ = sample(15, 1)
    X, y = torch.cat([X, X[3:4]]), torch.cat([y, tensor([-999])])
    with pytest.warns(DistrustWarning, match="left out"):
        plain_fit(model := DerivativeGP(X, y))
    close(model.posterior(X[3:4]).mean[0], y[3:4], 1e-3)
    assert leave_one_out(model).set_aside == 1 and "1 set aside" in repr(leave_one_out(model))


def test_a_narrow_peak_in_large_data_is_kept(monkeypatch):
    monkeypatch.setattr(vecchia, "SUBSET_ROWS", 0)
    monkeypatch.setattr(vecchia, "PATCHES", (4, 4))
    X = design(300, 2, 0)
    top = X[7] + 0.003
    X, y, G = with_gradient(
        lambda X: g(X[:, [0, 1, 0]]) + (-1e4 * (X - top).square().sum(-1)).exp(), X
    )
    model = DerivativeGP(X, y, grad=G, solver="vecchia", neighbours=12)
    with pytest.warns(DistrustWarning, match="row 7.* are matched"):
        assert not plain_fit(model).noise
    close(model.posterior(X[:20]).mean[:, 0], y[:20], 1e-3)


@pytest.mark.parametrize("fault", ["swapped", "logarithm"])
def test_gradients_of_another_function_are_named(fault):
    X, y, G = with_gradient(g, design(20, 3, 0))
    slopes, inputs = (
        (G[:, [2, 1, 0]], [0, 2]) if fault == "swapped" else (G / (y[:, None] + 3), [0, 1, 2])
    )
    with pytest.warns(DistrustWarning):
        report = plain_fit(model := DerivativeGP(X, y, grad=slopes))
    assert report.distrusted_inputs == inputs
    close(model.posterior(X).mean[:, 0], y, 1e-3)


@pytest.mark.filterwarnings("ignore::gpytorch_degp.DistrustWarning")
@pytest.mark.parametrize("seed", [71, 159])
def test_a_wrong_gradient_that_bends_a_noisy_fit_is_found(seed):
    name, X, y, G, test, truth = hard_problem(seed)
    assert name.endswith("bad gradient")
    assert len(quiet_fit(model := DerivativeGP(X, y, grad=G)).distrusted_rows) == 1
    assert np.median(np.abs(model.predict(test) - truth.numpy())) < 0.01 * truth.std()

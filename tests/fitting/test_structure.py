"""`fit` finds a function's structure, says so, and keeps it."""

import ast

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from gpytorch_degp import DerivativeGP, MultiSubmodel, Observed, Partial
from gpytorch_degp.data.trust import Trust
from gpytorch_degp.fitting.problem import opened
from gpytorch_degp.inference.ensemble import Grouped
from gpytorch_degp.prior.terms import Form

from ..helpers import KINDS, build, close, moments, quiet_fit, rmse, sample, uniform
from ..released import ridge, rippled, separable


def exponential(X):
    return -torch.exp(5 * X[:, 0] * X[:, 1] - 4 * X[:, 2] + 2 * X[:, 1])


def plain_error(f, n, d, kind="full"):
    X, y, G = sample(n, d, f=f)
    model = build(kind, X, y, grad=G, output_warp=None, warp=None, noise="exact")
    quiet_fit(model, consider=())
    assert model.described() == "plain"
    return rmse(model, *sample(200, d, 1, f)[:2])


@pytest.mark.parametrize(
    ("f", "n", "d", "words"),
    [
        (separable, 14, 5, "additive in x0 to x4"),
        (ridge, 18, 10, "varies mostly along 2 directions"),
        (exponential, 16, 3, "logarithmic output"),
        (rippled, 25, 2, "rough"),
    ],
)
def test_it_is_found_named_and_saved(f, n, d, words):
    (X, y, G), (test, truth, _) = sample(n, d, f=f), sample(200, d, 1, f)
    model, again = DerivativeGP(X, y, grad=G), DerivativeGP(X, y, grad=G)
    report = quiet_fit(model)
    assert words in report.structure and words in repr(model)
    plain = max(score for name, score in report.candidates if name.startswith("plain"))
    assert report.candidates[0][1] == 0 > plain
    assert rmse(model, test, truth) < 0.1 * plain_error(f, n, d)
    again.load_state_dict(model.state_dict())
    assert again.structure == model.structure
    close(moments(again, test), moments(model, test))


def test_an_ensemble_finds_it_too():
    X, y, G = sample(30, 3, f=separable)
    model = build("ensemble", X, y, grad=G)
    assert "additive" in quiet_fit(model).structure
    error = rmse(model, *sample(200, 3, 1, separable)[:2])
    assert error < 0.1 * plain_error(separable, 30, 3, "ensemble")


def test_a_bowl_in_400_inputs_from_10_points():
    X, y, G = sample(10, 400, f=lambda X: X.square().sum(-1))
    model, test = DerivativeGP(X, y, grad=G), uniform(100, 400, seed=1)
    assert "quadratic trend" in quiet_fit(model).structure
    truth = test.square().sum(-1)
    assert rmse(model, test, truth) < 0.1 * truth.std()


@KINDS
def test_the_user_can_limit_the_search_or_name_a_structure(kind):
    X, y, G = sample(10, 3, f=separable)
    model = build(kind, X, y, grad=G, warp=None, output_warp=None)
    quiet_fit(model, consider=["subspace"], require="rough")
    assert model.structure.form.rough and not model.structure.form.additive
    with pytest.raises(ValueError, match="consider has 'cubic'; expected some of additive"):
        quiet_fit(model, consider=["cubic"])


def test_a_given_kernel_and_only_lone_derivatives_switch_the_choices_off():
    X, y, G = sample(12, 3, f=exponential)
    given = DerivativeGP(X, y, grad=G, covar_module=ScaleKernel(RBFKernel()))
    assert quiet_fit(given).structure == "plain" and given.structure.form == Form()
    with pytest.raises(ValueError, match="require needs the default kernel"):
        quiet_fit(given, require=["additive"])
    x, _, slope = sample(1, 3, 1, exponential)
    lone = DerivativeGP(X, y, derivatives=[Observed(Partial(0), x, slope[:, 0])])
    quiet_fit(lone, consider=())
    assert not lone.structure.output_warp


def test_printed_lengthscales_allow_for_the_terms():
    X, y, G = sample(15, 2, f=lambda X: (9 * X[:, 0]).sin() + X[:, 1] ** 2)
    quiet_fit(model := DerivativeGP(X, y, grad=G), require=["additive"], consider=())
    fast, slow = ast.literal_eval(repr(model).split("with all its terms, ")[1].splitlines()[0])
    assert fast < slow / 2


def test_a_large_ensemble_is_trained_on_some_of_its_points(monkeypatch):
    monkeypatch.setattr(Grouped, "most_points", 30)
    (X, y, G), (test, truth, _) = sample(60, 2), sample(100, 2, 99)
    model = MultiSubmodel(DerivativeGP(X, y, grad=G), 3)
    with opened(model) as problem:
        training = problem.view(Trust()).training(model.structure, cheap=False)
    assert isinstance(training, Grouped) and len(training.data.points) == 30
    quiet_fit(model, consider=())
    assert rmse(model, test, truth) < 1e-3 * truth.std()


def test_a_surprise_outside_that_sample_starts_a_fresh_search(monkeypatch):
    monkeypatch.setattr(Grouped, "most_points", 20)
    X, y, G = sample(61, 2)
    quiet_fit(earlier := MultiSubmodel(DerivativeGP(X[:60], y[:60], grad=G[:60]), 3), consider=())
    for shift, searched in (0, 60), (1, 61):
        y[60] += shift * y.std()
        model = MultiSubmodel(DerivativeGP(X, y, grad=G), 3)
        with opened(model) as problem:
            training = problem.view(Trust()).training(model.structure, cheap=False)
        assert (training.data.points - model.scaling.unit_points(X[60])).norm(dim=-1).min() > 1e-6
        quiet_fit(model, start_from=earlier, consider=(), doubt_runs=False)
        assert model.record.searched_points == searched

"""Data that a smooth, exact model would get confidently wrong. Each kind has its right answer."""

import math
import warnings

import pytest
import torch
from scipy.stats.qmc import LatinHypercube

from benchmarks import stress
from benchmarks.functions import errors
from gpytorch_degp import (
    DerivativeGP,
    Directional,
    DistrustWarning,
    MultiSubmodel,
    Observed,
    Partial,
    gradient,
    hessian,
    leave_one_out,
    observe,
)

from ..helpers import (
    KINDS,
    build,
    close,
    fitted,
    moments,
    plain_fit,
    plainly_fitted,
    quiet_fit,
    rmse,
    sample,
    tensor,
    uniform,
    with_gradient,
)


def g(X):
    return torch.sin(3 * X[:, 0]) * torch.exp(X[:, 1]) + X[:, 2] ** 2


def error_of(model, f, test=None, operator=None):
    """The RMSE over the truth's spread. The 95% intervals must cover four points in five."""
    test = uniform(500, model.data.dim, seed=99) if test is None else test
    truth = f(test) if operator is None else observe(f, test, operator)[0].values
    posterior = model.posterior(test, operators=operator)
    low, high = posterior.quantile(tensor([0.025, 0.975]))[..., 0]
    assert ((low <= truth) & (truth <= high)).double().mean() >= 0.8
    return float((posterior.mean[:, 0] - truth).square().mean().sqrt() / truth.std())


def on(f, X):
    """The model of f's values and gradients at X, which may be distrusted."""
    X, y, G = with_gradient(f, X)
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        return fitted("full", X, y, grad=G)


def distrusting(model, fit=plain_fit):
    """The report, once exactly one warning and the summary have said the same as it does."""
    with pytest.warns(DistrustWarning) as caught:
        report = fit(model)
    # The first ensemble in a process imports a part of PyTorch that warns about itself.
    caught = [each for each in caught if "torch.jit" not in str(each.message)]
    assert len(caught) == 1 and report.distrusted
    assert all(s in str(caught[0].message) and s in repr(model) for s in report.distrusted)
    return report


def test_idle_inputs():
    def f(X):
        return torch.sin(3 * X[:, 0]) + X[:, 0] * X[:, 1] + torch.exp(X[:, 1] / 2)

    model = on(f, 2 * tensor(LatinHypercube(d=20, seed=3).random(20)) - 1)
    assert error_of(model, f, 2 * uniform(500, 20, seed=99) - 1) < 1e-3


def step(X):
    return (X[:, 0] > 0.5) + X[:, 1] ** 2


def test_a_step():
    X = uniform(60, 2, seed=4)
    model = on(step, X)
    error = error_of(model, step)
    assert error < 1.3 * 0.17  # what the values alone give with the plain kernel
    assert model.structure.noisy or (model.posterior(X).mean[:, 0] - step(X)).abs().max() < 1e-3
    assert leave_one_out(model).rmse < 5 * error


def test_a_step_beside_slopes_that_all_agree_is_not_just_noise():
    _, X, y, G, *test = stress.hard_problem(149)
    error, coverage = errors(fitted("full", X, y, grad=G), *test, with_noise=False)
    assert error < 0.45 and coverage > 0.7  # as noise, it gives 0.5 and no coverage


def test_a_step_is_no_wrong_sign():
    assert error_of(on(step, uniform(30, 2, seed=2)), step) < 0.4


def ripples(X):
    return torch.sin(3 * X[:, 0]) * torch.exp(X[:, 1]) + 0.01 * torch.sin(2000 * X).sum(-1)


def ackley(U):
    X = 32.768 * (2 * U - 1)
    bowl = -20 * (-0.2 * X.square().mean(-1).sqrt()).exp()
    return bowl - (2 * math.pi * X).cos().mean(-1).exp()


@pytest.mark.parametrize(
    ("f", "n", "d", "seed"), [(ripples, 15, 2, 2), (ackley, 30, 3, 1), (ackley, 30, 3, 2)]
)
def test_ripples(f, n, d, seed):
    X, test = uniform(n, d, seed=seed), uniform(500, d, seed=99)
    alone = fitted("full", X, f(X), output_warp=None)
    assert error_of(on(f, X), f) < 1.3 * rmse(alone, test, f(test)) / f(test).std()


def test_a_wave_that_the_grid_hides_is_not_dismissed():
    def wave(X):
        return torch.sin(10 * math.pi * X[:, 0]) + X[:, 0]

    model = on(wave, torch.linspace(0.5, 2.5, 10).double()[:, None])
    assert error_of(model, wave, 0.5 + 2 * uniform(300, 1)) < 1
    assert not model.structure.trust


@pytest.mark.parametrize(
    ("factors", "inputs"),
    [(1.2, [0, 1, 2]), (2, [0, 1, 2]), (10, [0, 1, 2]), ([1, 0, 1], [1]), ([1, 1, -1], [2])],
)
def test_gradients_of_the_wrong_size(factors, inputs):
    X, y, G = sample(40, 3, 2, g)
    model = DerivativeGP(X, y, grad=G * tensor(factors))
    assert distrusting(model, quiet_fit if factors == 2 else plain_fit).distrusted_inputs == inputs
    assert error_of(model, g) < 1.5 * 0.0026  # what the values alone give


def test_hessians_of_the_wrong_size():
    X, y, G = sample(12, 3, 2, g)
    doubled = [Observed(o.operator, X, 2 * o.values) for o in observe(g, X, hessian(3))]
    model = DerivativeGP(X, y, grad=G, derivatives=doubled)
    report = distrusting(model)
    assert "order 2" in report.distrusted[0] and not report.distrusted_inputs
    assert error_of(model, g) < 0.01


def spoiled(fault):
    X, y, G = sample(20, 3, 0, g)
    if fault == "value":
        y[5] = -999
    else:
        G[5] *= fault
    return X, y, G


@pytest.mark.parametrize("fault", [100, 0, "value"])
def test_one_bad_result(fault):
    X, y, G = spoiled(fault)
    model = DerivativeGP(X, y, grad=G)
    report = distrusting(model, quiet_fit if fault == "value" else plain_fit)
    assert report.distrusted_rows == [5] and "row 5" in report.distrusted[0]
    assert error_of(model, g) < 10 * 1e-4  # the clean data's
    assert leave_one_out(model).rmse < 0.01


def test_one_bad_value_among_few_is_not_taken_for_noise():
    X, y, G = sample(15, 4, 1, lambda X: g(X) + X[:, 3])
    y[7] = 30
    assert distrusting(DerivativeGP(X, y, grad=G)).distrusted_rows == [7]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_peak_is_no_bad_result(seed):
    X, y, G = sample(20, 3, seed, lambda X: (-30 * (X - 0.4).square().sum(-1)).exp())
    assert not quiet_fit(DerivativeGP(X, y, grad=G, output_warp=None)).distrusted


def test_an_ensemble_sets_a_bad_result_aside_too():
    X, y, G = spoiled("value")
    model = build("ensemble", X, y, grad=G)
    assert distrusting(model, plain_fit).distrusted_rows == [5] and error_of(model, g) < 0.1


def test_exact_data_is_never_distrusted():
    X, y, G = spoiled(100)
    assert not plain_fit(DerivativeGP(X, y, grad=G, noise="exact")).distrusted


def test_distrust_is_saved_and_applies_to_new_data():
    X, y, G = sample(24, 3, 2, g)
    G, y[3] = G * tensor([1, 3, 1]), -999
    model, rebuilt = (DerivativeGP(X[:n], y[:n], grad=G[:n]) for n in (22, 24))
    report = distrusting(model)
    assert (report.distrusted_rows, report.distrusted_inputs) == ([3], [1])
    rebuilt.load_state_dict(model.state_dict())
    test = uniform(5, 3, seed=9)
    model.posterior(test)
    updated = model.condition_on_observations(X[22:], y[22:], grad=G[22:])
    close(moments(updated, test), moments(rebuilt, test), atol=1e-4)
    assert error_of(rebuilt, g) < 2e-3


@pytest.mark.parametrize("seed", [1, 3])
def test_two_points(seed):
    def f(X):
        return torch.sin(3 * X[:, 0])

    model = on(f, uniform(2, 1, seed=seed))
    error_of(model, f), error_of(model, f, operator=Partial(0))


def test_two_values_and_four_slopes():
    def antiderivative(X):
        x = X[:, 0]
        return torch.exp(3 * x) * (3 * torch.sin(5 * x) - 5 * torch.cos(5 * x)) / 34

    X, slopes = tensor([[0], [1]]), observe(antiderivative, [0, 0.2, 0.45, 1], Partial(0))
    model = fitted("full", X, antiderivative(X), derivatives=slopes)
    error_of(model, antiderivative), error_of(model, antiderivative, operator=Partial(0))


def test_a_homogeneous_equation():
    def f(X):
        return torch.sin(2 * (X[:, 0] - X[:, 1])) + torch.cos(3 * X.sum(-1)) / 2

    X = uniform(8, 2)
    wave = Observed(Directional([1, 1], [1, -1]), uniform(30, 2, seed=1), torch.zeros(30))
    assert error_of(fitted("full", X, f(X), derivatives=[wave]), f) < 0.1


def test_conditioning_on_a_repeat_that_differs():
    X, y, G = sample(20, 3, 0, g)
    model = plainly_fitted("full", X, y, grad=G)
    updated = model.condition_on_observations(X[:1], y[:1] + 0.05, grad=G[:1])
    assert updated.structure.noisy == (0,) and not model.structure.noisy
    assert error_of(updated, g) < 0.01
    for near in X[:1] + 1e-8, X[:1] + 1e-5:
        assert not model.condition_on_observations(near, g(near)).structure.noisy
        updated = model.condition_on_observations(near, g(near) + 0.05)
        assert updated.structure.noisy == (0,) and error_of(updated, g) < 0.01
    exact = DerivativeGP(X, y, grad=G, noise="exact")
    with pytest.raises(ValueError, match="different results at one point"):
        exact.condition_on_observations(X[:1], y[:1] + 0.05)


def test_groups_that_have_no_values_are_refused():
    X, y, G = sample(30, 3, 0, g)
    y[1:] = torch.nan
    with pytest.raises(ValueError, match="Only 1 of the 5 groups hold a value"):
        quiet_fit(MultiSubmodel(DerivativeGP(X, y, grad=G), 5))
    assert error_of(fitted("full", X, y, grad=G), g) < 0.01


@KINDS
def test_an_exact_fit_matches_its_data_even_where_the_scale_would_run_away(kind):
    X, y, G = sample(25, 2, f=lambda X: X[:, 0] ** 2 + X[:, 0] * X[:, 1])
    model = fitted(kind, X, y, grad=G)
    assert not model.structure.noisy
    mean = model.posterior(X, operators=[Partial(), *gradient(2)]).mean
    close(mean, torch.column_stack([y, G]), atol=1e-3)

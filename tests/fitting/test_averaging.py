"""The average as `fit` makes it, its noise, and its mean under a warp."""

import numpy as np
import pytest
import torch

from gpytorch_degp import DerivativeGP, gradient

from ..helpers import (
    close,
    moments,
    normal,
    plain_fit,
    quiet_fit,
    rmse,
    sample,
    tensor,
    uniform,
    with_gradient,
)


def test_the_report_has_the_weights_of_the_prediction():
    X, y, G = sample(12, 2, f=lambda X: (12 * X.prod(-1)).sin() + (X[:, 0] - 0.5).abs())
    report, test = quiet_fit(model := DerivativeGP(X, y, grad=G)), uniform(5, 2, seed=1)
    (names, weights), members = zip(*report.weights, strict=True), model.members()
    assert len(weights) > 1 and list(weights) == sorted(weights, reverse=True)
    assert names[0].startswith(report.structure) and f"average of {len(names)}" in repr(model)
    close(tensor(weights), [weight for weight, _ in members])
    mean, std = moments(model, test)
    model.record.others = ()
    means, stds = torch.stack([moments(each, test) for _, each in members], 1)
    close(mean, torch.tensordot(tensor(weights), means, 1), 1e-7)
    close(std**2, torch.tensordot(tensor(weights), stds**2 + (means - mean) ** 2, 1), 1e-7)


def test_a_tiny_stated_variance_changes_nothing():
    def f(X):
        return (1 + X[:, 0]) / ((0.1 + X[:, 1]) * (0.15 + X[:, 2]) ** 3)

    (X, y, G), (test, truth, _) = sample(15, 3, f=f), sample(200, 3, 1, f)
    report = quiet_fit(model := DerivativeGP(X, y, 1e-12 * y.var(), grad=G), consider=["additive"])
    assert "logarithmic output" in report.structure and report.variance_scale > 1
    assert rmse(model, test, truth) < 1e-3 * truth.std()


@pytest.mark.parametrize("slopes", [False, True])
def test_noise_that_varies_is_learned(slopes):
    x = torch.linspace(0, 6, 120).double()
    spread = 0.05 + 0.6 * x**2
    y, G = 3 * x + x**2 + spread * normal(120), 3 + 2 * x + spread * normal(120, seed=1)
    report = quiet_fit(model := DerivativeGP(x, y, grad=G if slopes else None), consider=())
    assert model.structure.varying and "noise that varies with x0" in report.structure
    noise = model.posterior(x[20::20, None], observation_noise=True).noise[:, 0].sqrt()
    assert (noise / spread[20::20]).log().abs().max() < np.log(2)
    mean, std = moments(model, tensor([[6]]))
    assert abs(mean - 54) < 2 * std < 20


def test_even_noise_is_not_taken_to_vary():
    X, y, _ = sample(80, 2)
    assert plain_fit(model := DerivativeGP(X, y + 0.1 * normal(80))).noise
    assert not model.structure.varying


@pytest.mark.parametrize("warp", ["log", "auto"])
def test_the_mean_is_a_mean_under_multiplicative_noise(warp):
    def f(X):
        return (3 * X[:, 0] + (4 * X[:, 1]).sin()).exp()

    (X, y, G), (test, truth, _) = sample(60, 2, f=f), sample(200, 2, 1, f)
    draws = normal(60)
    factors = (0.6 * (draws - draws.mean()) / draws.std() - 0.18).exp()  # their mean is 1
    model = DerivativeGP(X, y * factors, grad=G * factors[:, None], output_warp=warp)
    assert quiet_fit(model, consider=()).noise
    assert abs((model.posterior(test).mean[:, 0] / truth).mean() - 1) < 0.07
    if warp == "log":
        posterior = model.posterior(test[:5], observation_noise=True)
        samples = posterior.rsample(torch.Size([4000]))
        assert (samples > 0).all()
        close(samples.mean(0), posterior.mean, 0, 0.08)


def test_an_input_that_never_varies_has_no_unit():
    X, y, G = sample(10, 3, f=lambda X: X[:, 0].sin() * X[:, 1])
    X[:, 2], G[:, 2], found = 500, torch.nan, []
    for unit in tensor([1, 1, 1]), tensor([1, 1, 1e-3]):
        plain_fit(model := DerivativeGP(X * unit, y, grad=G))
        found.append(moments(model, tensor([[0.5, 0.5, 800]]) * unit))
    close(*found, 1e-6)


def test_predict_warns_once_if_nothing_has_trained_the_model(recwarn):
    X, y, G = sample(6, 2)
    model, trained = DerivativeGP(X, y, grad=G), DerivativeGP(X, y, grad=G)
    trained.covar_module.base_kernel.lengthscale = 0.4
    for each in model, model, trained:
        each.predict(X)
    assert ["never fitted" in str(each.message) for each in recwarn] == [True]


def test_lengthscales_that_follow_the_slopes_serve_very_many_inputs():
    def f(X):
        return (3 * X[:, 0] * X[:, 1]).sin() + (X.mean(-1) * 500**0.5 / 2).cos()

    (X, y, G), (test, truth, _) = sample(15, 500, f=f), sample(200, 500, 1, f)
    plain_fit(model := DerivativeGP(X, y, grad=G, noise="exact"))
    assert rmse(model, test, truth) < 0.3 * truth.std()


def test_both_moments_at_once_are_the_mean_and_the_variance():
    X, y, G = sample(12, 2, f=lambda X: (12 * X.prod(-1)).sin() + (X[:, 0] - 0.5).abs())
    quiet_fit(model := DerivativeGP(X, y, grad=G))
    posterior = model.posterior(uniform(4, 3, 2, seed=1), observation_noise=True)
    close(torch.stack(posterior.moments), torch.stack([posterior.mean, posterior.variance]), 1e-7)


def test_the_runner_up_warns_of_kinks_that_the_leader_cannot_see():
    def f(X):
        return ((4 * X - 2).abs() + tensor([0, 1, 4])).prod(-1)

    (X, y, G), (test, truth, _) = sample(24, 3, f=f), sample(400, 3, 1, f)
    report = quiet_fit(model := DerivativeGP(X, y, grad=G), consider=["additive", "rough"])

    def coverage():
        mean, std = (part[:, 0] for part in moments(model, test))
        return ((mean - truth).abs() < 2 * std).double().mean()

    assert len(report.weights) == 2 and report.weights[1][1] < 0.01
    of_both, model.record.others = coverage(), ()
    assert of_both > coverage() + 0.04


def test_a_smooth_residual_that_passes_for_noise_widens_the_intervals():
    W = normal(50, 2) / torch.arange(1, 51)[:, None] ** 0.7

    def scale(is_shuffled):
        X, y, G = sample(20, 50, f=lambda X: ((X - 0.5) @ W).sin().sum(-1))
        _, more, slopes = sample(20, 50, f=lambda X: 0.02 * (X * X.roll(1, -1)).sum(-1))
        model = DerivativeGP(X, y + (more.flip(0) if is_shuffled else more), grad=G + slopes)
        report = quiet_fit(model, consider=(), require=["subspace"])
        assert 0 in model.structure.noisy
        return report.variance_scale

    assert scale(False) > 2 * scale(True)


def test_few_points_in_many_inputs_are_not_flattered_by_their_own_hyperparameters():
    w = torch.linspace(1, 0.05, 50).double() ** 2

    def f(X):
        return ((X - 0.5) @ w / 3).exp() + (3 * X).sin() @ w / 4 + X[:, 0] * X[:, 1]

    (X, y, G), (test, truth, _) = sample(26, 50, 2, f), sample(300, 50, 99, f)
    model = None
    for n in 25, 26:  # a whole fit, and a refit
        model, earlier = DerivativeGP(X[:n], y[:n], grad=G[:n]), model
        quiet_fit(model, consider=["tail", "metric", "product"], start_from=earlier)
        mean, std = model.predict(test, return_std=True)
        assert np.mean(np.abs(mean - truth.numpy()) < 1.96 * std) > 0.8


def test_missing_slopes_hide_no_subspace():
    def f(X):
        return (4 * X @ torch.linspace(1, 0.3, 6).double()).sin()

    (X, y, G), (test, truth, _) = sample(14, 6, f=f), sample(200, 6, 1, f)
    G[uniform(14, 6, seed=2) < 0.3] = torch.nan
    quiet_fit(model := DerivativeGP(X, y, grad=G), consider=["subspace"])
    assert model.structure.form.subspace == 1 and rmse(model, test, truth) < 1e-2 * truth.std()


def test_mirror_images_on_a_grid_do_not_outweigh_the_slopes():
    def f(X):
        return (X**2 - (5 * X).cos() / 2).sum(-1) + X.prod(-1)

    levels, test = torch.linspace(-1, 1, 4).double(), 2 * uniform(200, 2) - 1
    X, y, G = with_gradient(f, torch.cartesian_prod(levels, levels))
    quiet_fit(model := DerivativeGP(X, y, grad=G))
    assert rmse(model, test, f(test)) < 0.3 * f(test).std()  # 0.63 from the values alone


def decades(X):
    return (5 * X[:, 0] + 2 * (4 * X[:, 1]).sin() + 4 * X[:, 0] * X[:, 2]).exp()


@pytest.mark.filterwarnings("ignore::gpytorch_degp.DistrustWarning")
@pytest.mark.parametrize("value", [torch.nan, -999])
def test_one_missing_or_failed_value_leaves_the_output_its_warp(value):
    (X, y, G), (test, truth, _) = sample(20, 3, 0, decades), sample(200, 3, 99, decades)
    y[4] = value
    report = quiet_fit(model := DerivativeGP(X, y, grad=G))
    assert report.distrusted_rows == ([4] if value == -999 else [])
    assert rmse(model, test, truth) < 1e-3 * truth.std()
    np.testing.assert_allclose(model.predict(X[4], gradient(3))[0], G[4], rtol=1e-4)


@pytest.mark.filterwarnings("ignore::gpytorch_degp.DistrustWarning")
def test_a_wrong_gradient_without_a_value_cannot_hide_from_a_warped_member():
    (X, y, G), (test, truth, _) = sample(20, 3), sample(200, 3, 99)
    y[4], G[4] = torch.nan, 0
    assert quiet_fit(model := DerivativeGP(X, y, grad=G)).distrusted_rows == [4]
    assert rmse(model, test, truth) < 0.02 * truth.std()


def test_noisy_slopes_do_not_let_the_hyperparameters_flatter_the_values():
    def beam(X):
        a, b, c, d = 2 * X.T
        return (1 + a) ** 3 / (0.2 + b) / (0.3 + c) ** 3 * (1 + d * a / 3)

    test, truth, _ = sample(300, 4, 99, beam)
    for seed in 4, 5:  # by the count of parameters alone, these would cover under a quarter
        X, y, G = sample(16, 4, seed, beam)
        quiet_fit(model := DerivativeGP(X, y, grad=G * (1 + 0.1 * normal(16, 4, seed=seed))))
        mean, std = model.predict(test, return_std=True)
        assert np.mean(np.abs(mean - truth.numpy()) < 1.96 * std) > 0.85

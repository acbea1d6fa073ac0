"""What `fit` decides: noise, warp, the width of intervals and the derivatives' sign."""

import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from gpytorch_degp import DerivativeGP

from ..helpers import (
    KINDS,
    build,
    close,
    fitted,
    moments,
    normal,
    plain_fit,
    plainly_fitted,
    quiet_fit,
    rmse,
    sample,
    uniform,
)

X, Y, G = sample(20, 3)


@pytest.mark.parametrize("level", [0, 1e-3, 0.1])
def test_noise_is_found_at_its_own_order_and_level(level):
    slopes = G + level * G.square().mean().sqrt() * normal(20, 3)
    noise = quiet_fit(DerivativeGP(X, Y, grad=slopes)).noise
    assert noise == ({1: pytest.approx(level, rel=0.5)} if level else {})


def test_exact_and_stated_noise_are_left_alone():
    slopes = G + 0.1 * normal(20, 3)
    for options in {"noise": "exact"}, {"grad_var": 0.01}:
        assert plain_fit(DerivativeGP(X, Y, grad=slopes, warp=None, **options)).noise == {}


def decades(n, seed):
    points = (10 ** (uniform(n, 2, seed=seed) * torch.tensor([4, 0.3]))).requires_grad_()
    values = (0.5 * points[:, 0].log()).sin() * points[:, 1]
    return points.detach(), values.detach(), torch.autograd.grad(values.sum(), points)[0]


@KINDS
def test_logarithmic_inputs_are_found(kind):
    (points, values, slopes), test = decades(16, 0), decades(200, 1)[:2]
    model = build(kind, points, values, grad=slopes)
    assert quiet_fit(model, consider=()).warp == "asinh"
    assert rmse(model, *test) < 0.1 * rmse(plainly_fitted(kind, points, values, grad=slopes), *test)


def test_logarithmic_points_are_not_taken_for_near_duplicates():
    x, test = torch.logspace(0, 3, 8).double(), torch.logspace(0, 3, 100).double()
    model = fitted("full", x, x.log().sin(), grad=x.log().cos() / x)
    assert rmse(model, test, test.log().sin()) < 1e-3


@pytest.mark.parametrize(("offset", "is_sharp"), [(0.1, False), (1e-3, True)])
def test_a_warp_sharper_than_the_spacing_needs_a_function_that_is(offset, is_sharp):
    x, test = torch.linspace(0, 1, 8).double(), torch.linspace(0, 1, 200).double()
    model = fitted("full", x, (x + offset).log(), grad=1 / (x + offset))
    assert (model.warp.map.strength > 3) == is_sharp
    assert rmse(model, test, (test + offset).log()) < 0.01


def test_few_points_in_many_inputs_do_not_overfit_the_lengthscales():
    def ridge(X):
        return ((X - 0.5) @ normal(40) / 2).sin()

    (points, values, slopes), (test, truth, _) = sample(10, 40, 0, ridge), sample(200, 40, 1, ridge)
    assert rmse(fitted("full", points, values, grad=slopes), test, truth) < 0.6 * truth.std()


def test_no_warp_without_evidence_or_with_a_given_kernel():
    points, values, slopes = sample(12, 2, f=lambda X: (5 * X[:, 0] + 3 * X[:, 1]).sin())
    assert quiet_fit(DerivativeGP(points, values, grad=slopes)).warp is None
    points, values, slopes = decades(10, 0)
    model = DerivativeGP(points, values, grad=slopes, covar_module=ScaleKernel(RBFKernel()))
    assert quiet_fit(model).warp is None


@pytest.mark.parametrize("warp", ["asinh", "kumaraswamy"])
def test_a_named_warp_is_learned(warp):
    def steep(X):
        return (X[:, 0] + 0.1).rsqrt() * (1 + X[:, 1])

    (points, values, slopes), test = sample(12, 2, f=steep), sample(200, 2, 1, steep)[:2]
    model = DerivativeGP(points, values, grad=slopes, warp=warp)
    assert plain_fit(model).warp == warp
    assert rmse(model, *test) < rmse(
        plainly_fitted("full", points, values, grad=slopes, warp=None), *test
    )


def test_calibration_widens_intervals_and_keeps_the_mean():
    calibrated, raw = (DerivativeGP(X[:14], Y[:14], grad=G[:14]) for _ in range(2))
    # With more structure or points, the variances would be down at their rounding error.
    scale = quiet_fit(calibrated, consider=()).variance_scale
    assert quiet_fit(raw, consider=(), calibrate=False).variance_scale == 1 < scale
    test, truth, _ = sample(500, 3, seed=1)
    (mean, std), (raw_mean, raw_std) = moments(calibrated, test)[..., 0], moments(raw, test)[..., 0]
    assert ((mean - raw_mean).abs() < 0.05 * raw_std).all() and (std > raw_std).all()
    for model in calibrated, raw:  # the members' disagreement is no part of the calibration
        model.record.others = ()
    alone, raw_alone = (moments(model, test)[1] for model in (calibrated, raw))
    torch.testing.assert_close(alone, raw_alone * scale**0.5, atol=0, rtol=0.02)
    assert ((mean - truth).abs() < 1.96 * std).double().mean() > 0.85


def test_intervals_are_neither_too_narrow_nor_too_wide():
    def hill(X):
        return 1 / (1 + 8 * (X - 0.4).square().sum(-1)) + (X[:, 0] * X[:, 1] - 0.2).abs()

    test, truth, _ = sample(500, 3, 9, hill)
    scores = []
    for points, values, slopes in (sample(15, 3, seed, hill) for seed in range(4)):
        mean, std = moments(fitted("full", points, values, grad=slopes), test)[..., 0]
        scores.append(((mean - truth) / std).abs())
    covered = [float((torch.cat(scores) < z).double().mean()) for z in (0.674, 1.96)]
    assert 0.45 < covered[0] < 0.8 and 0.88 < covered[1] < 0.99  # nominally 50% and 95%


@KINDS
def test_forces_passed_as_gradients_stop_the_fit(kind):
    model = build(kind, X, Y, grad=-G)
    with pytest.raises(ValueError, match="sign of the derivatives seems to be wrong"):
        (quiet_fit if kind == "full" else plain_fit)(model)
    assert moments(model, X).isfinite().all()


def test_the_sign_check_can_be_declined_and_passes_poor_gradients():
    assert plain_fit(DerivativeGP(X, Y, grad=-G, warp=None), check_sign=False).evaluations
    assert 1 in plain_fit(DerivativeGP(X, Y, grad=0.8 * G + 0.3 * normal(20, 3))).noise


def test_calibration_keeps_the_mean_with_stated_variances_too():
    slopes, test = G + 0.1 * normal(20, 3), uniform(50, 3, seed=1)
    calibrated, raw = (DerivativeGP(X, Y, 1e-4, grad=slopes, grad_var=0.01) for _ in range(2))
    scale = plain_fit(calibrated).variance_scale
    assert plain_fit(raw, calibrate=False).variance_scale == 1 < scale
    close(calibrated.posterior(test).mean, raw.posterior(test).mean, atol=1e-7)
    close(calibrated.posterior(test).variance, scale * raw.posterior(test).variance, rtol=1e-5)
    noisy = calibrated.posterior(test, observation_noise=True).variance
    close(noisy, calibrated.posterior(test).variance + 1e-4)

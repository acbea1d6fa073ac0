"""Untidy data gives the clean result."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from gpytorch_degp import Observed, Partial, gradient

from ..helpers import (
    KINDS,
    build,
    close,
    fitted,
    moments,
    normal,
    plain_fit,
    plainly_fitted,
    rmse,
    sample,
    smooth,
    tensor,
    uniform,
)

X, Y, G = sample(20, 3)
TEST, TRUTH, _ = sample(300, 3, seed=1)


@cache
def clean(kind):
    return plainly_fitted(kind, X, Y, grad=G)


@cache
def values_only_error():
    return rmse(plainly_fitted("full", X, Y), TEST, TRUTH)


def coverage(model):
    mean, std = moments(model, TEST)[..., 0]
    return ((mean - TRUTH).abs() < 1.96 * std).double().mean()


def with_points(extra):
    points = torch.cat([X, extra]).requires_grad_()
    values = smooth(points)
    return points, values, torch.autograd.grad(values.sum(), points)[0]


@KINDS
@pytest.mark.parametrize(("units", "scale"), [([1e-6, 1, 1e5], 1), ([1, 1, 1], 1e-12)])
def test_units_change_nothing(kind, units, scale):
    units = tensor(units)
    model = plainly_fitted(kind, X * units, Y * scale, grad=G * scale / units)
    mean, std = moments(model, TEST * units) / scale
    expected_mean, expected_std = moments(clean(kind), TEST)
    close(mean, expected_mean, atol=1e-5)
    close(std, expected_std, atol=1e-5, rtol=0.01)
    close(model.covar_module.outputscale, clean(kind).covar_module.outputscale)


def constant_column(points):
    return torch.cat([points, torch.full_like(points[:, :1], 7)], -1)


CONVERGING = X[0] + 0.1 * normal(15, 3) * 0.4 ** torch.arange(15)[:, None]
UNTIDY = {  # the data, and the test points and values to match
    "x offset": ((X + 1e9, Y, G), TEST + 1e9, TRUTH),
    "y offset": ((X, Y + 1e9, G), TEST, TRUTH + 1e9),
    "constant": (
        (constant_column(X), Y, constant_column(G) * tensor([1, 1, 1, 0])),
        constant_column(TEST),
        TRUTH,
    ),
    "float32": ((X.float(), Y.float(), G.float()), TEST.float(), TRUTH),
    "duplicates": (with_points(X[:6]), TEST, TRUTH),
    "1e-8 apart": (with_points(X[:6] + 1e-8), TEST, TRUTH),
    "converging": (with_points(CONVERGING), TEST, TRUTH),
}


@KINDS
@pytest.mark.parametrize("name", UNTIDY)
def test_at_most_twice_the_clean_error(kind, name):
    (points, values, slopes), *test = UNTIDY[name]
    model = plainly_fitted(kind, points, values, grad=slopes)
    assert rmse(model, *test) < 2 * rmse(clean(kind), TEST, TRUTH)


def test_the_whole_search_on_converging_points_in_other_units():
    (points, values, slopes), units = with_points(CONVERGING), tensor([1e-6, 1, 1e5])
    model = fitted("full", points * units, 1e-12 * values, grad=1e-12 * slopes / units)
    expected = fitted("full", points, values, grad=slopes)
    close(moments(model, TEST * units)[0] * 1e12, moments(expected, TEST)[0], atol=1e-5)
    clean_error = rmse(fitted("full", X, Y, grad=G), TEST, TRUTH)
    assert rmse(expected, TEST, TRUTH) < max(2 * clean_error, 1e-5)  # the nugget's own level


@KINDS
def test_constant_values(kind):
    mean, std = moments(fitted(kind, X, 0 * Y + 3, grad=0 * G), TEST)
    close(mean, torch.full_like(mean, 3))
    assert std.isfinite().all()


@KINDS
def test_one_point_with_its_gradient(kind):
    model = fitted(kind, X[:1], Y[:1], grad=G[:1], groups=1)
    at_point = model.posterior(X[:1], operators=[Partial(), *gradient(3)]).mean[0]
    close(at_point, [Y[0], *G[0]], atol=1e-6)
    assert moments(model, TEST).isfinite().all() and moments(model, TEST)[1].max() > 0.01


@KINDS
def test_only_derivatives_give_the_function_up_to_a_constant(kind):
    error = fitted(kind, X, None, grad=G).posterior(TEST, operators=gradient(3)).mean
    error = error - sample(300, 3, seed=1)[2]
    assert error.square().mean().sqrt() < 0.25 * G.std()


@KINDS
def test_only_values(kind):
    assert rmse(plainly_fitted(kind, X, Y), TEST, TRUTH) < 0.3 * TRUTH.std()


@KINDS
def test_one_input_as_flat_arrays(kind):
    x, test = np.linspace(0, 6, 7), np.linspace(0, 6, 50)
    assert rmse(fitted(kind, x, np.sin(x), grad=np.cos(x)), test, tensor(np.sin(test))) < 1e-3


@KINDS
@pytest.mark.parametrize("fault", ["missing", "noisy"])
def test_imperfect_gradients_still_help(kind, fault):
    if fault == "missing":
        slopes = torch.where(uniform(20, 3, seed=2) < 0.3, torch.nan, G)
    else:
        slopes = G + 0.05 * G.std() * normal(20, 3, seed=2)
    # An ensemble needs the other terms to gain this much from noisy slopes.
    model = (fitted if (kind, fault) == ("ensemble", "noisy") else plainly_fitted)(
        kind, X, Y, grad=slopes
    )
    assert rmse(model, TEST, TRUTH) < 0.7 * values_only_error()
    assert coverage(model) > 0.85


@KINDS
def test_repeats_that_differ_are_noise(kind):
    values = Y.repeat(2) + 0.05 * normal(40)
    model = build(kind, X.repeat(2, 1), values, grad=G.repeat(2, 1))
    assert list(plain_fit(model).noise) == [0]
    assert 0.03 < model.likelihood.noise.sqrt() < 0.08
    assert rmse(model, TEST, TRUTH) < rmse(
        plainly_fitted("full", X.repeat(2, 1), values), TEST, TRUTH
    )


@KINDS
def test_near_repeats_that_differ_are_noise(kind):
    points, values, slopes = with_points(X[:6] + 1e-8)
    values = values + 0.01 * (torch.arange(26) >= 20) * normal(26)
    assert list(plain_fit(build(kind, points, values, grad=slopes)).noise) == [0]


def test_equal_values_with_slopes():
    x, test = np.pi * np.arange(8), np.linspace(0, 7 * np.pi, 50)
    assert rmse(fitted("full", x, 0 * x, grad=np.cos(x)), test, tensor(np.sin(test))) < 0.05


@KINDS
def test_heavy_noise_on_the_values_is_found(kind):
    points, values, slopes = sample(60, 3)
    std = 0.5 * values.std()
    model = plainly_fitted(kind, points, values + std * normal(60), grad=slopes, groups=2)
    assert 0.8 * std < model.likelihood.noise.sqrt() < 1.2 * std
    assert rmse(model, TEST, TRUTH) < 0.3 * std


def read_only(data):
    array = data.numpy().copy()
    array.flags.writeable = False
    return array


SPELLINGS = {
    "numpy": lambda a: a.numpy().copy(),
    "pandas": lambda a: (pd.DataFrame if a.ndim == 2 else pd.Series)(a.numpy().copy()),
    "lists": lambda a: a.tolist(),
    "integers": lambda a: a.numpy().astype(np.int16),
    "integer tensors": lambda a: a.long(),
    "reversed strides": lambda a: a.numpy()[::-1].copy()[::-1],
    "column-major": lambda a: np.asfortranarray(a.numpy()),
    "read-only": read_only,
    "requires grad": lambda a: a.clone().requires_grad_(),
}


@KINDS
@pytest.mark.parametrize("name", SPELLINGS)
def test_any_kind_of_array(kind, name):
    whole = [(100 * part[:8]).round() for part in (X, Y, G / 10, TEST)]
    given = [SPELLINGS[name](part) for part in whole]
    model, plain = (build(kind, a[0], a[1], grad=a[2]) for a in (given, whole))
    model.loss().backward()
    assert (getattr(given[1], "grad", None) is not None) == (name == "requires grad")
    test = whole[3].clone().requires_grad_(name == "requires grad")  # that has its own lattice
    close(moments(model, given[3]), moments(plain, test))
    for part, original in zip(given, whole, strict=True):
        assert (
            np.asarray(part.detach() if torch.is_tensor(part) else part) == original.numpy()
        ).all()


def test_later_changes_to_the_callers_data_do_not_reach_the_model():
    points, values, curvature = X.clone(), Y.clone(), G[:, 0].clone()
    model = build("full", points, values, derivatives=[Observed(Partial(0), points, curvature)])
    for part in points, values, curvature:
        part.zero_()
    close(model.posterior(X).mean[:, 0], Y, atol=1e-4)
    close(model.train_targets, Y)


def test_frames_are_matched_by_column_name():
    frame, slopes, test = (pd.DataFrame(a.numpy(), columns=list("abc")) for a in (X, G, TEST))
    model = build("full", frame, Y, grad=slopes[list("cab")])
    close(moments(model, test[list("bca")]), moments(build("full", X, Y, grad=G), TEST))

"""`loss` in a user's own loop: noise, networks, second derivatives and gradients of data."""

import copy
import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.utils.grid import ScaleToBounds
from torch import nn

from gpytorch_degp import DerivativeGP, Observed, Partial, WarpedKernel, load, save
from gpytorch_degp.inference.vecchia import method as vecchia
from gpytorch_degp.solvers import dense, patches

from ..helpers import build, close, moments, normal, plain_fit, sample, tensor, uniform


def waves(X):
    return (5 * X[:, 0]).sin() * (3 * X[:, 1]).cos() + X[:, 0]


def trained(model, steps=150, lr=0.05):
    optimiser = torch.optim.Adam(model.parameters(), lr)
    for _ in range(steps):
        optimiser.zero_grad()
        model.loss().backward()
        optimiser.step()
    return model


def scores(model):
    X, y, _ = sample(300, 2, 9, waves)
    mean, std = moments(model, X)[..., 0]
    return float((mean - y).square().mean().sqrt()), float(
        ((mean - y).abs() < 1.96 * std).double().mean()
    )


def test_adam_learns_the_noise():
    X, y, G = sample(40, 2, 0, waves)
    y, G = y + 0.1 * normal(40, seed=1), G + 0.3 * normal(40, 2, seed=2)
    plain_fit(fitted := DerivativeGP(X, y, grad=G))
    error, coverage = scores(model := trained(DerivativeGP(X, y, grad=G)))
    assert error < 2 * scores(fitted)[0] and coverage > 0.8
    assert float(model.likelihood.noise.detach().sqrt()) == pytest.approx(0.1, rel=0.3)
    (again := DerivativeGP(X, y, grad=G)).load_state_dict(model.state_dict())
    assert scores(again) == scores(model)


def test_a_loss_alone_changes_no_prediction_and_exact_data_stays_so():
    X, y, G = sample(12, 2, 0, waves)
    model = DerivativeGP(X, y, grad=G)
    before = moments(model, X)
    model.loss().backward()
    close(moments(model, X), before)
    assert not trained(DerivativeGP(X, y, grad=G, noise="exact"), 3).structure.noisy
    assert not plain_fit(trained(model, 3)).noise and not trained(model, 3).structure.noisy


def deep(*last, dtype=torch.float64):
    network = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 3), *last).to(dtype)
    return network, ScaleKernel(WarpedKernel(RBFKernel(), network))


@pytest.mark.parametrize(
    "made", [deep, lambda: deep(nn.BatchNorm1d(3), nn.Dropout(0.3), dtype=torch.float32)]
)
def test_a_deep_kernel_trains_on_exact_data(made):
    (network, kernel), (X, y, G) = made(), sample(25, 2, 0, waves)
    first = network[0].weight.detach().clone()
    error, coverage = scores(trained(DerivativeGP(X, y, grad=G, covar_module=kernel), 120))
    assert error < 0.1 * y.std() and coverage > 0.7
    assert network[0].weight.dtype == first.dtype and not network[0].weight.equal(first)


def test_a_network_keeps_its_dtype_and_mode_as_a_mean_and_in_a_fit():
    network, kernel = deep(dtype=torch.float32)
    mean = nn.Sequential(nn.Linear(2, 1), nn.Dropout())
    model = DerivativeGP(*sample(6, 2)[:2], covar_module=kernel, mean_module=mean)
    assert model.loss() == model.loss() and mean.training
    plain_fit(model)
    assert {p.dtype for p in [*network.parameters(), *mean.parameters()]} == {torch.float32}


@pytest.mark.parametrize("last", [ScaleToBounds(-1, 1), nn.BatchNorm1d(3), nn.Dropout()])
def test_features_that_depend_on_other_points_are_refused(last):
    (network, kernel), (X, y, G) = deep(last), sample(8, 2)
    hidden = WarpedKernel(RBFKernel(), lambda X: network(X))
    for each in [hidden, kernel] if isinstance(last, ScaleToBounds) else [hidden]:
        with pytest.raises(ValueError, match=type(last).__name__.removesuffix("1d")):
            DerivativeGP(X, y, grad=G, covar_module=each)


SOLVERS = {  # the kind of model, n, d and its options
    "dense": ("full", 6, 2, {}),
    "tiles": ("full", 6, 2, {}),
    "span": ("full", 3, 6, {"noise": "exact"}),
    "ensemble": ("ensemble", 6, 2, {}),
    "logarithm": ("full", 6, 2, {"output_warp": "log"}),
    "patches": ("full", 12, 2, {"solver": "vecchia", "neighbours": 4}),
}


@pytest.fixture
def small_pieces(name, monkeypatch):
    monkeypatch.setattr(vecchia, "SUBSET_ROWS", 0)
    if name == "tiles":
        monkeypatch.setattr(dense, "CPU_TILE", 7)


def slope_of(function, x, direction, step=1e-5):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.parametrize("name", SOLVERS)
def test_the_hessian_equals_finite_differences(name, small_pieces):
    kind, n, d, options = SOLVERS[name]
    X, y, G = sample(n, d)
    model = build(kind, X, y + 2, grad=G, **options)
    parameters = list(model.parameters())

    def gradient(theta):
        nn.utils.vector_to_parameters(theta, parameters)
        slopes = torch.autograd.grad(
            model.loss(), parameters, None, True, True, materialize_grads=True
        )
        return nn.utils.parameters_to_vector(slopes)

    theta = nn.utils.parameters_to_vector(parameters).detach()
    direction = normal(len(theta))
    found = torch.autograd.grad(gradient(theta) @ direction, parameters, materialize_grads=True)
    close(nn.utils.parameters_to_vector(found), slope_of(gradient, theta, direction), 1e-5, 1e-5)


@pytest.mark.parametrize("name", ["patches"])
def test_second_derivatives_that_are_missing_are_an_error(small_pieces, monkeypatch):
    monkeypatch.setattr(patches, "batch_length", lambda *_: 1)
    model = DerivativeGP(*sample(12, 2)[:2], solver="vecchia", neighbours=4)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        torch.autograd.grad(model.loss(), model.likelihood.log_level, create_graph=True)


@pytest.mark.parametrize("name", SOLVERS)
def test_the_gradient_for_the_data_equals_finite_differences(name, small_pieces, monkeypatch):
    monkeypatch.setattr(patches, "batch_length", lambda *_: 1)
    (kind, n, d, options), state = SOLVERS[name], {}

    def loss(table):
        X, y, variances, G, k = (
            table[:, :d],
            table[:, d],
            table[:, d + 1],
            table[:, -d:],
            table[0, d + 2],
        )
        law = Observed(Partial(0) - k * Partial(1, 1), uniform(2, d, seed=3), [0.3, 0.1])
        laws = [] if name in ("span", "logarithm") else [law]
        model = build(kind, X, y, variances, grad=G, derivatives=laws, **options)
        model.load_state_dict(state.setdefault("first", copy.deepcopy(model.state_dict())))
        return model.loss()

    X, y, G = sample(n, d)
    table = torch.column_stack([X, y + 2, 0.1 + 0 * y, 0.7 + 0 * y, G]).requires_grad_()
    (found,), direction = torch.autograd.grad(loss(table), table), normal(*table.shape)
    close((found * direction).sum(), slope_of(loss, table.detach(), direction, 1e-6), 1e-5, 1e-5)


def test_data_that_still_has_the_graph_of_its_gradients_trains():
    X = uniform(8, 2).requires_grad_()
    (G,) = torch.autograd.grad((y := waves(X)).sum(), X)
    plain = trained(DerivativeGP(X.detach(), y.detach(), grad=G), 3)
    close((model := trained(DerivativeGP(X, y, grad=G), 3)).loss(), plain.loss())
    close(copy.deepcopy(model).loss(), plain.loss())
    X.data += 0.1
    with pytest.raises(ValueError, match="has changed since"):
        model.loss()


def heated(k, noise=0.0):
    X = uniform(25, 2)
    y = (-0.1 * math.pi**2 * X[:, 1]).exp() * (math.pi * X[:, 0]).sin() + noise * normal(25)
    law = Observed(Partial(1) - k * Partial(0, 0), uniform(30, 2, seed=1), np.zeros(30))
    return DerivativeGP(X, y, derivatives=[law])


@pytest.mark.parametrize(("start", "noise", "error"), [(1, 0, 1e-3), (1e-4, 0.01, 0.05)])
def test_fit_learns_a_diffusivity(start, noise, error):
    k = nn.Parameter(torch.tensor(float(start)))
    plain_fit(model := heated(k, noise))
    assert k.item() == pytest.approx(0.1, rel=error)
    later = math.exp(-0.12 * math.pi**2)
    assert model.predict([0.5, 1.2]) == pytest.approx(later, rel=10 * error)


def test_adam_learns_it_too_and_files_keep_it(tmp_path):
    model = trained(heated(k := nn.Parameter(tensor(0.5))), 200, 0.03)
    assert k.item() == pytest.approx(0.1, rel=0.05)
    save(model, tmp_path / "model")
    for other in load(tmp_path / "model"), copy.deepcopy(model):
        close(moments(other, uniform(3, 2)), before := moments(model, uniform(3, 2)))
        other.coefficients[0].data *= 2
        assert not torch.allclose(moments(other, uniform(3, 2)), before)


def test_a_coefficient_that_was_computed_from_a_parameter_is_refused():
    k = nn.Parameter(tensor(0.0))
    for training in plain_fit, trained:
        with pytest.raises(ValueError, match="computed from a parameter"):
            training(heated(k.exp()))


def test_noisy_values_leave_an_equation_exact():
    plain_fit(model := heated(0.1, 0.01))
    assert model.structure.noisy == (0,)

"""The search for hyperparameters."""

import random

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior

from gpytorch_degp import DerivativeGP, fit
from gpytorch_degp.fitting import stages
from gpytorch_degp.fitting.objective import Objective

from ..helpers import KINDS, build, close, fitted, moments, quiet_fit, rmse, sample, scaled

X, Y, G = sample(8, 2)


def plain(kind="full", **options):
    return build(kind, X, Y, grad=G, warp=None, noise="exact", **options)


@KINDS
def test_repeatable_and_leaves_the_random_state_alone(kind):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    first = fitted(kind, X, Y, grad=G)
    assert states() == before
    torch.manual_seed(1), np.random.seed(1)
    close(moments(fitted(kind, X, Y, grad=G), X + 0.1), moments(first, X + 0.1), atol=0, rtol=0)


@KINDS
def test_the_report_gives_the_models_loss_at_a_minimum(kind):
    model = plain(kind)
    report = quiet_fit(model)
    assert report.converged and report.evaluations > 5 and (report.noise, report.warp) == ({}, None)
    close(model.loss(), report.loss)
    for parameter in *model.covar_module.parameters(), *model.mean_module.parameters():
        for step in 0.05, -0.1:
            parameter.data += step
            assert model.loss() > report.loss - 1e-3
        parameter.data += 0.05


@pytest.mark.parametrize(
    "method", ["differential_evolution", "BFGS", "SLSQP", "TNC", "Nelder-Mead", "Powell", "COBYQA"]
)
def test_every_method_finds_the_same_optimum(method):
    assert abs(quiet_fit(plain(), method, starts=1).loss - quiet_fit(plain()).loss) < 0.05


@KINDS
def test_an_adam_loop_on_the_loss_approaches_the_fit(kind):
    model = plain(kind)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(800):
        optimiser.zero_grad()
        model.loss().backward()
        optimiser.step()
    assert model.loss() < quiet_fit(plain(kind)).loss + 0.5


def test_frozen_parameters_and_priors_are_respected():
    frozen = scaled(RBFKernel(), 2.0)
    frozen.raw_outputscale.requires_grad_(False)
    held = ScaleKernel(RBFKernel(lengthscale_prior=LogNormalPrior(np.log(0.2), 1e-3)))
    for kernel in frozen, held:
        quiet_fit(plain(covar_module=kernel))
    close(frozen.outputscale, 2.0)
    close(held.base_kernel.lengthscale, [[0.2]], atol=1e-3)


@KINDS
def test_starting_from_an_earlier_model_saves_work(kind):
    points, values, slopes = sample(13, 2)
    earlier = fitted(kind, points[:12], values[:12], grad=slopes[:12])
    cold = quiet_fit(build(kind, points, values, grad=slopes))
    warm = quiet_fit(build(kind, points, values, grad=slopes), start_from=earlier)
    assert warm.evaluations < 0.8 * cold.evaluations and warm.loss < cold.loss + 1


def test_choosing_on_a_cheap_likelihood_keeps_the_accuracy(monkeypatch):
    data, test = sample(40, 4), sample(300, 4, seed=1)[:2]
    direct = fitted("full", *data[:2], grad=data[2])
    monkeypatch.setattr(stages, "CHEAP_ROWS", 100)
    monkeypatch.setattr(stages, "GROUP_ROWS", 40)
    assert rmse(fitted("full", *data[:2], grad=data[2]), *test) < 1.5 * rmse(direct, *test)


@KINDS
@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_fit_that_is_cut_short_keeps_the_best_parameters(kind, failure, monkeypatch):
    model, scores, evaluate = plain(kind), [], Objective.__call__

    def failing(self, theta, gradient=True):
        if len(scores) == 12:
            self.coordinates.write(theta + 3)
            raise failure
        result = evaluate(self, theta, gradient)
        scores.append(result[0])
        return result

    before = model.loss()
    monkeypatch.setattr(Objective, "__call__", failing)
    with pytest.raises(failure):
        quiet_fit(model)
    assert model.loss() < before and moments(model, X).isfinite().all()
    if kind == "full":  # the ensemble's first scores are of a stand-in for its loss
        close(model.loss(), min(scores), atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fits_where_gradients_are_off(mode):
    model, expected = plain(), quiet_fit(plain())
    with mode():
        assert quiet_fit(model) == expected


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_shown_only_if_wanted(progress, monkeypatch, capsys):
    monkeypatch.setattr("gpytorch_degp.fitting.PROGRESS_DELAY", 0)
    fit(DerivativeGP(X, Y), progress=progress)
    assert ("losses" in capsys.readouterr().err) == progress

"""The search for hyperparameters."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from botorch.utils.constraints import LogTransformedInterval
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior

from gpytorch_degp import DerivativeGP, DistrustWarning
from gpytorch_degp.data.trust import Trust
from gpytorch_degp.fitting import averaging, training, training_data
from gpytorch_degp.fitting.objective import Objective
from gpytorch_degp.fitting.problem import opened
from gpytorch_degp.fitting.starts import with_term
from gpytorch_degp.prior.terms import Form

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
    scaled,
    tensor,
)

X, Y, G = sample(8, 2)


def plain(kind="full", **options):
    return build(kind, X, Y, grad=G, warp=None, output_warp=None, noise="exact", **options)


@KINDS
def test_repeatable_and_leaves_the_random_state_alone(kind):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    before = states()
    make = fitted if kind == "full" else plainly_fitted
    first = make(kind, X, Y, grad=G)
    assert states() == before
    torch.manual_seed(1), np.random.seed(1)
    close(moments(make(kind, X, Y, grad=G), X + 0.1), moments(first, X + 0.1), atol=0, rtol=0)


@KINDS
def test_the_report_gives_the_models_loss_at_a_minimum(kind):
    model = plain(kind)
    report = quiet_fit(model, consider=())  # the members of an average stop a little sooner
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
    assert abs(plain_fit(plain(), method, starts=1).loss - plain_fit(plain()).loss) < 0.05


@KINDS
def test_an_adam_loop_on_the_loss_approaches_the_fit(kind):
    model = plain(kind)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.3)
    for _ in range(300):
        optimiser.zero_grad()
        model.loss().backward()
        optimiser.step()
    assert model.loss() < plain_fit(plain(kind)).loss + 0.5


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
    earlier = plainly_fitted(kind, points[:12], values[:12], grad=slopes[:12])
    cold = plain_fit(build(kind, points, values, grad=slopes))
    warm = plain_fit(build(kind, points, values, grad=slopes), start_from=earlier)
    assert warm.evaluations < 0.8 * cold.evaluations and warm.loss < cold.loss + 1


def test_choosing_on_a_cheap_likelihood_keeps_the_accuracy(monkeypatch):
    data, test = sample(40, 4), sample(300, 4, seed=1)[:2]
    direct = plainly_fitted("full", *data[:2], grad=data[2])
    for module in averaging, training, training_data:
        monkeypatch.setattr(module, "CHEAP_ROWS", 100)
    assert rmse(plainly_fitted("full", *data[:2], grad=data[2]), *test) < 1.5 * rmse(direct, *test)


@KINDS
@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_a_fit_that_is_cut_short_keeps_the_best_parameters(kind, failure, monkeypatch):
    model, scores, evaluate = plain(kind), [], Objective.keep
    before, state = model.loss(), copy.deepcopy(model.state_dict())

    def failing(self, member, loss, *rest):
        assert all(value.equal(state[name]) for name, value in model.state_dict().items())
        if len(scores) == 7:
            raise failure
        evaluate(self, member, loss, *rest)
        scores.append(loss)

    monkeypatch.setattr(Objective, "keep", failing)
    with pytest.raises(failure):
        quiet_fit(model, check_sign=False)
    assert model.loss() < before and moments(model, X).isfinite().all()
    if kind == "full":  # the ensemble's first scores are of a stand-in for its loss
        close(model.loss(), min(scores) + 24 * math.log(2 * math.pi) / 2, atol=1e-4)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_fits_where_gradients_are_off(mode):
    model, expected = plain(), quiet_fit(plain())
    with mode():
        assert quiet_fit(model) == expected


def test_a_model_can_be_built_and_fitted_in_inference_mode():
    with torch.inference_mode():
        models = plain(), plain(covar_module=ScaleKernel(RBFKernel()))
        reports = list(map(quiet_fit, models))
        assert moments(models[1], X).isfinite().all()
    assert reports == [quiet_fit(plain()), quiet_fit(plain(covar_module=ScaleKernel(RBFKernel())))]


def test_frozen_noise_and_warps_stay():
    points, values, slopes = sample(20, 2, f=lambda X: (X[:, 0] + 0.05).log() * (1 + X[:, 1]))
    model = DerivativeGP(points, values, grad=slopes + 0.1 * normal(20, 2))
    first = quiet_fit(model, consider=())  # so that both losses are of one structure
    assert first.noise and first.warp
    frozen = [*model.likelihood.parameters(), *model.warp.parameters()]
    before = [parameter.requires_grad_(False).clone() for parameter in frozen]
    second = quiet_fit(model, consider=())
    assert (second.noise, second.warp) == (first.noise, first.warp)
    assert all(map(torch.equal, frozen, before, strict=True)) and second.loss < first.loss + 1


def test_bounds_that_are_left_to_the_optimiser_hold():
    kernel = RBFKernel(lengthscale_constraint=LogTransformedInterval(0.01, 0.3, initial_value=0.1))
    quiet_fit(plain(covar_module=ScaleKernel(kernel)))
    close(kernel.lengthscale, [[0.3]], atol=1e-6)


@KINDS
def test_priors_on_the_model_and_on_its_likelihood_are_in_the_loss(kind):
    model = build(kind, X.repeat(2, 1), torch.cat([Y, Y + 0.01]), grad=G.repeat(2, 1))
    before = model.loss()
    priors = LogNormalPrior(np.log(7), 1e-2), LogNormalPrior(np.log(0.04), 1e-2)
    model.register_prior("scale", priors[0], lambda m: m.covar_module.outputscale)
    model.likelihood.register_prior("noise_prior", priors[1], lambda m: m.noise)
    held = model.covar_module.outputscale, model.likelihood.noise[0]
    close(model.loss(), before - sum(p.log_prob(v) for p, v in zip(priors, held, strict=True)))
    quiet_fit(model, consider=())
    close(model.covar_module.outputscale, 7, rtol=0.05)
    close(model.likelihood.noise, [0.04], rtol=0.05)


def test_a_kernel_assigned_later_is_as_if_given():
    model, given = (
        plainly_fitted("full", X, Y, grad=G),
        DerivativeGP(X, Y, grad=G, covar_module=MaternKernel()),
    )
    model.covar_module = MaternKernel()
    assert model.loss().isfinite()
    close(tensor(plain_fit(model).loss), plain_fit(given).loss, atol=1e-3)


def test_a_refit_keeps_the_structure_until_the_data_calls_for_a_search():
    points, values, slopes = sample(21, 2)
    earlier = fitted("full", points[:14], values[:14], grad=slopes[:14])

    def refit(n, values=values):
        model = DerivativeGP(points[:n], values[:n], grad=slopes[:n])
        return model, quiet_fit(model, start_from=earlier)

    model, report = refit(15)
    assert model.structure in [each.structure for _, each in earlier.members()]
    assert model.record.searched_points == 14 and report.evaluations <= 4 * len(earlier.members())
    assert refit(21)[0].record.searched_points == 21
    with pytest.warns(DistrustWarning, match="row 14"):
        refit(15, values.index_fill(0, torch.tensor(14), 50))


def test_a_batch_of_starts_has_the_losses_and_gradients_of_each_alone():
    with opened(DerivativeGP(X, Y, grad=G), "L-BFGS-B", 2, 0, False) as problem:
        start = problem.initial.having(
            warp=True, output_warp=True, form=Form(additive=True, subspace=1, rough=True)
        )
        start = with_term(problem, start, "subspace", 1, directions=0.5)
        starts = [start.having(noisy=(0, 1))] * 3
        objective = Objective(problem, problem.view(Trust()).likelihood, starts)
        theta = objective.theta + 0.1 * normal(*objective.theta.shape).numpy()
        together = objective(theta, np.arange(3))
        alone = [objective(theta[i : i + 1], np.array([i])) for i in range(3)]
    for batched, parts in zip(together, zip(*alone, strict=True), strict=True):
        close(tensor(batched), np.concatenate(parts), atol=1e-5, rtol=1e-5)

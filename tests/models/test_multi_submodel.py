from functools import cache

import pytest
import torch
from gpytorch.kernels import MaternKernel
from gpytorch.priors import GammaPrior

from gpytorch_degp import DerivativeGP, MultiSubmodel, Partial, Trend, gradient, observe
from gpytorch_degp.fitting import held_out, information, training_data

from ..helpers import (
    VALUE,
    close,
    mean_derivative,
    moments,
    normal,
    plain_fit,
    quiet_fit,
    raw_model,
    rmse,
    sample,
    smooth,
    uniform,
    well_conditioned,
)

GROUPS = [[0, 3, 4, 7], [1, 2], [5, 6, 8]]
X_TEST = 1.4 * uniform(7, 2, seed=3) - 0.2
OPERATORS = [VALUE, *gradient(2), Partial(0, 1)]


@pytest.mark.parametrize("lengthscale", [0.01, 0.3, 30])
def test_weights_sum_to_one_and_pick_a_points_own_group(lengthscale):
    model = well_conditioned()
    model.covar_module.base_kernel.lengthscale = lengthscale
    ensemble = MultiSubmodel(model, GROUPS)
    close(ensemble.weights(torch.cat([X_TEST, X_TEST + 50])).sum(-1), torch.ones(14))
    close(ensemble.weights(model.train_X), [[i in group for group in GROUPS] for i in range(9)])


def test_submodels_are_ordinary_models_and_the_ensemble_is_their_weighted_sum():
    X, y, G = sample(9, 2)
    ensemble = MultiSubmodel(raw_model(X, y, grad=G, lengthscale=0.3), GROUPS)
    posteriors, losses = ensemble.submodel_posteriors(X_TEST, OPERATORS), []
    for group, posterior in zip(GROUPS, posteriors, strict=True):
        own = torch.full_like(G, torch.nan)
        own[group] = G[group]
        alone = raw_model(X, y, grad=own, lengthscale=0.3)
        close(posterior.mean, alone.posterior(X_TEST, operators=OPERATORS).mean, 1e-7)
        close(posterior.variance, alone.posterior(X_TEST, operators=OPERATORS).variance, 1e-7)
        losses.append(alone.loss())
    close(ensemble.loss(), sum(losses) / 3, 1e-7)
    means = torch.stack([posterior.mean[:, 0] for posterior in posteriors], -1)
    close(ensemble.posterior(X_TEST).mean[:, 0], (ensemble.weights(X_TEST) * means).sum(-1))


def test_the_covariance_is_the_error_of_the_linear_predictor():
    X, _, _ = sample(5, 2)
    columns = [
        MultiSubmodel(raw_model(X, u[:, 0], grad=u[:, 1:], lengthscale=0.4), [[0, 1], [2, 3, 4]])
        for u in torch.eye(15).view(15, 5, 3)
    ]
    operators = [VALUE, *gradient(2)]
    linear = torch.stack(
        [m.posterior(X_TEST, operators=operators).mean.flatten() for m in columns], -1
    )
    nothing = raw_model(X[:0], [], lengthscale=0.4)
    prior = nothing.posterior(torch.cat([X_TEST, X]), operators=operators).distribution
    error = torch.cat([torch.eye(21), -linear], -1)
    joint = columns[0].posterior(X_TEST, operators=operators).distribution.covariance_matrix
    close(joint, error @ prior.covariance_matrix @ error.mT, 1e-7)


@pytest.mark.parametrize("options", [{}, {"mean_module": Trend(1)}, {"grad_var": 0.1}])
def test_never_surer_than_the_full_model_and_equal_to_it_with_one_group(options):
    model = well_conditioned(**options)
    full, one, three = (
        m.posterior(X_TEST, operators=OPERATORS).distribution
        for m in (model, MultiSubmodel(model, 1), MultiSubmodel(model, GROUPS))
    )
    close(one.mean, full.mean, 1e-6)
    close(one.covariance_matrix, full.covariance_matrix, 1e-6)
    close(MultiSubmodel(model, 1).loss(), model.loss(), 1e-6)
    assert torch.linalg.eigvalsh(three.covariance_matrix - full.covariance_matrix).min() > -1e-7


def test_the_surface_matches_data_at_every_order_with_or_without_a_value():
    X, y, _ = sample(6, 2)
    elsewhere = uniform(2, 2, seed=7)
    data = observe(smooth, X[:3], [Partial(0), Partial(0, 0, 1)]) + observe(
        smooth, X[3:], Partial(1, 1)
    )
    data += observe(smooth, elsewhere, [Partial(1), Partial(0, 0, 0)])
    ensemble = MultiSubmodel(
        raw_model(X, y, derivatives=data, lengthscale=0.3), [[i] for i in range(6)]
    )
    for item in data:
        close(mean_derivative(ensemble, item.X, item.operator), item.values, 1e-5)


def test_points_in_no_group_join_the_nearest():
    model = raw_model([0, 1, 2, 7, 8, 9], torch.zeros(6), grad=torch.ones(6, 1))
    labels = MultiSubmodel(model, [[5], [0]]).weights(model.train_X).argmax(-1)
    assert labels.tolist() == [1, 1, 1, 0, 0, 0]


def test_a_count_gives_compact_balanced_groups():
    X, y, G = sample(62, 2)
    labels = MultiSubmodel(DerivativeGP(X, y, grad=G), 4).weights(X).argmax(-1)
    assert sorted(labels.bincount().tolist()) == [15, 15, 16, 16]
    assert max(X[labels == k].var(0).sum() for k in range(4)) < 0.5 * X.var(0).sum()


@cache
def error_with_twins(gap):
    X = uniform(16, 2)
    if gap is not None:
        X = torch.cat([X, X[[0, 2, 4]] + gap * torch.nn.functional.normalize(normal(3, 2), dim=-1)])
    model = DerivativeGP(X, smooth(X), derivatives=observe(smooth, X, gradient(2)))
    ensemble = MultiSubmodel(model, [range(0, 16, 2), [*range(1, 16, 2), *range(16, len(X))]])
    plain_fit(ensemble, starts=1)
    return rmse(ensemble, *sample(300, 2, seed=1)[:2])


@pytest.mark.parametrize("gap", [0, 1e-8, 1e-4, 3e-3, 1e-2, 3e-2])
def test_twins_in_different_groups_cost_little(gap):
    assert error_with_twins(gap) <= 1.5 * error_with_twins(None)


def test_the_full_matrix_is_never_formed(monkeypatch):
    for module, name in (training_data, "CHEAP_ROWS"), (held_out, "SAMPLE_ROWS"):
        monkeypatch.setattr(module, name, 9)  # `fit` tries its members on a sample of that size
    monkeypatch.setattr(training_data, "LEAST_POINTS", 2)
    monkeypatch.setattr(information, "MOST_ROWS", 9)
    sizes, factorise = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(
        torch.linalg, "cholesky_ex", lambda K: sizes.append(K.shape) or factorise(K)
    )
    ensemble = well_conditioned("ensemble")
    with torch.no_grad():
        ensemble.loss()
    assert sizes == [(9, 9), (3, 6, 6)]
    plain_fit(ensemble, starts=1)
    assert ensemble.posterior(X_TEST).variance.isfinite().all()
    assert max(size[-1] for size in sizes) <= 18  # twice the sample, of the 27 rows


def test_a_kernel_or_mean_that_is_assigned_to_the_ensemble_is_used():
    X, y, G = sample(9, 2)
    ensemble = MultiSubmodel(DerivativeGP(X, y, grad=G), GROUPS)
    moments(ensemble, X_TEST)
    ensemble.covar_module, ensemble.mean_module = MaternKernel(), Trend(1)
    given = DerivativeGP(X, y, grad=G, covar_module=MaternKernel(), mean_module=Trend(1))
    close(moments(ensemble, X_TEST), moments(MultiSubmodel(given, GROUPS), X_TEST))
    assert ensemble.model.covar_module is ensemble.covar_module and quiet_fit(ensemble).converged


def test_values_alone_and_derivatives_alone():
    X, y, G = sample(9, 2)
    values = raw_model(X, y, lengthscale=0.3)
    close(MultiSubmodel(values, 3).posterior(X_TEST).mean, values.posterior(X_TEST).mean)
    slopes = MultiSubmodel(raw_model(X, None, grad=G, lengthscale=0.3), 3)
    close(slopes.posterior(X, operators=gradient(2)).mean, G, 1e-6)
    assert slopes.loss().isfinite()


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ([[0, 1], [1, 2]], "overlap"),
        ([[0], []], "empty"),
        ([], "empty"),
        ([[0], [9]], "out of range"),
        ([[-1]], "out of range"),
        ([[0.5]], "row numbers"),
        ([0, 1], "row numbers"),
        (0, "count from 1 to 9"),
        (10, "count from 1 to 9"),
    ],
)
def test_bad_groups(groups, message):
    with pytest.raises(ValueError, match=f"groups.*{message}"):
        MultiSubmodel(well_conditioned(), groups)


def test_conditioning_keeps_the_ensembles_own_priors():
    X, y, G = sample(9, 2)
    ensemble = MultiSubmodel(DerivativeGP(X[:8], y[:8], grad=G[:8]), 2)
    ensemble.register_prior("own", GammaPrior(3.0, 6.0), lambda m: m.covar_module.outputscale)
    updated = ensemble.condition_on_observations(X[8:], y[8:])
    assert [name for name, *_ in updated.named_priors()] == ["own"]

import pytest
import torch
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths, get_matheron_path_model
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, RQKernel

from gpytorch_degp import DerivativeGP, MultiSubmodel, Partial, Trend, gradient, observe
from gpytorch_degp.solvers import dense

from ..helpers import (
    VALUE,
    close,
    moments,
    plain_fit,
    raw_model,
    sample,
    smooth,
    uniform,
    well_conditioned,
    with_lengthscale,
)

X_TEST, OPERATORS = uniform(4, 2, seed=9), [VALUE, *gradient(2)]


def assert_same(model, other, X=X_TEST):
    one, two = (m.posterior(X, operators=OPERATORS) for m in (model, other))
    close(one.mean, two.mean, 1e-7)
    close(one.variance, two.variance, 1e-7)
    close(one.distribution.covariance_matrix, two.distribution.covariance_matrix, 1e-7)


@pytest.mark.parametrize("trend", [False, True])
def test_conditioning_updates_the_factor_and_equals_a_rebuild(trend, monkeypatch):
    X, y, G = sample(8, 2)
    G[7, 0] = torch.nan
    extra = observe(smooth, uniform(2, 2, seed=4), Partial(0, 1))

    def made(n, **more):
        options = {"mean_module": Trend(1)} if trend else {}
        model = DerivativeGP(X[:n], y[:n], grad=G[:n], **options, **more)
        model.covar_module.base_kernel.lengthscale = 0.3
        model.likelihood.active[1] = True
        return model

    model, rebuilt = made(6), made(8, derivatives=extra)
    rebuilt.load_state_dict(model.state_dict())
    before, _ = model.posterior(X_TEST).mean, rebuilt.posterior(X_TEST)
    with monkeypatch.context() as patch:
        patch.delattr(dense, "_factorised")
        updated = model.condition_on_observations(X[6:], y[6:], G[6:], extra)
        assert_same(updated, rebuilt)
    close(updated.train_targets, y)
    close(updated.loss(), rebuilt.loss())
    for m in updated, rebuilt:
        m.covar_module.base_kernel.lengthscale = 0.25
    assert_same(updated, rebuilt)
    close(model.posterior(X_TEST).mean, before)


def test_conditioning_on_data_that_the_model_has_changes_nothing():
    model, (X, y, G) = well_conditioned(), sample(9, 2)
    model.posterior(X)
    assert_same(model.condition_on_observations(X[:2], y[:2], G[:2]), model)


@pytest.mark.parametrize("operators", [None, OPERATORS])
def test_each_fantasy_is_a_model_given_its_sample(operators):
    X, y, G = sample(6, 2)
    model = raw_model(X, y, 0.01, grad=G, grad_var=0.2, lengthscale=0.3)
    X_new, sampler = uniform(3, 2, 2, seed=1), SobolQMCNormalSampler(torch.Size([4]), seed=0)
    fantasy = model.fantasize(X_new, sampler, operators=operators)
    assert fantasy.batch_shape == (4, 3) and fantasy.train_targets.shape == (4, 3, 8)
    drawn = sampler(model.posterior(X_new, observation_noise=True, operators=operators))[2, 1]
    slopes = {"grad": drawn[:, 1:], "grad_var": 0.2} if operators else {}
    single = model.condition_on_observations(X_new[1], drawn[:, 0], noise=0.01, **slopes)
    close(fantasy.posterior(X_TEST).mean[2, 1], single.posterior(X_TEST).mean)
    close(fantasy.posterior(X_TEST).variance[2, 1], single.posterior(X_TEST).variance)
    assert fantasy.fantasize(X_new, sampler).posterior(X_TEST).mean.shape == (4, 4, 3, 4, 1)
    close(
        model.fantasize(X_new[:, :0], sampler).posterior(X_TEST).mean[0, 0],
        model.posterior(X_TEST).mean,
    )


def test_a_model_list_conditions_each_model():
    model, (X, y, _) = well_conditioned(), sample(2, 2, seed=3)
    listed = ModelListGP(model, model).condition_on_observations(
        [X, X], torch.stack([y, y + 1], -1)
    )
    close(listed.posterior(X).mean, torch.stack([y, y + 1], -1), 1e-6)


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"warp": "asinh"},
        lambda: {"mean_module": Trend(1), "grad_var": 0.3},
        lambda: {"covar_module": with_lengthscale(MaternKernel(2.5), 0.5)},
        lambda: {"covar_module": RQKernel() * PeriodicKernel() + RBFKernel(active_dims=[0])},
    ],
)
def test_paths_have_the_posteriors_moments(make):
    X, y, G = sample(4, 2)
    model = DerivativeGP(X, y, grad=G, **make())
    X_test = torch.cat([X_TEST, X_TEST + 1])
    draws = torch.cat([draw_matheron_paths(model, torch.Size([200]))(X_test) for _ in range(5)])
    posterior = model.posterior(X_test)
    z = (draws - posterior.mean[:, 0]) / posterior.variance[:, 0].sqrt()
    assert z.mean(0).abs().max() < 0.15 and (z.std(0) - 1).abs().max() < 0.25


def test_paths_follow_the_derivative_data():
    X, y, G = sample(8, 2)
    model = DerivativeGP(X[:6], y[:6], grad=G[:6])
    plain_fit(model, starts=1)
    model.posterior(X)
    model = model.condition_on_observations(X[6:], y[6:], G[6:])
    points = X.expand(3, 8, 2).clone().requires_grad_()
    values = draw_matheron_paths(model, torch.Size([3]))(points)
    close(values, y.expand(3, 8), 1e-4)
    close(torch.autograd.grad(values.sum(), points)[0], G.expand(3, 8, 2), 1e-3)
    assert get_matheron_path_model(model).posterior(X).mean.shape == (8, 1)


def test_an_ensembles_new_points_join_the_nearest_group():
    X, y, G = sample(11, 2)
    ensemble = MultiSubmodel(well_conditioned(), [[0, 1, 2, 3], [4, 5, 6, 7, 8]])
    updated = ensemble.condition_on_observations(X[9:], y[9:], G[9:])
    unit = ensemble.scaling.unit_points(X)
    nearest = torch.cdist(unit, unit[:9]).argmin(-1)
    groups = [side.nonzero()[:, 0] for side in (nearest < 4, nearest >= 4)]
    rebuilt = MultiSubmodel(DerivativeGP(X, y, grad=G), groups)
    rebuilt.load_state_dict(ensemble.state_dict())
    close(moments(updated, X_TEST), moments(rebuilt, X_TEST))
    assert len(ensemble.data) == 27


def test_an_ensembles_fantasies_follow_its_joint_posterior():
    ensemble, sampler = well_conditioned("ensemble"), SobolQMCNormalSampler(torch.Size([3]), seed=0)
    fantasies, joint = ensemble.fantasize(X_TEST[:1], sampler), ensemble.posterior(X_TEST)
    covariance = joint.distribution.covariance_matrix
    gain, drawn = covariance[0] / covariance[0, 0], fantasies.train_targets[:, -1:]
    mean, std = moments(fantasies, X_TEST)[..., 0]
    close(mean, joint.mean[:, 0] + (drawn - joint.mean[0]) * gain, 1e-7)
    close(std[0] ** 2, covariance.diagonal() - gain * covariance[0], 1e-7)


def test_an_ensembles_paths_have_its_moments():
    ensemble = well_conditioned("ensemble")
    draws = draw_matheron_paths(ensemble, torch.Size([1000]))(X_TEST)
    mean, std = moments(ensemble, X_TEST)[..., 0]
    z = (draws - mean) / std
    assert z.mean(0).abs().max() < 0.15 and (z.std(0) - 1).abs().max() < 0.25


def test_what_is_unsupported_is_refused():
    with pytest.raises(NotImplementedError, match="LinearKernel"):
        draw_matheron_paths(
            raw_model(X_TEST, torch.zeros(4), covar_module=LinearKernel()), torch.Size([1])
        )

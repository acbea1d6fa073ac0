"""`FieldGP`, against plain kriging of each output, and on a field that is known."""

import copy
import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import (
    GenericMCObjective,
    LogExpectedImprovement,
    ScalarizedPosteriorTransform,
    qLogNoisyExpectedImprovement,
)
from botorch.optim import optimize_acqf
from scipy import stats

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    DistrustWarning,
    FieldGP,
    MultiOutputGP,
    Observed,
    Partial,
    export,
    fit,
    gradient,
    leave_one_out,
    load,
    plots,
    save,
    uq,
)
from gpytorch_degp.fitting.information import Informed
from gpytorch_degp.fitting.objective import Objective
from gpytorch_degp.fitting.problem import opened

from ..helpers import close, moments, normal, tensor, uniform

M, OPERATORS = 40, [Partial(), *gradient(3)]
PLACES, TEST = torch.linspace(0, 1, M, dtype=torch.float64), uniform(200, 3, seed=5)


def field(x):
    """A wave with a fixed end."""
    return 2 + (PLACES * (2 + 3 * x[0])).sin() * (1 + x[1]) + x[2] * PLACES**2


def runs(n, seed=0):
    X = uniform(n, 3, seed=seed)
    return X, torch.vmap(field)(X), torch.vmap(torch.func.jacfwd(field))(X)


@cache
def trained():
    X, Y, J = runs(8)
    fit(model := FieldGP(X, Y, grad=J))
    return model


def error(model, scales=1):
    truth = torch.vmap(field)(TEST).numpy()
    return np.sqrt(np.mean((model.predict(TEST) / scales - truth) ** 2) / truth.var(0).mean())


def mixed():
    """With a failed run, missing columns, a repeat, and rays of which one lies along an axis."""
    (X, Y, J), (Z, _, K), rays = runs(6), runs(3, 1), normal(3, 3)
    rays[0] = tensor([0, -2, 0])
    X[5], Y[5], J[5] = X[4], Y[4], J[4]
    Y[0], J[0], J[1, :, 2], J[2] = torch.nan, torch.nan, torch.nan, torch.nan
    return X, Y, J, Z, rays, (K @ rays[..., None])[..., 0]


def test_each_output_is_kriged_with_the_one_kernel_and_its_own_scale():
    X, Y, J, Z, rays, along = mixed()
    model = FieldGP(X, Y, grad=J, derivatives=[Observed(Directional(rays), Z, along)])
    mean, std = map(torch.tensor, model.predict(TEST[:4], OPERATORS, return_std=True))
    for j in 7, M - 1:
        more = [Observed(Directional(rays), Z, along[:, j])]
        one = DerivativeGP(X, Y[:, j] - Y[:, j].nanmean(), grad=J[:, j], derivatives=more)
        one.scaling.y_mean.zero_()
        expected, prior = moments(one, TEST[:4], OPERATORS), one.prior
        expected[0, :, 0] += Y[:, j].nanmean()
        misfit = one.given_likelihood.evidence(prior, prior.vectors(one.data)).gram[0, 0]
        close(mean[:, j], expected[0], 1e-7)
        close(std[:, j], expected[1] * (misfit / len(one.data)).sqrt(), 1e-7)


def test_the_fit_is_accurate_and_covers():
    X, Y, J = runs(200, 5)
    mean, std = trained().predict(X, OPERATORS, return_std=True)
    covered = np.abs(mean - torch.cat([Y[..., None], J], -1).numpy()) <= 1.96 * std
    assert error(trained()) < 0.01 and covered[:, 1:].mean((0, 1)).min() > 0.88
    assert (mean[:, 0, 0] == 2).all() and not std[:, 0].any()
    fit(alone := FieldGP(*runs(8)[:2]))
    assert 5 * error(trained()) < error(alone) < 0.5


def test_units_and_outputs_that_are_never_given():
    (X, Y, J), scales = runs(8), 10 ** (3 * normal(M))
    Y[:, 3], J[:, 3] = torch.nan, torch.nan
    fit(model := FieldGP(X, Y * scales, grad=J * scales[:, None]))
    found = model.predict(TEST) / scales.numpy()
    assert np.isnan(found[:, 3]).all() and np.isfinite(leave_one_out(model).rmse)
    assert np.abs(np.delete(found - trained().predict(TEST), 3, 1)).max() < 0.02
    with pytest.raises(ValueError, match="NaN in every run"):
        model.combine(np.ones(M))


def test_the_quick_gradient_of_the_pooled_loss_equals_autograds():
    X, Y, J = runs(5)
    model = FieldGP(X, Y, grad=J, warp="asinh")
    with opened(model.guide, given=model.pooled()) as problem:
        start = problem.initial.having(noisy=(0, 1))
        likelihood = problem.view(start.structure.trust).likelihood
        quick, plain = (kind(problem, likelihood, [start]) for kind in (Informed, Objective))
        theta = quick.theta[0] + 0.1 * normal(len(quick.theta[0])).numpy()
        (loss, derive), expected = quick.at(theta, 0), plain(theta[None], np.array([0]))
        assert quick.applies() and loss == pytest.approx(expected[0][0])
        np.testing.assert_allclose(derive()[0], expected[1][0], atol=1e-5)


@cache
def averaged():
    X, Y, J = runs(5)
    fit(model := FieldGP(X, Y, grad=J))
    assert model.guide.others
    return model


def test_sums_samples_and_variances_agree():
    model, weights, X = averaged(), normal(M), TEST[:2]
    one, posterior = model.combine(weights), model.posterior(X, operators=OPERATORS[:2])
    expected = one.posterior(X, operators=OPERATORS[:2])
    close(posterior.mean.view(2, M, 2).mT @ weights, expected.mean, 1e-4)
    torch.manual_seed(0)
    samples = posterior.rsample(torch.Size([20_000]))
    close(samples.var(0), posterior.variance, 1e-20, 0.05)
    sums = (samples.view(-1, 2, M, 2).mT @ weights).flatten(1)
    units = expected.variance.flatten().sqrt()
    close(
        (sums / units).mT.cov(),
        expected.distribution.covariance_matrix / units / units[:, None],
        0.04,
    )
    scalar = model.posterior(X, posterior_transform=ScalarizedPosteriorTransform(weights, 1.0))
    close(scalar.mean - 1, expected.mean[:, :1], 1e-4)
    close(scalar.variance, expected.variance[:, :1], 0, 1e-2)
    close(model.posterior(X, [5, 2]).variance, model.posterior(X).variance[:, [5, 2]])
    assert type(one) is DerivativeGP and fit(one).weights


def test_botorch_finds_the_lowest_peak():
    model, bounds = trained(), tensor([[0, 0, 0], [1, 1, 1]])
    peak = GenericMCObjective(lambda Y, X=None: -Y.amax(-1))
    acquisition = qLogNoisyExpectedImprovement(model, runs(8)[0], objective=peak, cache_root=False)
    x, _ = optimize_acqf(acquisition, bounds, 1, 2, 16, {"maxiter": 15})
    assert field(x[0]).max() < 3.1 < runs(8)[1].amax(-1).min()
    mean = ScalarizedPosteriorTransform(torch.ones(M).double())
    assert LogExpectedImprovement(model, 100.0, mean)(TEST[:3, None]).isfinite().all()


def test_conditioning_and_leaving_out_equal_a_rebuild():
    X, Y, J = runs(6)
    whole, fewer = FieldGP(X, Y, grad=J), FieldGP(X[1:], Y[1:], grad=J[1:])
    fewer.load_state_dict(whole.state_dict())
    more = fewer.condition_on_observations(X[:1], Y[:1], grad=J[:1])
    close(more.posterior(X).mean, Y, 1e-6)
    found = leave_one_out(more)
    close(found.observed, Y.roll(-1, 0)), close(found.X, X.roll(-1, 0))
    close(found.mean[-1], fewer.posterior(X[:1]).mean[0], 1e-6)
    ratios = (more.process().scales / fewer.process().scales)[1:]
    close(found.variance[-1, 1:], fewer.posterior(X[:1]).variance[0, 1:] * ratios, 0, 1e-5)
    fit(more, start_from=trained())
    assert error(more) < 0.1


def test_files_pickles_and_exports(tmp_path):
    save(model := averaged(), tmp_path / "field")
    expected = np.array(model.predict(TEST[:6], return_std=True))
    for other in load(tmp_path / "field"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        np.testing.assert_allclose(other.predict(TEST[:6], return_std=True), expected, atol=1e-10)
    np.testing.assert_allclose(torch.stack(export(model, True)(TEST[:6])), expected, atol=1e-6)


def test_labels_are_matched_and_drawn():
    (X, Y, J), names = runs(6), [0.5 * i for i in range(M)]
    frame, results = pd.DataFrame(X, columns=list("abc")), pd.DataFrame(Y, columns=names)
    slopes = Observed(Partial("b"), frame, pd.DataFrame(J[..., 1], columns=names).iloc[:, ::-1])
    model = FieldGP(frame, results, derivatives=[slopes])
    fit(model, consider=())
    np.testing.assert_allclose(
        model.predict(frame[["c", "a", "b"]], Partial("b")), J[..., 1:2], atol=0.05
    )
    one = model.combine(pd.Series({1.5: 2.0}, name="lift"))
    np.testing.assert_allclose(one.predict(frame), 2 * model.predict(frame)[:, 3], atol=1e-6)
    ax = plots.plot_field(model, frame.iloc[0], truth=Y[0])
    assert one.output == "lift" and list(ax.lines[0].get_xdata()) == names
    np.testing.assert_allclose(ax.lines[0].get_ydata(), Y[0], atol=0.02)


def test_studies_give_fields():
    model, inputs, options = averaged(), [stats.uniform()] * 3, {"samples": 2**10}
    one, spread = model.combine(np.eye(M)[30]), uq.moments(model, inputs, **options)
    indices = uq.sobol_indices(model, inputs, second_order=True, **options)
    own = (
        uq.moments(one, inputs, **options),
        uq.sobol_indices(one, inputs, second_order=True, **options),
    )
    pairs = [(getattr(spread, name), getattr(own[0], name)) for name in ("mean", "variance")]
    pairs += [
        (getattr(indices, k), getattr(own[1], k))
        for k in ("first_order", "total_order", "second_order")
    ]
    for whole, single in pairs:
        np.testing.assert_allclose(whole.value[..., 30], single.value, atol=2e-3)
        assert 0.4 < whole.surrogate_std[..., 30].sum() / np.sum(single.surrogate_std) < 2.5
    assert not indices.total_order.value[:, 0].any() and "40 outputs" in repr(indices)
    assert len(indices.plot().lines) == 3 and len(spread.plot().lines) == 1


def spoiled(tensor, index, value=torch.nan):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda X, Y, J: FieldGP(X, Y, grad=J.mT), r"expected \(n, m, d\).*transposed"),
        (lambda X, Y, J: FieldGP(X, Y.mT), "transposed"),
        (lambda X, Y, J: FieldGP(X, Y[:, 0]), r"expected \(n, m\)"),
        (lambda X, Y, J: FieldGP(X, Y, grad=J[..., :2]), "with NaN"),
        (lambda X, Y, J: FieldGP(X, spoiled(Y, (2, 7))), "Y is nan at run 2, output 7"),
        (lambda X, Y, J: FieldGP(X, Y, grad=spoiled(J, 1, torch.inf)), "grad is inf at run 1"),
        (lambda X, Y, J: FieldGP(X, Y * torch.nan), "no run with results"),
        (lambda X, Y, J: FieldGP(X, Y, derivatives=[Observed(Partial(0), X, Y[:, 0])]), "shape"),
        (
            lambda X, Y, J: DerivativeGP(X, None, derivatives=[Observed(Partial(0), X, Y)]),
            "FieldGP",
        ),
        (lambda X, Y, J: fit(FieldGP(X, Y, grad=-J)), "sign of the derivatives"),
        (lambda X, Y, J: fit(FieldGP(X, Y), require=["subspace"]), "cannot share"),
        (lambda X, Y, J: FieldGP(X, Y).combine([1, 2]), "expected 40 finite"),
        (lambda X, Y, J: uq.active_subspace(FieldGP(X, Y), [0, 0, 0]), "Use combine"),
    ],
)
def test_errors(make, words):
    with pytest.raises(ValueError, match=words):
        make(*runs(10))


def test_too_much_data_a_wrong_run_and_many_separate_outputs():
    with pytest.raises(MemoryError, match="fewer outputs"):
        FieldGP(uniform(10**4, 3), np.broadcast_to(1.0, (10**4, 10**8)))
    X, Y, J = runs(14)
    with pytest.warns(DistrustWarning, match=r"runs \[4\]"):
        fit(FieldGP(X, spoiled(Y, 4, -999), grad=J), consider=())
    with pytest.warns(DistrustWarning, match="input 1 seem to disagree"):
        fit(FieldGP(X, Y, grad=J * tensor([1, 10, 1])), consider=())
    with pytest.warns(UserWarning, match="FieldGP"):
        MultiOutputGP(X[:2], uniform(2, 51))

"""`solver="vecchia"`, against the dense model and against kriging that is written out."""

import pickle

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import LinearKernel, MaternKernel, ScaleKernel

from gpytorch_degp import (
    Bounded,
    DerivativeGP,
    Directional,
    DistrustWarning,
    Partial,
    Trend,
    export,
    gradient,
    hessian,
    laplacian,
    leave_one_out,
    load,
    observe,
    save,
)
from gpytorch_degp.inference.likelihood import Likelihood
from gpytorch_degp.inference.vecchia import method as vecchia
from gpytorch_degp.prior.terms import Form
from gpytorch_degp.solvers import batches

from ..helpers import (
    VALUE,
    autograd_covariance,
    close,
    mean_derivative,
    moments,
    normal,
    quiet_fit,
    raw_model,
    rbf,
    sample,
    smooth,
    uniform,
)
from ..zoo import EVERY_TERM, with_terms


def with_gradients(n=9, d=2, **options):
    X, y, G = sample(n, d)
    return DerivativeGP(X, y, grad=G, **options)


def mixed(**options):
    X, y, G = sample(9, 2)
    y[3] = G[4, 0] = torch.nan
    others = [
        *observe(smooth, X[:1], hessian(2)),
        *observe(smooth, uniform(2, 2, seed=2), [laplacian(2), Directional(normal(2, 2))]),
    ]
    return DerivativeGP(X, y, 1e-3, grad=G, derivatives=others, **options)


def with_categories(**options):
    X, y, G = sample(9, 2)
    X = torch.column_stack([X, torch.arange(9) % 2])
    return DerivativeGP(X, y, grad=G, cat_dims=[2], **options)


MODELS = {
    "gradients": with_gradients,
    "values": lambda **options: DerivativeGP(*sample(9, 2)[:2], **options),
    "slopes": lambda **options: DerivativeGP(
        sample(9, 2)[0], None, grad=sample(9, 2)[2], **options
    ),
    "mixed": mixed,
    "wide": lambda **options: with_gradients(4, 7, **options),
    "trend": lambda **options: with_gradients(mean_module=Trend(1), **options),
    "every term": lambda **options: with_terms(EVERY_TERM, warp="asinh", **options),
    "logarithm": lambda **options: with_terms(Form(), "log", **options),
    "categories": with_categories,
    "kernel": lambda **options: with_gradients(
        covar_module=ScaleKernel(MaternKernel()) + LinearKernel(), **options
    ),
}


def shortened(model, lengthscale=0.3):
    if model.has_default_kernel:
        model.covar_module.base_kernel.lengthscale = lengthscale
    return model


def points_in(model, *shape):
    X = model.scaling.lower + model.scaling.span * uniform(*shape, model.data.dim, seed=1)
    X[..., model.roles.axes] = X[..., model.roles.axes].round()
    return X


@pytest.fixture
def patched(monkeypatch):
    """Small data is trained on patches too."""
    monkeypatch.setattr(vecchia, "SUBSET_ROWS", 0)


@pytest.mark.parametrize("name", MODELS)
def test_with_every_point_a_neighbour_it_is_the_dense_model(name):
    def results(model):
        X, found = points_in(model, 2, 3).requires_grad_(), [model.loss()]
        for operators in [VALUE], [VALUE, Partial(1), Partial(0) - Partial(0, 1)]:
            posterior = model.posterior(X, observation_noise=True, operators=operators)
            joint = posterior.distribution.covariance_matrix
            found += [posterior.mean, posterior.variance, joint]
            found += torch.autograd.grad(posterior.mean.sum() + joint.sum(), X)
        fantasy = model.fantasize(X[0, :2], SobolQMCNormalSampler(torch.Size([2]), seed=0))
        return [*found, moments(fantasy, X[1])]

    dense, near = (shortened(MODELS[name](solver=solver)) for solver in ("cholesky", "vecchia"))
    for found, expected in zip(results(near), results(dense), strict=True):
        close(found, expected, atol=1e-6 * float(expected.detach().abs().max()), rtol=1e-6)
    if name not in ("slopes", "trend"):  # the dense model fits its trend again for each point
        close(leave_one_out(near).mean, leave_one_out(dense).mean, atol=1e-6)
        close(leave_one_out(near).variance, leave_one_out(dense).variance, rtol=1e-5)


@pytest.mark.parametrize("second_order", [False, True])
def test_the_joint_covariance_is_that_of_the_errors_of_local_kriging(second_order):
    (X, y, G), test, asked = sample(8, 2), uniform(4, 2, seed=1), [VALUE, Partial(0)]
    extra = observe(smooth, X, Partial(0, 1)) if second_order else []
    options = {"lengthscale": 0.4, "solver": "vecchia", "neighbours": 3}
    model = raw_model(X, y, 0.01, grad=G, grad_var=0.02, derivatives=extra, **options)

    given = [VALUE, *gradient(2), Partial(0, 1)][: 3 + second_order]
    data = torch.column_stack([y, G, *(each.values for each in extra)]).flatten()
    noise = torch.tensor([0.01, 0.02, 0.02, 0])[: len(given)].repeat(8).double()
    K = autograd_covariance(rbf(0.4), X, given, X, given) + noise.diag()
    cross = autograd_covariance(rbf(0.4), test, asked, X, given)
    weights = torch.zeros_like(cross)
    for i, near in enumerate(torch.cdist(test, X).argsort()[:, :3].repeat_interleave(2, 0)):
        rows = torch.arange(len(K)).view(8, -1)[near].flatten()
        weights[i, rows] = torch.linalg.solve(K[rows][:, rows], cross[i, rows])
    expected = autograd_covariance(rbf(0.4), test, asked, test, asked)
    expected += weights @ K @ weights.mT - weights @ cross.mT - cross @ weights.mT

    posterior = model.posterior(test, operators=asked)
    close(posterior.mean.flatten(), weights @ data, atol=1e-7)
    close(posterior.variance.flatten(), expected.diagonal(), atol=1e-7)
    close(posterior.distribution.covariance_matrix, expected, atol=1e-7)


def test_predicted_derivatives_are_those_of_the_mean():
    model, X = shortened(with_gradients(40, solver="vecchia", neighbours=6)), uniform(3, 2, seed=1)
    for operator in Partial(1), Partial(0, 1):
        found = model.posterior(X, operators=operator).mean[:, 0]
        close(found, mean_derivative(model, X, operator), atol=1e-6)


@pytest.mark.parametrize("noisy", [False, True])
def test_reducing_to_the_span_changes_nothing(noisy, patched, monkeypatch):
    def results():
        model = shortened(with_gradients(20, 6, solver="vecchia", neighbours=4), 1.0)
        model.likelihood.active[:2] = noisy
        loss, X = model.loss(), uniform(3, 6, seed=1)
        sample, prior = model.given_likelihood, model.prior
        held_out = torch.stack(sample.held_out(prior, sample.data.point))
        return type(sample.solver(prior.system(sample.data))._batches[0]), [
            loss,
            *torch.autograd.grad(loss, list(model.covar_module.parameters())),
            moments(model, X, [VALUE, *gradient(6)]),
            held_out[:, sample.data.orders == 0],
        ]

    kind, reduced = results()
    monkeypatch.setattr(batches, "is_reducible", lambda system, cells: False)
    other_kind, plain = results()
    assert (kind, other_kind) == (batches.SpanBatch, batches.Batch)
    for found, expected in zip(reduced, plain, strict=True):
        close(found, expected, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("pieces", [1, 3])
def test_patches_are_independent_dense_models(pieces, patched, monkeypatch):
    monkeypatch.setattr(batches, "piece_size", lambda size, device: 3 // pieces)
    model = shortened(mixed(solver="vecchia", neighbours=3))
    patches, parameters = model.given_likelihood, list(model.covar_module.parameters())
    labels, prior = patches.labels[patches.data.point], model.prior
    parts = [Likelihood(patches.data.select(labels == k)) for k in range(3)]
    losses = [patches.loss(prior)]
    losses.append(sum(part.loss(prior) for part in parts))
    found, expected = ([loss, *torch.autograd.grad(loss, parameters)] for loss in losses)
    for ours, plain in zip(found, expected, strict=True):
        close(ours, plain, atol=1e-7, rtol=1e-7)
    together = torch.stack(patches.held_out(prior, patches.data.point))
    for k, part in enumerate(parts):
        alone = torch.stack(part.held_out(prior, part.data.point))
        close(together[:, patches.data.selection(labels == k)], alone, atol=1e-6, rtol=1e-6)


def test_neighbours_are_near_in_the_inputs_that_matter():
    def f(X):
        return (9 * X[:, 0]).sin()

    (X, y, G), test = sample(200, 6, f=f), uniform(50, 6, seed=1)
    for extra in [], [LinearKernel()]:  # a sum has no lengthscales of its own
        kernel = MaternKernel(ard_num_dims=6).double()
        kernel.lengthscale = torch.tensor([0.3, *[300] * 5])
        for linear in extra:
            linear.variance = 1e-6
        options = {"covar_module": sum(extra, kernel), "solver": "vecchia", "neighbours": 4}
        close(moments(DerivativeGP(X, y, grad=G, **options), test)[0, :, 0], f(test), atol=0.01)


def test_leaving_out_a_point_leaves_out_its_near_repeats(patched):
    X = uniform(30, 2)
    X = torch.cat([X, X[:1] + 1e-7])
    model = raw_model(X, smooth(X), lengthscale=0.2, solver="vecchia", neighbours=5)
    rest = X[1:30]
    without = raw_model(rest, smooth(rest), lengthscale=0.2, solver="vecchia", neighbours=5)
    close(leave_one_out(model).mean[0], moments(without, X[:1])[0, 0, 0], atol=1e-7)


def test_a_fit_finds_waves_that_a_random_sample_would_take_for_noise():
    def f(X):
        return (150 * X[:, 0]).sin() * (110 * X[:, 1]).cos()

    (X, y, G), test = sample(12_000, 2, f=f), uniform(200, 2, seed=1)
    model = DerivativeGP(X, y, grad=G, solver="vecchia", neighbours=12)
    report = quiet_fit(model, consider=())
    mean, spread = moments(model, test)[..., 0]
    assert not report.distrusted and (mean - f(test)).std() < 2e-3
    assert ((mean - f(test)).abs() < 1.96 * spread).double().mean() > 0.85


@pytest.mark.parametrize("step", [0, 1])
def test_gross_errors_outside_the_patches_are_set_aside(step, monkeypatch):
    def f(X):
        return (9 * X).sin().prod(-1) + step * (X[:, 0] > 0.96)

    monkeypatch.setattr(vecchia, "PATCHES", (6, 6))
    X, y, G = sample(3000, 2, f=f)
    wrong = (X - 0.4).norm(dim=-1).argsort()[[0, 1, 400]]
    y[wrong[:2]], G[wrong[2]] = 1e20, 100 * G[wrong[2]]
    model = DerivativeGP(X, y, grad=G, solver="vecchia", neighbours=12)
    with pytest.warns(DistrustWarning):
        report = quiet_fit(model, consider=())
    assert report.distrusted_rows == sorted(wrong.tolist())
    close(moments(model, X[wrong])[0, :, 0], f(X[wrong]), atol=1e-4)


@pytest.mark.parametrize("name", ["mixed", "trend"])
def test_paths_have_the_posteriors_moments(name):
    model, asked = shortened(MODELS[name](solver="vecchia", neighbours=3)), [VALUE, Partial(0)]
    posterior = model.posterior(X := uniform(3, 2, seed=1), operators=asked)
    draws = draw_matheron_paths(model, torch.Size([3000]))(X, operators=asked)
    scaled = ((draws - posterior.mean) / posterior.variance.sqrt()).flatten(1)
    spreads = posterior.variance.sqrt().flatten()
    expected = posterior.distribution.covariance_matrix / spreads / spreads[:, None]
    close(scaled.mT @ scaled / len(scaled), expected, atol=0.2)


def test_acquisition_and_conditioning():
    model = shortened(with_gradients(60, solver="vecchia", neighbours=8), 0.5)
    box, best = torch.tensor([[0.0, 0], [1, 1]]).double(), model.train_targets.max()
    highest = smooth(uniform(5000, 2)).max()
    for kind, q in (LogExpectedImprovement, 1), (qLogExpectedImprovement, 2):
        X = optimize_acqf(kind(model, best), box, q, 4, 128, {"maxiter": 20})[0]
        assert smooth(X).max() > highest - 0.01
    updated = model.condition_on_observations(X[:1], smooth(X[:1]))
    close(moments(updated, X[:1])[0, 0], smooth(X[:1]), atol=1e-6)
    assert model.posterior(X[[0, 0, 1]]).rsample().isfinite().all()


def test_no_points_and_flat_data(patched):
    model, X = with_gradients(40, solver="vecchia", mean_module=Trend(1)), uniform(40, 2)
    assert moments(model, X[:0]).shape == (2, 0, 1)
    same = model.fantasize(X[:0], SobolQMCNormalSampler(torch.Size([1])))
    close(moments(same, X[:2] / 2)[:, 0], moments(model, X[:2] / 2))
    flat = DerivativeGP(X, 0 * X[:, 0] + 3, grad=0 * X, solver="vecchia", neighbours=5)
    quiet_fit(flat, consider=())
    close(moments(flat, X / 2)[0], torch.full((40, 1), 3))


def test_it_is_stored_with_its_neighbours(tmp_path, patched):
    model, X = shortened(with_gradients(20, solver="vecchia", neighbours=4)), uniform(3, 2, seed=1)
    save(model, tmp_path / "model")
    for other in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), model.clone():
        close(moments(other, X), moments(model, X))
        close(other.loss(), model.loss())


def test_what_it_refuses():
    model, X = with_gradients(40, solver="vecchia"), uniform(3, 2)
    bound = [Bounded(Partial(0), X, lower=0)]
    for work, words in [
        (lambda: with_gradients(solver="vecchia", derivatives=bound), "Bounded"),
        (lambda: model.condition_on_observations(X, smooth(X), derivatives=bound), "Bounded"),
        (lambda: with_gradients(solver="vecchia", fidelity_dim=1), "fidelity_dim"),
        (lambda: with_gradients(solver="vecchia", neighbours=2.5), "whole number"),
        (lambda: with_gradients(solver="vecchia", distributed=True), "init_process_group"),
        (lambda: with_gradients(neighbours=5), "vecchia"),
        (lambda: export(model), "exported"),
        (lambda: torch.func.grad(lambda x: model.posterior(x).mean.sum())(X), "torch.func"),
        (lambda: model.posterior(uniform(100_000, 2)).distribution, "smaller batches"),
    ]:
        with pytest.raises((ValueError, NotImplementedError, MemoryError), match=words):
            work()


def test_the_jumps_between_sets_of_neighbours_are_within_the_error_bars():
    X, y, G = sample(200, 2, f=lambda X: (30 * X[:, 0] * X[:, 1]).sin())
    quiet_fit(model := DerivativeGP(X, y, grad=G, solver="vecchia", neighbours=6), consider=())
    line = torch.linspace(0, 1, 5000, dtype=X.dtype)[:, None] * X.new_tensor([1.0, 0.8])
    mean, std = map(torch.from_numpy, model.predict(line, return_std=True))
    # A third difference takes out the smooth part, and doubles a step.
    jumps = mean.diff(3).abs() / 2 / std[3:].maximum(std[:-3])
    assert 0.05 < jumps.max() < 2

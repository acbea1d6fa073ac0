"""Everything runs on the data's device."""

import contextlib

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.sampling import IIDNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, ScaleKernel
from scipy import stats

from gpytorch_degp import (
    Directional,
    DistrustWarning,
    MultiOutputGP,
    Partial,
    Trend,
    check_gradients,
    export,
    hessian,
    leave_one_out,
    load,
    observe,
    plots,
    save,
    uq,
)
from gpytorch_degp.acquisition import (
    most_uncertain_direction,
    qDerivativeKnowledgeGradient,
    qDerivativeVarianceReduction,
)
from gpytorch_degp.inference.vecchia import method as vecchia

from .handover.models import MODELS, made, points_for
from .helpers import (
    KINDS,
    build,
    close,
    moments,
    quiet_fit,
    sample,
    smooth,
    uniform,
    well_conditioned,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])

SETUPS = {  # the kind of model, n, d and its options
    "dense": ("full", 8, 2, dict),
    "tiles": ("full", 60, 9, dict),
    "ensemble": ("ensemble", 8, 2, dict),
    "span": ("full", 3, 6, dict),
    "iterative": ("full", 8, 2, lambda: {"solver": "iterative"}),
    "vecchia": ("full", 8, 2, lambda: {"solver": "vecchia", "neighbours": 4}),
    "patches": ("full", 100, 32, lambda: {"solver": "vecchia", "neighbours": 4}),
    "warp": ("full", 8, 2, lambda: {"warp": "kumaraswamy", "mean_module": Trend(1)}),
    "composed": (
        "ensemble",
        8,
        2,
        lambda: {"covar_module": ScaleKernel(MaternKernel()) * PeriodicKernel() + LinearKernel()},
    ),
}


def elsewhere(device):
    """On the CPU, a tensor made with no device lands on `meta`, and so fails as on a GPU."""
    return torch.device("meta") if device == "cpu" else contextlib.nullcontext()


def results(name, device, context):
    kind, n, d, options = SETUPS[name]
    X, y, G, test = (part.to(device) for part in (*sample(n, d), sample(4, d, 1)[0]))
    options = options()
    with context:
        model = build(kind, X, y, grad=G, **options)
        (loss := model.loss()).backward()
        operators = [Partial(), Partial(0, 1), Directional(test)]
        joint = model.posterior(test, None, True, None, operators).distribution.covariance_matrix
        found = [loss, moments(model, test, operators), joint, leave_one_out(model).mean]
        found.append(most_uncertain_direction(model, test))
    assert all(result.device.type == device for result in found)
    return [result.cpu() for result in found]


@DEVICES
@pytest.mark.parametrize("name", SETUPS)
def test_models_and_solvers(device, name):
    expected = results(name, "cpu", contextlib.nullcontext())
    for actual, wanted in zip(results(name, device, elsewhere(device)), expected, strict=True):
        close(actual, wanted, atol=1e-4, rtol=1e-3)


@DEVICES
@KINDS
def test_fitting_and_checking(device, kind):
    X, y, G = (part.to(device) for part in sample(8, 2))
    with elsewhere(device):
        model = build(kind, X, y, grad=G, derivatives=observe(smooth, X[:2], hessian(2)))
        quiet_fit(model)
        assert not check_gradients(model).inputs and "8 values" in repr(model)
        assert (model.posterior(X).mean[:, 0] - y).abs().max() < 1e-4


@DEVICES
def test_fitting_patches_and_studying(device, monkeypatch):
    monkeypatch.setattr(vecchia, "SUBSET_ROWS", 0)
    monkeypatch.setattr(vecchia, "PATCHES", (4, 4))
    X, y, G = (part.to(device) for part in sample(150, 2))
    y[7] = -999
    with elsewhere(device), pytest.warns(DistrustWarning):
        model = build("full", X, y, grad=G, solver="vecchia", neighbours=8)
        assert quiet_fit(model, consider=["additive"]).distrusted_rows == [7]
        assert leave_one_out(model).rmse < 0.01
        for study in uq.moments, uq.sobol_indices, uq.active_subspace:
            assert "nan" not in repr(study(model, [stats.uniform()] * 2, samples=64))


@DEVICES
def test_acquisition(device):
    X, y, G = (part.to(device) for part in sample(8, 2))
    model, candidates = build("full", X, y, grad=G), (X[None, :3] + 0.1).requires_grad_()
    acquisitions = [
        (LogExpectedImprovement(model, y.max()), 1),
        (qDerivativeKnowledgeGradient(model, 2, IIDNormalSampler(torch.Size([2]), seed=0)), 3),
        (qDerivativeVarianceReduction(model, X + 0.05), 2),
    ]
    with elsewhere(device):
        values = [acquisition(candidates[:, :q]) for acquisition, q in acquisitions]
        values.append(draw_matheron_paths(model, torch.Size([2]))(candidates[0]))
        updated = model.condition_on_observations(candidates[0].detach(), y[:3], grad=G[:3])
        values.append(updated.posterior(candidates).mean)
        for value in values:
            assert torch.autograd.grad(value.sum(), candidates)[0].isfinite().all()


def everything(model, X):
    """Each result that a model gives, without any random draws."""
    operators = [Partial(), Partial(0) - 2 * Partial(1)]
    (loss := model.loss()).backward()
    posterior = model.posterior(X := X.clone().requires_grad_(), None, True, None, operators)
    found = [loss, posterior.mean, posterior.distribution.covariance_matrix]
    found += torch.autograd.grad(posterior.variance.sum(), X)
    found += [p.grad for p in model.parameters() if p.grad is not None]
    updated = model.condition_on_observations(X[:1].detach(), posterior.mean[:1, 0].detach() + 0.1)
    return [*found, moments(updated, X[1:]), leave_one_out(model).mean]


@DEVICES
@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model(device, name):
    model, X = made(name), points_for(made(name))
    expected = everything(made(name), X)
    model, X = model.to(device), X.to(device)
    with elsewhere(device):
        found = everything(model, X)
        with contextlib.suppress(NotImplementedError):  # some kernels have no known spectrum
            assert draw_matheron_paths(model, torch.Size([2]))(X).isfinite().all()
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.device.type == device
        close(actual.cpu(), wanted, atol=1e-4 * float(wanted.detach().abs().max()) + 1e-7, rtol=0)


@needs_cuda
def test_handing_over_from_a_gpu(tmp_path):
    X, y, G = (part.cuda() for part in sample(10, 2))
    model = MultiOutputGP(X, torch.stack([y, -y], -1), grad=torch.stack([G, -G], -2))
    quiet_fit(model)
    test = uniform(5, 2, seed=1)
    expected = model.predict(test.numpy())
    close(export(model)(test.cuda()).cpu(), expected, atol=1e-4)
    close(torch.from_numpy(model[0].predict(test[0].numpy())), expected[:1, 0], atol=1e-4)
    save(model, tmp_path / "model")
    close(torch.from_numpy(load(tmp_path / "model").predict(test)), expected, atol=1e-4)
    assert uq.moments(model[0], [stats.uniform()] * 2).mean.std < 0.01
    plots.plot_surface(model[0]), plots.plot_slice(model[0]), plots.plot_leave_one_out(model[0])


@needs_cuda
@KINDS
def test_moving_between_devices(kind):
    model, X = well_conditioned(kind), sample(4, 2, 1)[0]
    expected = moments(model, X)
    close(moments(model.cuda(), X.cuda()).cpu(), expected, atol=1e-7)
    close(moments(model.cpu(), X), expected)

"""Everything runs on the data's device: a GPU, or else the pretend one."""

import contextlib
import sys
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.models.transforms import Normalize
from botorch.sampling import IIDNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from botorch.test_functions import Hartmann
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.mlls import VariationalELBO
from scipy import stats

from gpytorch_degp import (
    DerivativeGP,
    Directional,
    DistrustWarning,
    FieldGP,
    GeneralMaternKernel,
    MultiOutputGP,
    Observed,
    Partial,
    Trend,
    VariationalDerivativeGP,
    check_gradients,
    export,
    fit,
    gradient,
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
from gpytorch_degp.fitting import training
from gpytorch_degp.inference.vecchia import method as vecchia
from gpytorch_degp.solvers import blocked, dense

from .. import released
from ..helpers import (
    KINDS,
    build,
    close,
    moments,
    plain_fit,
    quiet_fit,
    sample,
    smooth,
    uniform,
    well_conditioned,
)
from ..zoo import MODELS, made, points_for

DEVICE = "pretend:0" if "tests.devices.pretend" in sys.modules else "cuda:0"
pytestmark = pytest.mark.skipif(
    DEVICE == "cuda:0" and not torch.cuda.is_available(), reason="test_pretend runs these"
)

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


def results(name, device):
    kind, n, d, options = SETUPS[name]
    X, y, G, test = (part.to(device) for part in (*sample(n, d), sample(4, d, 1)[0]))
    model = build(kind, X, y, grad=G, **options())
    (loss := model.loss()).backward()
    operators = [Partial(), Partial(0, 1), Directional(test)]
    joint = model.posterior(test, None, True, None, operators).distribution.covariance_matrix
    found = [loss, moments(model, test, operators), joint, leave_one_out(model).mean]
    found += [most_uncertain_direction(model, test), next(model.covar_module.parameters()).grad]
    assert all(result.device == X.device for result in found)
    return [result.cpu() for result in found]


@pytest.mark.parametrize("name", SETUPS)
def test_models_and_solvers(name, monkeypatch):
    expected = results(name, "cpu")
    monkeypatch.setattr(dense, "GPU_WORKSPACE", 2**18)  # so that there are several tiles,
    monkeypatch.setattr(blocked, "GPU_BLOCK", 100)  # and several blocks of the factor
    monkeypatch.setattr(dense, "upper_tiles", tiles := Mock(wraps=dense.upper_tiles))
    for actual, wanted in zip(results(name, DEVICE), expected, strict=True):
        close(actual, wanted, atol=1e-4, rtol=1e-3)
    if name == "tiles":
        assert len(list(tiles(*tiles.call_args.args))) > 3


@pytest.fixture
def short_descents(monkeypatch):
    """More steps only repeat the same calls."""
    for name in "newton", "descend":
        search = getattr(training, name)
        monkeypatch.setattr(training, name, partial(briefly, search))


def briefly(search, objective, starts, effort, *rest):
    return search(objective, starts, effort._replace(evaluations=2), *rest)


@KINDS
def test_fitting_and_checking(kind, short_descents):
    X, y, G = (part.to(DEVICE) for part in sample(8, 2))
    model = build(kind, X, y, grad=G, derivatives=observe(smooth, X[:2], hessian(2)))
    plain_fit(model, starts=1)
    assert "8 values" in repr(model) and (model.posterior(X).mean[:, 0] - y).abs().max() < 1e-4
    assert kind == "ensemble" or not check_gradients(model).inputs


def test_every_member(short_descents):
    X, y, G = (part.to(DEVICE) for part in sample(12, 3, f=lambda X: X.sum(-1) ** 2))
    tried = " ".join(dict(quiet_fit(DerivativeGP(X, y, grad=G)).candidates))
    assert all(word in tried for word in ("additive", "along", "learned", "rough", "finer"))


def test_fitting_patches_and_studying(monkeypatch):
    monkeypatch.setattr(vecchia, "SUBSET_ROWS", 0)
    monkeypatch.setattr(vecchia, "PATCHES", (4, 4))
    X, y, G = (part.to(DEVICE) for part in sample(150, 2))
    y[7] = -999
    with pytest.warns(DistrustWarning):
        model = build("full", X, y, grad=G, solver="vecchia", neighbours=8)
        assert plain_fit(model).distrusted_rows == [7]
        assert leave_one_out(model).rmse < 0.01
        for study in uq.moments, uq.sobol_indices, uq.active_subspace:
            assert "nan" not in repr(study(model, [stats.uniform()] * 2, samples=64))


def test_acquisition():
    X, y, G = (part.to(DEVICE) for part in sample(8, 2))
    model, candidates = build("full", X, y, grad=G), (X[None, :3] + 0.1).requires_grad_()
    acquisitions = [
        (LogExpectedImprovement(model, y.max()), 1),
        (qDerivativeKnowledgeGradient(model, 2, IIDNormalSampler(torch.Size([2]), seed=0)), 3),
        (qDerivativeVarianceReduction(model, X + 0.05), 2),
    ]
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


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model(name):
    model, X = made(name), points_for(made(name))
    expected = everything(made(name), X)
    model, X = model.to(DEVICE), X.to(DEVICE)
    found = everything(model, X)
    with contextlib.suppress(NotImplementedError):  # some kernels have no known spectrum
        assert draw_matheron_paths(model, torch.Size([2]))(X).isfinite().all()
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.device == X.device
        close(actual.cpu(), wanted, atol=1e-4 * float(wanted.detach().abs().max()) + 1e-7, rtol=0)


def test_handing_over_from_a_gpu(tmp_path):
    X, y, G = (part.to(DEVICE) for part in sample(10, 2))
    model = MultiOutputGP(X, torch.stack([y, -y], -1), grad=torch.stack([G, -G], -2))
    for own in model:
        own.covar_module.base_kernel.lengthscale = 0.5
    test = uniform(5, 2, seed=1)
    expected = model.predict(test.numpy())
    close(export(model)(test.to(DEVICE)).cpu(), expected, atol=1e-4)
    close(torch.from_numpy(model[0].predict(test[0].numpy())), expected[:1, 0], atol=1e-4)
    save(model, tmp_path / "model")
    close(torch.from_numpy(load(tmp_path / "model").predict(test)), expected, atol=1e-4)
    assert uq.moments(model[0], [stats.uniform()] * 2, samples=1024).mean.std < 0.01
    plots.plot_surface(model[0]), plots.plot_slice(model[0]), plots.plot_leave_one_out(model[0])


@KINDS
def test_moving_between_devices(kind):
    model, X = well_conditioned(kind), sample(4, 2, 1)[0]
    expected = moments(model, X)
    close(moments(model.to(DEVICE), X.to(DEVICE)).cpu(), expected, atol=1e-7)
    close(moments(model.cpu(), X), expected)


def test_a_pickle_returns_to_its_device_unless_it_is_sent_elsewhere(tmp_path):
    torch.save(model := made("radial").to(DEVICE), path := tmp_path / "model")
    X = points_for(made("radial"))
    expected = moments(model, X.to(DEVICE)).cpu()
    close(moments(torch.load(path, weights_only=False), X.to(DEVICE)).cpu(), expected)
    for opened in torch.load(path, "cpu", weights_only=False), load(path, trusted=True):
        close(moments(opened, X), expected)


def test_an_export_with_categories_moves():
    X = points_for(model := released.metals())
    found = export(model, return_std=True).to(DEVICE)(X.to(DEVICE))
    close(torch.stack(found).cpu(), moments(model, X)[..., 0], atol=1e-6)


def test_a_tensor_that_is_left_on_the_cpu_is_noticed():
    with pytest.raises(RuntimeError, match=r"(?i)cpu"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


@pytest.mark.skipif(DEVICE != "pretend:0", reason="only that device counts")
def test_the_ceilings_on_launches_and_on_waits_for_the_device():
    counts = sys.modules["tests.devices.pretend"].COUNTS
    X, y, G, test = (
        part.to(DEVICE) for part in (*sample(40, 6, f=Hartmann()), uniform(5, 1, 6, seed=1))
    )
    model = DerivativeGP(X, y, grad=G)
    counts.clear()
    quiet_fit(model)
    assert counts["launches"] < 85_000
    model.posterior(test)
    for points, operators in (test, None), (test[:, 0], None), (test, gradient(6)):
        counts.clear()
        posterior = model.posterior(points := points.clone().requires_grad_(), operators=operators)
        (posterior.mean + posterior.variance).sum().backward()
        assert counts["waits"] <= 2 and points.grad.any()


def test_minibatches_transforms_and_coefficients():
    X, y, G = (part.to(DEVICE) for part in sample(8, 2))
    model = VariationalDerivativeGP(X[:3])
    elbo = VariationalELBO(GaussianLikelihood().to(X), model, 24)
    assert torch.autograd.grad(elbo(*model.minibatch(X, y, G)), model.log_noise_scale)[0].any()
    assert model.posterior(X, operators=gradient(2)).variance.isfinite().all()
    k, kernel = torch.nn.Parameter(y[0].clone()), GeneralMaternKernel(learn_nu=True)
    law = Observed(np.ones(8) * (y * Partial(0)) - k * Partial(1), X + 0.1, y)
    exact = DerivativeGP(X, y, derivatives=[law], covar_module=kernel, input_transform=Normalize(2))
    assert torch.autograd.grad(exact.loss(), k)[0] and exact.posterior(X).mean.isfinite().all()


def test_a_field():
    X, y, G = sample(6, 2)
    Y, J = torch.column_stack([y, y**2, 0 * y]), torch.stack([G, 2 * y[:, None] * G, 0 * G], 1)
    model = FieldGP(X.to(DEVICE), Y.to(DEVICE), grad=J.to(DEVICE))
    fit(model, consider=(), check_sign=False)
    expected = model.predict(X.numpy() / 2, return_std=True)
    assert (
        model.posterior(X.to(DEVICE)).rsample().isfinite().all() and leave_one_out(model).rmse < 1
    )
    np.testing.assert_allclose(
        model.combine([0, 1, 0]).predict(X.numpy() / 2), expected[0][:, 1], 1e-4
    )
    assert uq.moments(model, [(0, 1)] * 2, samples=64).variance.value[0] > 0
    np.testing.assert_allclose(model.cpu().predict(X / 2, return_std=True), expected, atol=1e-5)

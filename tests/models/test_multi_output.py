"""`MultiOutputGP`."""

import copy
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.acquisition.analytic import LogConstrainedExpectedImprovement
from botorch.acquisition.multi_objective.logei import qLogNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import GenericMCObjective
from botorch.fit import fit_gpytorch_mll
from botorch.models import ModelListGP
from botorch.sampling import SobolQMCNormalSampler
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.mlls import SumMarginalLogLikelihood

from gpytorch_degp import (
    DerivativeGP,
    MultiOutputGP,
    Partial,
    check_gradients,
    export,
    leave_one_out,
    load,
    plots,
    save,
)

from ..helpers import VALUE, close, moments, quiet_fit, sample, uniform

OPERATORS, TEST = [VALUE, Partial(0), Partial(1)], uniform(4, 2, seed=1)


def data(n=8, seed=0):
    X, lift, of_lift = sample(n, 2, seed)
    _, drag, of_drag = sample(n, 2, seed, lambda X: 100 * (X[:, 0] - X[:, 1] ** 2).exp())
    return X, torch.stack([lift, drag], -1), torch.stack([of_lift, of_drag], -2)


def unfitted():
    X, Y, G = data()
    Y[2, 0] = G[:, 1] = torch.nan
    model = MultiOutputGP(X, pd.DataFrame(Y.numpy(), columns=["lift", "drag"]), grad=G)
    for own in model:
        own.covar_module.base_kernel.lengthscale = 0.3
    return model


def sampler():
    return SobolQMCNormalSampler(torch.Size([8]), seed=0)


def test_it_is_fitted_and_checked_as_separate_models_are():
    X, Y, G = data()
    Y[2, 0] = torch.nan
    model = MultiOutputGP(X, Y, grad=G, output_warp={0: None}, warp=None)
    assert [own.chooses_output_warp for own in model] == [False, True]
    reports = quiet_fit(model, consider=())
    for i, output_warp in enumerate([None, "auto"]):
        alone = DerivativeGP(X, Y[:, i], grad=G[:, i], output_warp=output_warp, warp=None)
        assert quiet_fit(alone, consider=()) == reports[i]
        close(leave_one_out(model)[i].mean, leave_one_out(alone).mean)
    again = MultiOutputGP(X, Y, grad=G, output_warp={0: None}, warp=None)
    assert all(len(report.candidates) == 1 for report in quiet_fit(again, start_from=model))
    G[:, 1, 0] *= -1
    assert [check.inputs for check in check_gradients(MultiOutputGP(X, Y, grad=G))] == [[], [0]]


def test_botorch_fits_it_with_a_copy_of_the_kernel_for_each_output():
    X, Y, G = data()
    model = MultiOutputGP(X, Y, 1e-6, grad={0: G[:, 0]}, covar_module=ScaleKernel(RBFKernel()))
    fit_gpytorch_mll(SumMarginalLogLikelihood(model.likelihood, model))
    first, second = (own.covar_module.base_kernel.lengthscale for own in model)
    assert first != second and [len(own.data) for own in model] == [24, 8]


def test_the_posterior_runs_output_by_output():
    model = unfitted()
    posterior = model.posterior(TEST[None], operators=OPERATORS)
    parts = torch.cat([moments(model[name], TEST, OPERATORS) for name in ("lift", "drag")], -1)
    close(moments(model, TEST, OPERATORS), parts)
    close(posterior.distribution.variance[0], parts[1] ** 2, 1e-7)
    draws = (posterior.rsample(torch.Size([4000]))[:, 0] - parts[0]) / parts[1]
    own = model[1].posterior(TEST, operators=OPERATORS).distribution.covariance_matrix
    scales = own.diagonal().sqrt()
    close(draws[..., 3:].flatten(1).mT.cov(), own / scales / scales[:, None], 0.1)
    mean, std = model.predict(TEST, OPERATORS, return_std=True)
    np.testing.assert_allclose([mean, std], parts.view(2, 4, 2, 3))
    np.testing.assert_allclose(model.predict(TEST[0].numpy()), mean[:1, :, 0])
    close(model.posterior(TEST, [1]).mean, parts[0, :, 3:4])


def test_conditioning_with_gradients():
    X, Y, G = data(2, seed=5)
    updated = unfitted().condition_on_observations(X, Y, grad=G)
    close(
        updated.posterior(X, operators=OPERATORS).mean,
        torch.cat([Y[..., None], G], -1).flatten(1),
        1e-5,
    )
    fantasies = updated.fantasize(TEST, sampler(), operators=OPERATORS)
    assert fantasies.posterior(X).mean.shape == (8, 2, 2) and fantasies.outputs == ["lift", "drag"]


def test_constrained_and_multi_objective_acquisition_as_for_a_stock_list():
    model, X = unfitted(), data()[0]
    first = GenericMCObjective(lambda samples, X=None: samples[..., 0])
    makers = [
        lambda m: LogConstrainedExpectedImprovement(m, 1.0, 0, {1: (None, 150.0)}),
        lambda m: qLogNoisyExpectedImprovement(
            m, X, sampler(), first, constraints=[lambda samples: samples[..., 1] - 150]
        ),
        lambda m: qLogNoisyExpectedHypervolumeImprovement(m, [0.0, 0.0], X, sampler()),
    ]
    for make in makers:
        x = TEST[:, None].clone().requires_grad_()
        found, expected = (make(m)(x) for m in (model, ModelListGP(*model)))
        close(found, expected, 1e-5)
        assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()
    assert len(draw_matheron_paths(model, torch.Size([3]))(TEST)) == 2


def test_saving_and_exporting(tmp_path):
    save(model := unfitted(), tmp_path / "model")
    for found in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        assert repr(found) == repr(model) and "output drag" in repr(model)
        close(moments(found, TEST, OPERATORS), moments(model, TEST, OPERATORS))
    close(export(model)(TEST), model.posterior(TEST).mean)


def test_plots():
    model = unfitted()
    assert [ax.get_ylabel() for ax in plots.plot_slice(model)] == ["lift", "drag"]
    assert plots.plot_slice(model)[1].get_title().startswith("drag\nat $x_{1}$=")
    line = plots.plot_slice(model, output="drag").lines[0].get_ydata()
    np.testing.assert_allclose(line, plots.plot_slice(model[1]).lines[0].get_ydata())
    plt.close("all")


def test_errors():
    X, Y, G = data()
    with pytest.raises(ValueError, match="use MultiOutputGP"):
        DerivativeGP(X, Y)
    with pytest.raises(ValueError, match=r"grad has shape \(8, 2\); expected \(n, 2, d\)"):
        MultiOutputGP(X, Y, grad=G[:, 0])
    with pytest.raises(ValueError, match=r"Output 1: output_warp=\"log\" needs positive"):
        MultiOutputGP(X, Y * torch.tensor([0, -1]) + 1, output_warp="log")

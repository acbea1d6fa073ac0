"""`leave_one_out`."""

import pytest
import torch

from gpytorch_degp import Bounded, DerivativeGP, MultiSubmodel, Partial, Trend, leave_one_out
from gpytorch_degp.solvers import span
from gpytorch_degp.solvers.iterative import ConjugateGradients

from .helpers import close, raw_model, sample


@pytest.mark.parametrize("options", [{}, {"mean_module": Trend(1)}, {"train_Yvar": 0.01}])
@pytest.mark.parametrize("wide", [False, True])
def test_leave_one_out_equals_rebuilding_without_each_point(options, wide, monkeypatch):
    monkeypatch.setattr(span, "WIDE_ROWS", 0)
    X, y, G = sample(8, 9 if wide else 2)
    if not wide:
        G[2, 0] = G[5] = torch.nan
    result = leave_one_out(raw_model(X, y, grad=G, lengthscale=0.4, **options))
    for i in range(8):
        rest = torch.arange(8) != i
        model = raw_model(X[rest], y[rest], grad=G[rest], lengthscale=0.4, **options)
        posterior = model.posterior(X[i], observation_noise=True)
        close(result.mean[i], posterior.mean[0, 0], atol=1e-7)
        close(result.variance[i], posterior.variance[0, 0], rtol=1e-6)
    close(result.errors, y - result.mean)
    assert result.coverage == (result.errors.abs() < 1.96 * result.variance.sqrt()).sum() / 8


def test_an_ensemble_leaves_each_point_out_of_its_own_submodel():
    X, y, G = sample(8, 2)
    groups = [[0, 2, 4, 6], [1, 3, 5, 7]]
    result = leave_one_out(MultiSubmodel(raw_model(X, y, grad=G, lengthscale=0.4), groups))
    for own, others in groups, groups[::-1]:
        slopes = G.index_fill(0, torch.tensor(others), torch.nan)
        expected = leave_one_out(raw_model(X, y, grad=slopes, lengthscale=0.4))
        close(result.mean[own], expected.mean[own], atol=1e-7)


def test_neither_the_bounds_nor_the_iterations_of_a_prediction_are_needed(monkeypatch):
    X = torch.linspace(0, 1, 8).double()[:, None]
    expected = leave_one_out(DerivativeGP(X, X[:, 0])).mean
    impossible = [Bounded(Partial(0), X, upper=-5)]
    close(leave_one_out(DerivativeGP(X, X[:, 0], derivatives=impossible)).mean, expected)
    monkeypatch.delattr(ConjugateGradients, "solve")
    close(leave_one_out(DerivativeGP(X, X[:, 0], solver="iterative")).mean, expected)

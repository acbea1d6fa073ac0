"""A term is one class and one field of `Form`. Here each takes the place of a listed one."""

import pickle

import pytest
import torch
from gpytorch.kernels import LinearKernel

from gpytorch_degp import DerivativeGP
from gpytorch_degp.fitting import guesses
from gpytorch_degp.inference import written_out
from gpytorch_degp.kernels.combinations import Sum
from gpytorch_degp.kernels.translate import covariance_of
from gpytorch_degp.operators.calculus import applied_flat
from gpytorch_degp.prior.terms import TERMS, KernelTerm

from ..helpers import close, moments, quiet_fit, sample


class InKernel(KernelTerm):
    def __init__(self, unit):
        super().__init__()
        self.kernel = LinearKernel().to(unit)

    def joined(self, covariance, main):
        return Sum(covariance, covariance_of(self.kernel))

    def described(self, rbf, size, naming):
        return "a plane"


class InMean(KernelTerm):
    def __init__(self, unit):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.zeros_like(unit))

    def mean(self, rows, scaling):
        return applied_flat(lambda X: X @ self.slopes[:, None], scaling(rows))[..., 0]

    def described(self, rbf, size, naming):
        return "a plane"


@pytest.mark.parametrize("kind", [InKernel, InMean])
def test_it_is_trained_named_and_stored(kind, monkeypatch):
    monkeypatch.setitem(TERMS, "bowl", kind)
    monkeypatch.delitem(guesses.FROM_DATA, "bowl")
    monkeypatch.setattr(written_out, "TERMS", written_out.TERMS - {"bowl"})
    X, y, G = sample(12, 2, f=lambda X: 30 * X[:, 0] + (9 * X[:, 1]).sin())
    model = DerivativeGP(X, y, grad=G, warp=None, output_warp=None)
    (before,) = (each.clone() for each in model.terms.bowl.parameters())
    assert "a plane" in quiet_fit(model, consider=(), require=["bowl"]).structure
    assert (next(model.terms.bowl.parameters()) - before).abs().max() > 0.1
    close(moments(model, X)[0, :, 0], y, 1e-3)
    close(moments(pickle.loads(pickle.dumps(model)), X + 0.1), moments(model, X + 0.1))

"""The Matérn kernel of any smoothness, against Bessel functions and the half-integer kernel."""

import pickle

import numpy as np
import pytest
import torch
from botorch.sampling.pathwise import draw_matheron_paths
from gpytorch.kernels import ScaleKernel
from scipy.special import gamma, kv

from gpytorch_degp import (
    DerivativeGP,
    DerivativeKernel,
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    Partial,
    gradient,
)

from ..helpers import close, moments, normal, plain_fit, sample, uniform, with_lengthscale


def bessel(nu, r):
    r = np.sqrt(2 * nu) * r
    return 2 ** (1 - nu) / gamma(nu) * r**nu * kv(nu, r)


@pytest.mark.parametrize("nu", [0.5, 0.8, 1, 1.3, 2, 3.7, 12, 45])
def test_values_and_slopes(nu):
    kernel, r = with_lengthscale(GeneralMaternKernel(nu), 1.0), np.geomspace(1e-3, 8, 40)
    points, origin = torch.from_numpy(r)[:, None], torch.zeros(1, 1).double()
    close(kernel(points, origin).to_dense()[:, 0], bessel(nu, r), 1e-8)
    if nu > 1:  # the slope's covariance with the value is a Matérn of one order less
        expected = -nu / (nu - 1) * r * bessel(nu - 1, r * np.sqrt(nu / (nu - 1)))
        found = DerivativeKernel(kernel, [Partial(0), Partial()])(points, origin).to_dense()
        close(found[::2, 1], expected, 1e-7)


@pytest.mark.parametrize(("nu", "highest"), [(1.5, Partial(1)), (3.5, Partial(0, 1, 1))])
def test_it_is_the_half_integer_kernel(nu, highest):
    ours, exact = (
        DerivativeKernel(kind(nu).double(), [Partial(), Partial(0), highest])(uniform(5, 2))
        for kind in (GeneralMaternKernel, HalfIntegerMaternKernel)
    )
    close(ours.to_dense(), exact.to_dense(), 1e-6, 1e-6)


def test_a_whole_number_lacks_that_derivative():
    with pytest.raises(ValueError, match="no derivative of order 2"):
        DerivativeKernel(GeneralMaternKernel(2), [Partial(0, 0)])


@pytest.mark.parametrize("nu", [1.4, 3.0])
def test_fit_finds_the_smoothness_of_a_sample(nu):
    X, truth = uniform(50, 1), with_lengthscale(GeneralMaternKernel(nu), 0.1)
    K = DerivativeKernel(truth, [Partial(), *gradient(1)])(X).to_dense().detach()
    y, G = (torch.linalg.cholesky(K + 1e-13 * K.diag().diag()) @ normal(100)).view(-1, 2).mT
    kernel = GeneralMaternKernel(2.0, learn_nu=True)
    plain_fit(model := DerivativeGP(X, y, grad=G, covar_module=ScaleKernel(kernel), noise="exact"))
    assert kernel.nu.item() == pytest.approx(nu, rel=0.12)
    close(moments(pickle.loads(pickle.dumps(model)), X + 0.01), moments(model, X + 0.01))


def test_paths_have_the_posterior_spread():
    X, y, G = sample(5, 2)
    model = DerivativeGP(X, y, grad=G, covar_module=GeneralMaternKernel(1.8))
    test = uniform(4, 2, seed=1) + 0.5
    spread = draw_matheron_paths(model, torch.Size([500]))(test).std(0)
    close(spread, moments(model, test)[1, :, 0], 0, 0.25)

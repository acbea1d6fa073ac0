"""Calls that GPyTorch's and BoTorch's own classes take."""

import numpy as np
import pandas as pd
import pytest
import torch
from botorch.sampling import IIDNormalSampler
from gpytorch.kernels import MaternKernel, RBFKernel

from gpytorch_degp import (
    DerivativeGP,
    HalfIntegerMaternKernel,
    MultiOutputGP,
    Observed,
    Partial,
    SymmetricKernel,
    gradient,
)

from ..helpers import close, moments, sample, tensor, uniform, well_conditioned

OPERATORS = [Partial(), *gradient(2)]


def test_a_third_argument_by_position_is_refused_as_it_may_be_noise_or_a_gradient():
    X, y, G = sample(5, 1)
    with pytest.raises(TypeError, match="positional"):
        DerivativeGP(X, y, grad=G).condition_on_observations(X + 0.1, y[:, None], 0 * G + 0.1)


@pytest.mark.parametrize("q", [1, 2])
def test_noise_with_a_column_for_any_number_of_points(q):
    model, X, noise = well_conditioned(), uniform(5, q, 2), uniform(5, q, 1, seed=1)
    plain = model.posterior(X, operators=OPERATORS).variance
    close(model.posterior(X, None, noise, operators=OPERATORS).variance, plain + noise)
    for points in X, X[0]:
        sampler = IIDNormalSampler(torch.Size([3]))
        fantasy = model.fantasize(points, sampler, tensor([[0.1]]), OPERATORS)
        assert fantasy.batch_shape == (3, *points.shape[:-2])


def test_fantasy_models_of_several_outputs_and_loading_with_keep_transforms():
    X, y, _ = sample(6, 2)
    model, new = MultiOutputGP(X, torch.stack([y, -y], -1)), uniform(2, 2, seed=1)
    found = model.get_fantasy_model([new, new], [y[:2], y[2:4]])
    close(found.posterior(new).mean, y[:4].view(2, 2).mT, 1e-6)
    other = DerivativeGP(X, 3 * y, normalize=np.True_)
    other.load_state_dict(model[0].state_dict(), keep_transforms=True)
    close(other.scaling.y_std, model[0].scaling.y_std)


@pytest.mark.filterwarnings("ignore:The last_dim_is_batch")
@pytest.mark.parametrize("diag", [False, True])
def test_the_last_dimension_as_a_batch(diag):
    ours, stock = (
        kind(nu=2.5).double()(uniform(4, 3), diag=diag, last_dim_is_batch=True).to_dense()
        for kind in (HalfIntegerMaternKernel, MaternKernel)
    )
    close(ours, stock)


def test_a_symmetric_kernel_gains_and_loses_a_batch():
    kernel, X = SymmetricKernel(RBFKernel(), [[1, 0]]).double(), uniform(4, 2)
    batched = kernel.expand_batch(torch.Size([3]))
    close(batched(X).to_dense(), kernel(X).to_dense().expand(3, 4, 4))
    close(batched[1](X).to_dense(), kernel(X).to_dense())


def test_partials_by_name():
    X, y, G = sample(6, 2)
    frame = pd.DataFrame(X.numpy(), columns=["span", "load"])
    named, numbered = (
        DerivativeGP(
            frame, y, derivatives=[Observed(2 * Partial(axis), frame.iloc[:, ::-1], G[:, 1])]
        )
        for axis in ("load", 1)
    )
    close(moments(named, X, Partial("load", 0)), moments(numbered, X, Partial(0, 1)))
    model = DerivativeGP(frame, y)
    assert model.predict(X[0], Partial("load")) == model.predict(X[0], Partial(1))
    with pytest.raises(ValueError, match="unknown column"):
        named.posterior(X, operators=Partial("mass"))
    with pytest.raises(ValueError, match="have no names"):
        DerivativeGP(X, y, derivatives=[Observed(Partial("load"), X, y)])

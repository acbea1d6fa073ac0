"""`VariationalDerivativeGP`, against the exact model and in real training."""

import copy
import math
import pickle
from functools import cache

import pandas as pd
import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.likelihoods import GaussianLikelihood, StudentTLikelihood
from gpytorch.mlls import VariationalELBO
from gpytorch.optim import NGD
from torch.utils.data import DataLoader, TensorDataset

from gpytorch_degp import (
    Directional,
    Observed,
    Partial,
    VariationalDerivativeGP,
    gradient,
    load,
    save,
)

from ..helpers import (
    close,
    mean_derivative,
    moments,
    normal,
    raw_model,
    sample,
    tensor,
    uniform,
    with_lengthscale,
)

OPERATORS = [Partial(), *gradient(2), Partial(0, 1)]


def test_with_an_inducing_point_at_each_point_it_is_the_exact_model():
    X, y, G = sample(6, 2)
    X[:2], G[3, 1], y[4] = tensor([[0, 0], [1, 1]]), torch.nan, torch.nan  # the range is 1
    model = VariationalDerivativeGP(X, with_lengthscale(RBFKernel(), 0.4), natural=True)
    model.variational_strategy.jitter_val, likelihood = 1e-12, GaussianLikelihood().double()
    likelihood.noise, more = 0.05, [Observed(Directional([3.0, 4.0]), X[:2], [1.0, -2.0])]
    elbo, step = VariationalELBO(likelihood, model, 18), NGD(model.variational_parameters(), 18, 1)
    (-elbo(*model.minibatch(X, y, G, more))).backward()
    step.step()  # under a Gaussian likelihood, one natural step reaches the optimum

    with torch.no_grad():
        noise = likelihood.noise * model.log_noise_scale.exp() ** 2
        given = [Observed(more[0].operator, X[:2], more[0].values / model.y_std, 25 * noise[2])]
        options = {"grad": G / model.y_std, "grad_var": noise[None, :2], "derivatives": given}
        exact = raw_model(X, (y - model.y_mean) / model.y_std, 0.05, lengthscale=0.4, **options)
        close(
            -18 * elbo(*model.minibatch(X, y, G, more)), exact.loss() + 2 * math.log(5), 1e-5
        )  # rays
    expected = moments(exact, uniform(5, 2, seed=1), OPERATORS) * model.y_std
    expected[0, :, 0] += model.y_mean
    close(moments(model, uniform(5, 2, seed=1), OPERATORS), expected, 1e-5)


@cache
def trained(kind, dtype):
    """On raw units, with a fifth of the entries missing; and for Student's t, wild ones."""
    torch.manual_seed(0)
    X, y, G = sample(640, 2)
    y, G = y + 0.01 * normal(640), G + 0.03 * normal(640, 2, seed=1)
    y[::5], G[1::5, 0], G[2::5] = torch.nan, torch.nan, torch.nan
    if kind is StudentTLikelihood:
        G[13::40] += 30
    data = TensorDataset(*(part.to(dtype) for part in (100 * X + 5, 1e3 * y + 7e3, 10 * G)))
    model = VariationalDerivativeGP(data.tensors[0][:10])
    elbo = VariationalELBO(kind().to(dtype), model, int(y.isfinite().sum() + G.isfinite().sum()))
    optimiser = torch.optim.Adam(elbo.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, 25)
    for _ in range(25):
        for batch in DataLoader(data, 64, shuffle=True):
            optimiser.zero_grad()
            (-elbo(*model.minibatch(*batch))).backward()
            optimiser.step()
        schedule.step()
    return model


@pytest.mark.parametrize(
    ("kind", "dtype"), [(GaussianLikelihood, torch.float32), (StudentTLikelihood, torch.float64)]
)
def test_adam_trains_it_from_a_data_loader(kind, dtype):
    model, (X, y, G) = trained(kind, dtype), sample(200, 2, seed=5)
    mean, std = moments(model, 100 * X + 5, OPERATORS[:3])
    errors = mean - torch.column_stack([1e3 * y + 7e3, 10 * G])
    assert (errors.square().mean(0).sqrt() < 0.1 * mean.std(0)).all()
    assert (errors.abs() < 1.96 * std).double().mean() > 0.85
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_it_is_a_botorch_model_whose_derivatives_are_those_of_its_mean():
    model, X = trained(GaussianLikelihood, torch.float32), 100 * uniform(3, 2) + 5
    for operator in OPERATORS:
        expected = mean_derivative(model, X, operator)
        close(model.posterior(X, operators=operator).mean[:, 0], expected, 1e-7, 1e-7)
    for acquisition in LogExpectedImprovement(model, 8e3), qLogNoisyExpectedImprovement(model, X):
        points = (X[:, None] + 1).requires_grad_()
        assert torch.autograd.grad(acquisition(points).sum(), points)[0].abs().min() > 0
    found = model.posterior(X)
    close(found.quantile(torch.tensor(0.975)), found.mean + 1.96 * found.variance.sqrt(), 0, 1e-4)
    in_training, in_eval = model.train()(X), model.eval()(X)
    close(in_training.mean.double(), in_eval.mean, 0, 1e-4)
    close(in_training.variance.double(), in_eval.covariance_matrix.diagonal(), 0, 0.02)


@pytest.mark.parametrize("kernel", [None, MaternKernel()])
def test_files_pickles_and_copies_in_the_middle_of_training(kernel, tmp_path):
    X, y, G = sample(8, 2)
    frame = pd.DataFrame(X.numpy(), columns=["a", "b"])
    model = VariationalDerivativeGP(frame[:4], kernel, directions=1)
    elbo = VariationalELBO(GaussianLikelihood().double(), model, 24)
    before = model.predict(frame)
    (-elbo(*model.minibatch(frame, y, G))).backward()
    torch.optim.Adam(model.parameters(), 0.1).step()
    save(model, tmp_path / "model")
    assert (model.predict(frame) != before).all()
    for other in load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model):
        close(moments(other, frame[["b", "a"]], Partial("b")), moments(model, X, Partial(1)))
        assert other.minibatch(X, y, G)[1].equal(model.minibatch(X, y, G)[1])


def test_what_it_cannot_take():
    X, y, G = sample(4, 2)
    with pytest.raises(ValueError, match="no derivative of order 1"):
        VariationalDerivativeGP(X, MaternKernel(0.5))
    model = VariationalDerivativeGP(X)
    for arguments, words in [
        ((y * torch.nan,), "no observations"),
        ((y, G.mT), "grad has shape"),
        ((y, G, [Observed(Partial(0), X, y, var=1)]), "stated variances"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.minibatch(X, *arguments)
    assert not model.is_scaled
    with pytest.raises(ValueError, match="does not hold its likelihood"):
        model.posterior(X, observation_noise=True)

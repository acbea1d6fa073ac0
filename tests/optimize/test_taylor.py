"""The local model, against its written-out kernel."""

import math

import numpy as np
import pytest
import torch

from gpytorch_degp import gradient
from gpytorch_degp.optimize.taylor import Neighbours, Settings, TaylorModel

from ..helpers import VALUE, autograd_covariance, close, normal, tensor

OPERATORS = [VALUE, *gradient(2)]


@pytest.mark.parametrize("noise", [0, 0.3])
def test_it_is_the_posterior_of_its_kernel(noise):
    U, rises, slopes, u = (
        normal(3, 2),
        normal(3, seed=1),
        normal(3, 2, seed=2),
        tensor([[0.3, -0.5]]),
    )
    slope, curvatures = tensor([1, -2]), tensor([0.5, 8])
    data = Neighbours(*(part.numpy() for part in (U, rises, slopes, slope, curvatures)))
    model = TaylorModel(data, Settings(reach=0.7, power=0.5, noise=noise))
    metric = curvatures.sqrt() / (0.7 * (U**2 @ curvatures.sqrt()).max())
    variance = noise * metric.prod()

    def kernel(a, b):
        return variance * a @ b + sum(
            (a * metric @ b) ** p / math.factorial(p) for p in range(2, 7)
        )

    def mean(X):
        return torch.column_stack(
            [X @ slope + X**2 @ curvatures / 2, slope + X * curvatures]
        ).flatten()

    K = (
        autograd_covariance(kernel, U, OPERATORS, U, OPERATORS)
        + variance * tensor([0, 1, 1] * 3).diag()
    )
    cross = autograd_covariance(kernel, u, OPERATORS, U, OPERATORS)
    rest = torch.column_stack([rises, slopes]).flatten() - mean(U)
    found = np.append(*model(u[0].numpy()))
    close(tensor(model.covariance()), K)
    close(tensor(found), mean(u) + cross @ torch.linalg.solve(K, rest), 1e-4, 1e-4)
    if not noise:
        left = kernel(u[0], u[0]) - cross[0] @ torch.linalg.solve(K, cross[0])
        spread = (left * (rest @ torch.linalg.solve(K, rest)) / 9).sqrt()
        value, rising = model(x := u[0].numpy(), 2.0)
        assert value == pytest.approx(found[0] + 2 * spread.item(), rel=1e-3)
        steps = [(model(x + h, 2.0)[0] - model(x - h, 2.0)[0]) / 2e-5 for h in 1e-5 * np.eye(2)]
        np.testing.assert_allclose(rising, steps, rtol=1e-4)

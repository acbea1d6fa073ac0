"""The local model, against its written-out kernel."""

import math

import numpy as np
import pytest
import torch

from gpytorch_degp import gradient
from gpytorch_degp.optimize.taylor import NOISE_PRICE, ROW_PRICE, Neighbours, Settings, TaylorModel

from ..helpers import VALUE, autograd_covariance, close, normal, tensor


@pytest.mark.parametrize(("m", "d"), [(3, 2), (2, 4)])  # with fewer points, it solves in their span
@pytest.mark.parametrize("noise", [0, 0.3])
def test_it_is_the_posterior_of_its_kernel(noise, m, d):
    U, rises, slopes = normal(m, d), normal(m, seed=1), normal(m, d, seed=2)
    u, slope, curvatures = normal(1, d, seed=3) / 2, normal(d, seed=4), normal(d, seed=5).exp()
    parts = U, rises[None], slopes[None], slope[None], curvatures, curvatures[None], tensor([0])
    data, operators = Neighbours(*(part.numpy() for part in parts)), [VALUE, *gradient(d)]
    model = TaylorModel(data, Settings(reach=0.7, power=0.5, noise=noise))
    metric = curvatures.sqrt() / (0.7 * (U**2 @ curvatures.sqrt()).max())

    def kernel(a, b):
        return noise * a * metric @ b + sum(
            (a * metric @ b) ** p / math.factorial(p) for p in range(2, 7)
        )

    def mean(X):
        return torch.column_stack(
            [X @ slope + X**2 @ curvatures / 2, slope + X * curvatures]
        ).flatten()

    K = (
        autograd_covariance(kernel, U, operators, U, operators)
        + noise * tensor([0, *metric] * m).diag()
    )
    cross = autograd_covariance(kernel, u, operators, U, operators)
    rest = torch.column_stack([rises, slopes]).flatten() - mean(U)
    found = np.append(*model(u[0].numpy()))
    variance = rest @ torch.linalg.solve(K, rest) / len(K)
    price = (NOISE_PRICE + ROW_PRICE * len(K)) * (noise > 0)
    close(tensor(model.losses[0] - price), (variance * K).logdet() / 2, 1e-4)
    close(tensor(found), mean(u) + cross @ torch.linalg.solve(K, rest), 1e-4, 1e-4)
    if not noise:
        left = kernel(u[0], u[0]) - cross[0] @ torch.linalg.solve(K, cross[0])
        spread = (left * variance).sqrt()
        value, rising = model(x := u[0].numpy(), 2.0)
        assert value[0] == pytest.approx(found[0] + 2 * spread.item(), rel=1e-3)
        steps = [(model(x + h, 2.0)[0] - model(x - h, 2.0)[0]) / 2e-5 for h in 1e-5 * np.eye(d)]
        np.testing.assert_allclose(rising.T, steps, rtol=1e-4)

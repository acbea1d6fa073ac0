"""The constraints' shared model, against `DerivativeGP` with the same kernel."""

import numpy as np
import torch
from scipy.stats import norm

from gpytorch_degp.optimize import History
from gpytorch_degp.optimize.feasibility import EQUALITY_BAND, Feasibility

from ..helpers import close, moments, raw_model, sample, tensor, uniform


def test_each_constraint_has_its_own_lengthscale_and_the_plain_posterior():
    parts = [sample(7, 2, f=lambda X, k=k: (k * X.sum(-1)).sin() + X.prod(-1)) for k in (1, 1, 9)]
    X, test = parts[0][0], uniform(5, 2, seed=1)
    values, slopes = (torch.stack([part[i] for part in parts], 1).numpy() for i in (1, 2))
    found = Feasibility(History(X.numpy(), values, slopes, np.array([False, True]), np.ones(2)))
    mean, std = found.moments(test)
    assert len(found.groups) == 2
    for own, solution in found.groups:
        _, y, G = parts[1 + (i := int(own.nonzero()))]
        size, slope = G.norm(dim=-1).mean(), G.mean(0)
        level = (y - X @ slope).mean()
        plain = raw_model(X, y - X @ slope - level, grad=G - slope, lengthscale=solution.length)
        expected, spread = (each.flatten() for each in moments(plain, test))
        close(size * mean[:, i], expected + test @ slope + level, 1e-3)
        close(std[:, i] / solution.variances[i].sqrt(), spread, 1e-3)
    above, band = norm(mean[:, 0], std[:, 0]), norm(mean[:, 1], std[:, 1])
    chance = above.sf(0) * (band.cdf(EQUALITY_BAND) - band.cdf(-EQUALITY_BAND))
    close(found.log_probability(test).exp(), tensor(chance))

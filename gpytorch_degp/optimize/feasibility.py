"""The chance that a point in the unit box meets the constraints.

Exploration only needs a rough idea of that, as the descent closes the rest. So the constraints
share a few RBF kernels, and a hundred of them cost no more than one.
"""

from typing import NamedTuple

import torch
from botorch.utils.probability.utils import log_ndtr, log_prob_normal_in
from gpytorch.kernels import RBFKernelGrad
from torch import Tensor

from .history import History

LENGTHSCALES = 0.1, 0.25, 0.6, 1.5  # of the box's diagonal
NUGGET = 1e-9
EQUALITY_BAND = 0.02  # of a constraint's typical slope


class Solution(NamedTuple):
    """For one lengthscale, N rows and m constraints."""

    length: float
    factor: Tensor  # (N, N): Cholesky's
    whitened: Tensor  # (N, m): its inverse times the data

    @property
    def variances(self) -> Tensor:
        return self.whitened.square().mean(0) + NUGGET**2

    @property
    def losses(self) -> Tensor:
        return len(self.factor) / 2 * self.variances.log() + self.factor.diagonal().log().sum()


class Feasibility:
    """Each constraint has a linear mean, and its most likely lengthscale and variance."""

    def __init__(self, data: History) -> None:
        self.X, self.equal = torch.from_numpy(data.X), torch.from_numpy(data.equal)
        values, slopes = (torch.from_numpy(each[:, 1:]) for each in (data.values, data.slopes))
        sizes = slopes.norm(dim=-1).mean(0).clamp_min(1e-300)
        values, slopes = values / sizes, slopes.mT / sizes
        self.slope = slopes.mean(0)
        self.level = (rest := values - self.X @ self.slope).mean(0)
        table = torch.cat([(rest - self.level)[:, None], slopes - self.slope], 1).flatten(0, 1)
        solutions = [self._solved(table, share * len(self.slope) ** 0.5) for share in LENGTHSCALES]
        best = torch.stack([each.losses for each in solutions]).argmin(0)
        self.groups = [(best == i, each) for i, each in enumerate(solutions) if i in best]

    def moments(self, X: Tensor) -> tuple[Tensor, Tensor]:
        """Means and standard deviations at n points, over each one's typical slope; `(n, m)`."""
        mean, std, gaps = self.level + X @ self.slope, X.new_zeros(()), X[:, None] - self.X
        for own, solution in self.groups:
            near = (-gaps.square().sum(-1, keepdim=True) / 2 / solution.length**2).exp()
            cross = torch.cat([near, near * gaps / solution.length**2], -1).flatten(1)
            cross = torch.linalg.solve_triangular(solution.factor, cross.T, upper=False)
            left = (1 - cross.square().sum(0)).clamp_min(NUGGET)[:, None]
            mean = mean + own * (cross.T @ solution.whitened)
            std = std + own * (left * solution.variances).sqrt()
        return mean, std

    def log_probability(self, X: Tensor) -> Tensor:
        """`(n,)`."""
        (mean, std), equal = self.moments(X), self.equal
        band = ((side - mean[:, equal]) / std[:, equal] for side in (-EQUALITY_BAND, EQUALITY_BAND))
        return log_ndtr((mean / std)[:, ~equal]).sum(-1) + log_prob_normal_in(*band).sum(-1)

    @torch.no_grad()
    def _solved(self, table: Tensor, length: float) -> Solution:
        kernel = RBFKernelGrad().double()
        kernel.lengthscale = length
        K = kernel.forward(self.X, self.X)
        K.diagonal().mul_(1 + NUGGET)
        factor = torch.linalg.cholesky(K)
        return Solution(length, factor, torch.linalg.solve_triangular(factor, table, upper=False))

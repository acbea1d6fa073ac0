"""New values that contradict others so close by that no function of the prior could join them."""

import torch
from torch import Tensor

from ..data.dataset import Dataset, find_rows
from ..data.tables import Table
from ..operators.rows import Rows, piece_size
from ..solvers.cholesky import NUGGET
from .noise import ROUNDING
from .prior import Prior

IMPOSSIBLE = 100.0  # prior standard deviations; an ill-fitting prior is off by far fewer


@torch.no_grad()
def near_repeat_scatter(prior: Prior, data: Dataset, new: list[Table]) -> Tensor:
    """As `repeat_scatter`, for the exact values of `data` at the points of `new` and any others."""
    scatter = torch.zeros_like(prior.noise.size)
    exact = (data.orders == 0) & data.variances.isnan()
    X, values = data.points[data.point[exact]], prior.output.forward(data)[0][exact]
    index = (find_rows(X, torch.cat([table.X for table in new])) >= 0).nonzero()[:, 0]
    if not len(index):
        return scatter
    covariance, size = prior.covariance, prior.noise.size[0] / prior.scaling.y_std
    variances, clashes = covariance.diagonal(Rows(X)), []
    for part in index.split(piece_size(len(X), X.device)):
        total = variances[part, None] + variances
        apart = (total - 2 * covariance.matrix(Rows(X[part]), Rows(X))).maximum(NUGGET * total)
        gaps = (values[part, None] - values).abs()
        clashes.append(gaps[gaps > (IMPOSSIBLE * apart.sqrt()).maximum(ROUNDING * size)])
    scatter[0] = (torch.cat(clashes).square().mean() / 2).sqrt().nan_to_num() / size
    return scatter

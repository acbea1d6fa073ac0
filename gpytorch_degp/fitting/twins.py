"""Near-repeats of exact data have only the nugget's variance, and so reward a small output scale.

They are left out of the search, provided that the result predicts them.
"""

import torch

from ..models.groups import twin_labels
from ..models.likelihood import Likelihood
from ..models.prior import Prior, misfit
from ..rows import Rows

MIN_CORRELATION = 0.999  # with the nearest point that is kept
MAX_MEAN_SQUARE = 9.0  # of the standardised errors at the rows left out


def without_twins(prior: Prior, full: Likelihood) -> Likelihood | None:
    """Each measurement only once per cluster of points; `None` if that changes nothing."""
    data = full.data
    if (data.variances > 0).any() or prior.noise.contradicted(data, prior.scaling.span).any():
        return None
    points = prior.scaling.in_unit_cube(Rows(data.points)).X
    cluster = torch.from_numpy(twin_labels(points.cpu().numpy())).to(data.point)
    keys = torch.cat([cluster[data.point, None], data.directions], -1)
    label = keys.unique(dim=0, return_inverse=True)[1]
    rows = torch.arange(len(data), device=keys.device)
    first = rows.scatter_reduce(0, label, rows, "amin", include_self=False)[label] == rows
    return None if first.all() else full.of(data.select(first), data.point[first].unique())


@torch.no_grad()
def predicts_twins(prior: Prior, thinned: Likelihood, full: Likelihood) -> bool:
    """Whether the current hyperparameters are exact, and make the rows left out redundant."""
    kernel, kept, points = prior.covariance, Rows(thinned.data.points), Rows(full.data.points)
    sizes = (kernel.diagonal(points)[:, None] * kernel.diagonal(kept)).sqrt()
    correlated = (kernel.matrix(points, kept) >= MIN_CORRELATION * sizes).any(-1)
    if prior.noise.active.any() or not correlated.all():
        return False
    some, every = thinned.evidence(prior), full.evidence(prior)
    extra = misfit(every.gram) - misfit(some.gram)
    return bool(extra < MAX_MEAN_SQUARE * (every.count - some.count))

"""A mean that finite differences can use.

With exact data the mean is a sum of huge terms that cancel, so its rounding error jumps from one x
to the next. Here it is evaluated at the nearest node of a fine lattice, and continued along its
gradient: points that are close then share one rounding error.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..prior.scaling import Scaling

LATTICE = 2.0**-17  # of the range; the curvature that a straight line misses is about its square
HARMLESS = 1e-12  # of the values' spread; SciPy's steps of 1e-8 make that 1e-4 of a slope
# In rounding errors. A larger change is real, as where a logarithm bends within one cell.
TOLERATED = 8.0
FLOOR = 1e-12  # of the prior variance: ten times the nugget, and a thousand times the rounding
# Of the values' variance. Under it, a sampled acquisition function has a kink at the best point.
SAMPLED_FLOOR = 1e-9


def from_lattice(
    with_slopes: Callable[[Tensor], tuple[Tensor, Tensor]],
    scaling: Scaling,
    X: Tensor,
    rounding: float,
) -> Tensor:
    """The smooth mean at `X`, and the range in which the plain one must be; `(3, ..., n)`."""
    cells = (scaling.unit_points(X) / LATTICE).round().flatten(0, -2)
    # Each node once, since the rounding error also depends on a point's place in the batch.
    cells, index = cells.unique(dim=0, return_inverse=True)
    values, slopes = with_slopes(nodes := scaling.lower + LATTICE * scaling.span * cells)
    index = index.view(X.shape[:-1])
    line = values[index] + (slopes[index] * (X - nodes[index])).sum(-1)
    return torch.stack([line, line - TOLERATED * rounding, line + TOLERATED * rounding])


def levelled(covariance: Tensor, floor: float) -> Tensor:
    """`covariance`, `(..., m, m)`, with its variances smoothly kept above `floor`.

    Below that they are rough with rounding error, on which the line search of an optimiser fails.
    """
    own = covariance.diagonal(dim1=-2, dim2=-1)
    variances = (own.square() + floor**2).sqrt()
    if own.shape[-1] == 1:
        return variances[..., None]
    kept = own / variances
    faded = covariance * kept[..., None] * kept[..., None, :]
    return faded.diagonal_scatter(variances, dim1=-2, dim2=-1)

"""A mean that finite differences can use.

With exact data the mean is a sum of huge terms that cancel, so its rounding error jumps from one x
to the next. Here it is evaluated at the nearest node of a fine lattice, and continued along its
gradient: points that are close then share one rounding error.
"""

import torch
from torch import Tensor

from ..arrays import is_transformed
from ..rows import Rows
from .predictors import Predictor

LATTICE = 2.0**-17  # of the range; the curvature that a straight line misses is about its square
HARMLESS = 1e-12  # of the values' spread; SciPy's steps of 1e-8 make that 1e-4 of a slope
# In rounding errors. A larger change is real, as where a logarithm bends within one cell.
TOLERATED = 8.0


def is_jittery(predictor: Predictor) -> bool:
    """Whether the mean's rounding error would spoil a finite difference."""
    noise, scaling = predictor.prior.noise, predictor.prior.scaling
    return predictor.rounding > HARMLESS * float(noise.size[0] / scaling.y_std)


def smoothed(predictor: Predictor, rows: Rows, plain: Tensor) -> Tensor:
    """The `plain` mean of `rows`, `(..., n, k)`, without the jitter if they are a few values."""
    X, latent = rows.X, predictor.latent
    values_only = rows.terms is rows and not rows.slots and rows.width == 1
    fantasy = predictor.batch_shape or predictor.requires_grad
    if not values_only or fantasy or is_transformed(X) or not is_jittery(latent):
        return plain
    if not 0 < X.shape[:-1].numel() <= predictor.root.piece_rows(Rows(X.flatten(0, -2))):
        return plain
    line, reach = _from_lattice(latent, X.detach())[..., None], TOLERATED * latent.rounding
    line, low, high = (
        part if latent is predictor else predictor.prior.restored(part)
        for part in (line, line - reach, line + reach)
    )
    # Derivatives stay the plain mean's, which a straight line would lose.
    return plain + (line - plain).detach().where((low <= plain) & (plain <= high), 0)


def _from_lattice(predictor: Predictor, X: Tensor) -> Tensor:
    scaling = predictor.prior.scaling
    cells = (scaling.unit_points(X) / LATTICE).round().flatten(0, -2)
    # Each node once, since the rounding error also depends on a point's place in the batch.
    cells, index = cells.unique(dim=0, return_inverse=True)
    with torch.inference_mode(False), torch.enable_grad():
        nodes = (scaling.lower + LATTICE * scaling.span * cells.clone()).requires_grad_()
        values = predictor.mean(Rows(nodes))
        (slopes,) = torch.autograd.grad(values.sum(), nodes)
    index = index.view(X.shape[:-1])
    return values.detach()[index] + (slopes[index] * (X - nodes.detach()[index])).sum(-1)

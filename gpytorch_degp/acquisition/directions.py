"""Where a directional derivative would tell the most."""

import numpy as np
import torch
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..models.base import DerivativeModel
from ..operators.algebra import gradient


@torch.no_grad()
def most_uncertain_direction(model: DerivativeModel, X: ArrayLike) -> Tensor:
    """The unit ray r, in the units of X, with the largest posterior variance of r·∇f.

    It is the leading eigenvector of the gradient's covariance, with its largest entry positive.

    Args:
        X: Points `(..., d)`.

    Returns:
        One ray per point, `(..., d)`.
    """
    d, points = model.data.dim, model._points(X)
    slopes = model.posterior(points[..., None, :], operators=gradient(d))
    ray = torch.linalg.eigh(slopes.distribution.covariance_matrix).eigenvectors[..., -1]
    ray = ray * ray.take_along_dim(ray.abs().argmax(-1, keepdim=True), -1).sign()
    return ray[0] if np.ndim(X) == 1 and len(ray) == 1 else ray

"""With fewer points than inputs, free lengthscales can overfit the slopes and miss the values.

The alternative ties them to ℓᵢ ∝ 1/rms(∂f/∂xᵢ), as the kernel's own moments have it.
"""

import torch
from torch import Tensor

from ..dataset import Dataset
from ..models.likelihood import Likelihood
from ..models.prior import Prior
from ..validation import value_errors
from .objective import Candidate

MAX_RATIO = 1e3  # between two tied lengthscales


def tied_lengthscales(prior: Prior, data: Dataset) -> Tensor | None:
    """Their logarithms up to a constant, `(d,)`; `None` where there is no call for them."""
    partial = (data.orders == 1) & (data.directions < data.dim).all(-1)
    few = 3 <= len(data.point[data.orders == 0].unique()) <= len(data.points) < data.dim
    if not (prior.default_kernel and few and data.values[partial].any()):
        return None
    span, axes = prior.scaling.span, data.directions[partial, 0]
    squares = (data.values[partial] * span[axes]).square()
    means = (
        squares.mean().expand(data.dim).scatter_reduce(0, axes, squares, "mean", include_self=False)
    )
    return (span / prior.scaling.width).log() - means.clamp_min(
        means.max() / MAX_RATIO**2
    ).log() / 2


@torch.no_grad()
def validation_error(prior: Prior, likelihood: Likelihood, candidate: Candidate) -> float:
    prior.modules.load_state_dict(candidate.state)
    return float(value_errors(prior.frozen(), likelihood)[0].square().mean())

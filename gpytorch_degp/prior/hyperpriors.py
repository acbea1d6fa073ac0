"""The priors on a model's hyperparameters."""

import math

import gpytorch
from torch import Tensor

from .scaling import Scaling

# The default kernel's log lengthscales are normal about their mean, and that about a typical one.
# Independent priors would pull on the mean d times over.
LENGTHSCALE_SPREAD, MEAN_LENGTHSCALE_SPREAD = 1.0, 3.0
SINGLE_SPREAD = 1.0  # a single input's weight, and not its lengthscale, says how much it matters


def typical_lengthscale(scaling: Scaling, steepness: Tensor) -> Tensor:
    """`(d,)`: shorter for inputs with a greater share of the squared slopes, `steepness`."""
    logs = -steepness.log() / 4
    return 0.5 * math.sqrt(len(logs)) * (logs - logs.mean()).exp() * (scaling.span / scaling.width)


def registered_penalty(model: gpytorch.Module) -> Tensor | float:
    """Minus the log of every prior that the user registered anywhere in `model`."""
    priors = model.named_priors()
    return -sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in priors)


def pooled_penalty(logs: Tensor, spread: float, mean_spread: float) -> Tensor:
    """For `logs`, `(..., d)`, that are normal about their mean, and that about zero."""
    mean = logs.mean(-1)
    return ((logs - mean[..., None]).square().sum(-1) / spread**2 + (mean / mean_spread) ** 2) / 2

"""The priors on a model's hyperparameters."""

import math

import gpytorch
from torch import Tensor

from .prior import Prior
from .scaling import Scaling

# The default kernel's log lengthscales are normal about their mean, and that about a typical one.
# Independent priors would pull on the mean d times over.
LENGTHSCALE_SPREAD, MEAN_LENGTHSCALE_SPREAD = 2.0, 4.0
SINGLE_SPREAD = 1.0  # a single input's weight, and not its lengthscale, says how much it matters
SHARE_SPREADS = 4.0, 10.0  # of log variances: an exactly additive f needs a share of e⁻³⁰


def typical_lengthscale(scaling: Scaling) -> Tensor:
    return 0.5 * math.sqrt(len(scaling.span)) * (scaling.span / scaling.width)


def own_penalty(prior: Prior, default_kernel: bool) -> Tensor:
    """Minus the log priors of the warp and the default kernel, `(*batch,)`, in nats."""
    total = prior.scaling.span.new_zeros(1)
    if prior.warp is not None:
        total = total + prior.warp.penalty()
    if prior.output_warp is not None:
        total = total + prior.output_warp.penalty()
    if default_kernel:
        logs = (prior.kernel.base_kernel.lengthscale / typical_lengthscale(prior.scaling)).log()
        total = total + _pooled(logs, LENGTHSCALE_SPREAD, MEAN_LENGTHSCALE_SPREAD)
    total, terms = total[..., 0], prior.terms
    if prior.form.additive:
        total = total + _pooled(
            terms.single_log_lengthscale, SINGLE_SPREAD, MEAN_LENGTHSCALE_SPREAD
        )
        total = total + _pooled(terms.single_logit, *SHARE_SPREADS)
    if (discrete := prior.discrete) is not None:
        total = total + discrete.penalty()
        if discrete.log_lengthscale.numel():
            total = total + _pooled(discrete.log_lengthscale, SINGLE_SPREAD, LENGTHSCALE_SPREAD)
    return total


def _pooled(logs: Tensor, spread: float, mean_spread: float) -> Tensor:
    """For `logs`, `(..., d)`, that are normal about their mean, and that about zero."""
    mean = logs.mean(-1)
    return ((logs - mean[..., None]).square().sum(-1) / spread**2 + (mean / mean_spread) ** 2) / 2


def registered_penalty(model: gpytorch.Module) -> Tensor | float:
    """Minus the log of every prior that the user registered anywhere in `model`."""
    priors = model.named_priors()
    return -sum(prior.log_prob(value(owner)).sum() for _, owner, prior, value, _ in priors)

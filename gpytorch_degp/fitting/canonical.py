"""The problem in scaled units, rounded so that it has the same bits whatever the user's units.

The loss of exact data has rounding noise, which a search would otherwise turn into another model.
"""

import copy
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from ..models.likelihood import Likelihood
from ..models.prior import Prior

BITS = 32  # far below the nugget, and far above what a change of units disturbs
M = TypeVar("M", bound=torch.nn.Module)


def canonical(prior: Prior, likelihood: Likelihood) -> tuple[Prior, Likelihood]:
    """A prior that shares `prior`'s hyperparameters, and the data for it. The loss is the same."""
    scaling, data = prior.scaling, likelihood.data
    if not scaling.scales_inputs:
        return prior, likelihood
    lengths, rays = data.ray_lengths(scaling.span), data.rays / scaling.span
    scaled = replace(
        data,
        points=_rounded((data.points - scaling.lower) / scaling.span),
        rays=_rounded(rays / rays.norm(dim=-1, keepdim=True)),
        values=_rounded(prior.standardised(data.values, data.orders == 0) / lengths, -8),
        variances=_rounded(data.variances / (scaling.y_std * lengths) ** 2),
    )
    zeros = {name: torch.zeros_like(getattr(scaling, name)) for name in ("lower", "y_mean")}
    ones = {name: torch.ones_like(getattr(scaling, name)) for name in ("span", "y_std")}
    noise = _with_buffers(prior.noise, size=_rounded(prior.noise.size / scaling.y_std))
    unit = _with_buffers(scaling, **zeros, **ones)
    return replace(prior, noise=noise, scaling=unit), likelihood.of(scaled)


def _rounded(x: Tensor, least_exponent: int = -200) -> Tensor:
    step = torch.ldexp(torch.ones_like(x), x.frexp().exponent.clamp_min(least_exponent) - BITS)
    return (x / step).round() * step


def _with_buffers(module: M, **buffers: Tensor) -> M:
    other = copy.copy(module)
    other._buffers = {**module._buffers, **buffers}
    return other

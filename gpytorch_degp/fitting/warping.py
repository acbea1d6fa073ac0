"""Where the asinh warp starts, and how sharp the data lets it be."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..kernels.warps import AsinhWarp
from .problem import Fit, Problem

UNEVEN = 6.0  # nats by which a logarithm must even out an input's points; chance rarely gives that
SHARPNESS_COST = 0.2  # nats per row and unit of strength; a true singularity repays far more


def warp_starts(problem: Problem, fit: Fit) -> list[Fit]:
    """`fit` with a warp that is nearly linear; and logarithmic where points crowd to one end.

    From linear, a search misses logarithms.
    """
    warp, start = problem.model.warp.map, fit.having(warp=True)
    if not isinstance(warp, AsinhWarp) or not all(p.requires_grad for p in warp.parameters()):
        return [start]
    evening = _evening(problem)
    strength, tilt = problem.name(warp.log_strength), problem.name(warp.tilt)
    linear = torch.full_like(evening, warp.NEARLY_LINEAR)
    starts = [start.starting_at({strength: linear, tilt: torch.zeros_like(linear)})]
    if evening.any():
        logs = torch.where(evening != 0, evening.abs().log(), linear)
        starts.append(start.starting_at({strength: logs, tilt: evening.sign()}))
    return starts


def sharpness_penalty(problem: Problem, rows: int) -> Callable[[], Tensor] | None:
    """A prior against a warp that is sharper than the points' spacing.

    Such a warp can single out one point, and is wild just beyond it.
    """
    if not isinstance(warp := problem.model.warp.map, AsinhWarp):
        return None
    usual = (_evening(problem).abs() + 2).clamp_min(math.log(len(problem.data.points) + 2))

    def penalty() -> Tensor:
        excess = softplus(warp.strength - usual, beta=4)
        return SHARPNESS_COST * rows * excess.sum(-1, keepdim=excess.ndim == 1)[..., 0]

    return penalty


def _evening(problem: Problem) -> Tensor:
    """The strength of the logarithm that evens out each input, signed as its tilt; or 0."""
    u = problem.model.scaling.unit_points(problem.data.points)
    from_end = torch.stack([u, 1 - u])[:, None].clamp(0, 1)
    strengths = torch.arange(1.0, 25.0, device=u.device, dtype=u.dtype)
    growth = strengths.expm1()[:, None, None]
    slopes = growth / (1 + growth * from_end) / strengths[:, None, None]
    # The extreme point lies at the end by construction, so its slope is no evidence.
    evenness = slopes.log().sum(-2) - slopes.log().amax(-2)
    gain, best = evenness.flatten(0, 1).max(0)
    uneven = (gain > UNEVEN) & (u.amax(0) > u.amin(0))
    return torch.cat([strengths, -strengths])[best] * uneven

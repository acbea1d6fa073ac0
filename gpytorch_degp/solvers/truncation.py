"""A normal within bounds, by expectation propagation (Riihimäki and Vehtari 2010)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .cholesky import NUGGET, factorise, log_determinant, whiten

MAX_SWEEPS, TOLERANCE = 300, 1e-6  # in standard deviations of the result
FAR = 1e3  # standard deviations; beyond that the truncated variance is lost to rounding


class Sites(NamedTuple):
    """Observations that stand in for the bounds: given them, the normal has the bounded moments.

    Attributes:
        values, variances: `(M,)`. A bound that changes nothing has the value NaN.
        strains: Their sum is the squared distance, in standard deviations, by which the bounds
            move the mean. `(M,)`.
        log_chance: The log probability of the bounds under the normal.
    """

    values: Tensor
    variances: Tensor
    strains: Tensor
    log_chance: float


@torch.no_grad()
def sites_for(
    mean: Tensor, covariance: Tensor, lower: Tensor, upper: Tensor, play: Tensor
) -> Sites:
    """For lower < f + ε < upper, where ε has the standard deviations `play`. All are `(M,)`."""
    lower, upper, spreads = lower - mean, upper - mean, covariance.diagonal().clamp_min(0)
    precisions, pulls = torch.zeros_like(mean), torch.zeros_like(mean)
    step, last = 1.0, math.inf
    for _ in range(MAX_SWEEPS):
        weights, centres, variances, kept, logdet = _cavities(covariance, precisions, pulls)
        wanted = _matched(centres, variances, lower, upper, play)
        changes = wanted[0] - precisions, wanted[1] - pulls
        now = variances * kept
        moves = (changes[1] - changes[0] * (centres + variances * weights)) * now.sqrt()
        change = float(torch.maximum(moves.abs(), changes[0].abs() * now).max())
        if change < TOLERANCE:
            break
        # All the sites move at once, so neighbours overshoot together unless they are held back.
        step, last = min(1.2 * step, 0.7) if change < last else max(step / 2, 0.05), change
        precisions, pulls = precisions + step * changes[0], pulls + step * changes[1]
    shifts = covariance @ weights
    excess = torch.maximum(lower - shifts, shifts - upper).clamp_min(0)
    acting = precisions * (spreads + play**2) > 1e-12
    values = (mean + pulls / precisions).where(acting, torch.nan)
    strains = shifts * weights + (excess / play) ** 2
    # Each bound's chance without its site, less what the sites then count twice.
    widths = (variances + play**2).sqrt()
    chances = _log_mass((lower - centres) / widths, (upper - centres) / widths)
    twice = (weights**2 * variances - kept.log()).sum() - shifts @ weights - logdet
    log_chance = float(chances.sum() + twice / 2)
    return Sites(values, (1 / precisions).where(acting, 0), strains, log_chance)


def _cavities(covariance: Tensor, precisions: Tensor, pulls: Tensor) -> tuple[Tensor, ...]:
    """The weights that give the mean; each entry's mean and variance without its own site;
    the share of that variance which its site leaves; and by how much all shrink the volume."""
    roots, identity = precisions.sqrt(), torch.ones_like(pulls).diag()
    scaled = roots[:, None] * covariance * roots
    L = factorise(scaled, identity.diagonal(), scaled.diagonal().abs(), NUGGET)[0]
    inverse = whiten(identity, L)
    weights = roots * (inverse @ ((pulls / roots).nan_to_num(0, 0, 0) @ inverse))
    kept = inverse.square().sum(-1)
    left = covariance.diagonal() - ((covariance * roots) @ inverse).square().sum(-1)
    # Each of the two formulas cancels badly where the other does not.
    variances = torch.where(kept < 0.5, (1 - kept) / precisions, left.clamp_min(0)) / kept
    return weights, covariance @ weights - variances * weights, variances, kept, log_determinant(L)


def _matched(
    centres: Tensor, variances: Tensor, lower: Tensor, upper: Tensor, play: Tensor
) -> tuple[Tensor, Tensor]:
    """Each site's precision, and precision times value, that gives its entry the right moments."""
    spreads = (variances + play**2).sqrt()
    shifts, shares = truncated_moments((lower - centres) / spreads, (upper - centres) / spreads)
    left = play**2 + shares * variances
    return (1 - shares) / left, ((1 - shares) * centres + spreads * shifts) / left


def truncated_moments(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of a standard normal between a and b, even far out in a tail."""
    a, b, sign = _mirrored(a, b)
    a = a.clamp_min(-30)
    beyond = (a - FAR).clamp_min(0)
    a, b = a - beyond, b.maximum(a + 1e-4) - beyond
    b = b.clamp_max(2 * FAR)
    ratio = ((a - b) * (a + b) / 2).exp()  # of the density at b to that at a
    tail_a, tail_b = (math.sqrt(math.pi / 2) * torch.special.erfcx(x / 2**0.5) for x in (a, b))
    at_a = 1 / (tail_a - ratio * tail_b)
    mean = at_a * (1 - ratio)
    variance = (1 + at_a * (a - ratio * b) - mean**2).clamp(0, 1)
    return sign * (mean + beyond), variance


def _log_mass(a: Tensor, b: Tensor) -> Tensor:
    """Of a standard normal between a and b."""
    a, b, _ = _mirrored(a, b)
    beyond_a, beyond_b = (torch.special.log_ndtr(-x) for x in (a, b.maximum(a + 1e-4)))
    return beyond_a + (-(beyond_b - beyond_a).expm1()).log()


def _mirrored(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each interval or its mirror image, whichever lies more above zero; and −1 for an image."""
    flipped = a + b < 0
    return torch.where(flipped, -b, a), torch.where(flipped, -a, b), torch.where(flipped, -1, 1)

"""What the gradients suggest before any kernel is fitted to them."""

import scipy.linalg
import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..prior.noise import ROUNDING
from ..prior.terms.subspace import MAX_RANK

MAX_RATIO = 1e4  # between two lengthscales that the slopes suggest; a zero slope suggests infinity
CLEAR_GAP = 4.0  # between two eigenvalues; random gradients rarely show that
POINTS_PER_DIRECTION = 3  # fewer gradients lie near a few directions by chance
DAMPINGS = [0.88**k for k in range(150)]  # as shares of the largest squared singular value
BOWL_SHARE = 0.5  # of the gradients' variation, that a bowl must explain to be worth a trial


def steepness_of(data: Dataset, span: Tensor) -> Tensor:
    """Each input's mean squared slope over that of all inputs, `(d,)`; 1 where it is unknown."""
    means = (data.gradients() * span).square().nanmean(0)
    return (means / means.nanmean()).nan_to_num(1).clamp_min(MAX_RATIO**-2)


def main_directions(data: Dataset, span: Tensor) -> Tensor:
    """The eigenvectors of Σggᵀ, `(MAX_RANK, d)`, each times the fourth root of its share."""
    _, singular, vectors = torch.linalg.svd((data.gradients() * span).nan_to_num(), False)
    found = _signed(vectors * (singular / singular[0]).nan_to_num().sqrt()[:, None])[:MAX_RANK]
    return torch.nn.functional.pad(found, (0, 0, 0, MAX_RANK - len(found)))


def leading_directions(data: Dataset, span: Tensor) -> tuple[Tensor, int, float] | None:
    """The active subspace (Constantine 2015): the eigenvectors of Σggᵀ above its largest gap.

    Each input's slopes are first scaled to the same size, as lengthscales already cover the rest.

    Returns:
        The directions, `(d, MAX_RANK)`, as long as the slopes along them; how many there are; and
        the size of the slopes in other directions, as a share of the whole.
    """
    slopes = data.gradients() * span
    slopes = slopes[slopes.isfinite().any(-1)]
    sizes = slopes.square().nanmean(0).sqrt().nan_to_num()
    active = sizes > sizes.max() / MAX_RATIO
    most = min(MAX_RANK, int(active.sum()) - 1, len(slopes) // POINTS_PER_DIRECTION)
    if most < 1:
        return None
    _, singular, vectors = torch.linalg.svd(_completed((slopes / sizes).where(active, 0)), False)
    energy = (singular / singular.norm()).square().clamp_min(MAX_RATIO**-4)
    gap, index = (energy[:most] / energy[1 : most + 1]).max(0)
    if gap < CLEAR_GAP:
        return None
    rank = int(index) + 1
    directions = _signed(vectors[:rank] * singular[:rank, None] * sizes)
    directions = (directions / directions.norm() / span).mT
    padded = torch.nn.functional.pad(directions, (0, MAX_RANK - rank))
    return padded, rank, float(energy[rank:].sum().sqrt())


def spanning_axes(data: Dataset, span: Tensor) -> list[int] | None:
    """If f varies along a few directions only, as many inputs, whose slopes give all the others."""
    given = data.gradients().isfinite()
    if (given[given.any(-1)] != given.any(0)).any():  # slopes that are filled in prove nothing
        return None
    found = leading_directions(data, span)
    if found is None or found[2] > ROUNDING:
        return None
    directions = (found[0][:, : found[1]] * span[:, None]).mT.cpu().numpy()
    return scipy.linalg.qr(directions, mode="r", pivoting=True)[1][: found[1]].tolist()


def bowl_of(data: Dataset) -> Tensor | None:
    """a and b of ∂f/∂xᵢ ≈ aᵢ + bᵢxᵢ by least squares, `(2, d)`, if that explains the slopes."""
    slopes = data.gradients()
    x = data.points.where(slopes.isfinite(), torch.nan)
    dx, dg = x - x.nanmean(0), slopes - slopes.nanmean(0)
    curvature = ((dx * dg).nansum(0) / dx.square().nansum(0)).nan_to_num(0, 0, 0)
    left, free = (dg - curvature * dx).square().nansum(), len(data.points) - 2
    if not left * (free + 1) < (1 - BOWL_SHARE) * free * dg.square().nansum():
        return None
    return torch.stack([(slopes - curvature * x).nanmean(0).nan_to_num(), curvature])


def _completed(table: Tensor) -> Tensor:
    """With each NaN filled in so that the rank is low. A zero there would hide any subspace.

    Each round takes the missing entries from an SVD whose small values are damped, ever less.
    """
    missing, filled = table.isnan(), table.nan_to_num()
    for damping in DAMPINGS if missing.any() else ():
        left, singular, right = torch.linalg.svd(filled, False)
        kept = singular**3 / (singular**2 + damping * singular[0] ** 2)
        filled = (left * kept @ right).where(missing, table)
    return filled


def _signed(vectors: Tensor) -> Tensor:
    """An eigenvector's sign is arbitrary, and rounding must not decide a search's path."""
    return vectors * vectors.gather(1, vectors.abs().argmax(1, True)).sign()

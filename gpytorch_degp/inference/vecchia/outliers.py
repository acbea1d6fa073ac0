"""Gross errors in large data, of which a search sees only a few patches."""

import math

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ...data.dataset import Dataset, find_rows
from ...data.trust import GAP, MAX_PASSES, MAX_SHARE, WORST
from ...solvers.batches import batch_length, batch_of, cells_at
from ...solvers.neighbours import without
from ...solvers.ranks import failing_together, own_pieces, sum_over_ranks
from ..likelihood import GROUP_ROWS
from .process import VecchiaProcess

LEAST_PATCH = 8


def small_patch(data: Dataset) -> int:
    """How many points make a patch that is cheap, and yet can show how smooth f is."""
    return max(GROUP_ROWS * len(data.points) // len(data), LEAST_PATCH)


def places_of(data: Dataset) -> Tensor:
    """The points, with each input scaled by how fast f changes along it, where that is known."""
    lower, upper = data.points.aminmax(dim=0)
    span = (upper - lower).where(upper > lower, 1)
    slopes = data.gradients().abs()
    steep = slopes.nan_to_num().topk(1 + len(slopes) // 100, 0).values[-1]  # beyond is suspect
    changes = slopes.minimum(steep).nanmean(0) * span
    changes = changes.where(changes.isfinite(), changes.nanmean())
    return (data.points - lower) / span * (changes if changes.nansum() > 0 else 1)


def gross_errors(process: VecchiaProcess, suspects: Tensor) -> Tensor:
    """The points `(m, d)` of all the outliers, among `suspects` or not.

    An outlier is `GAP` times further off than any of its neighbours is without it. That clears the
    points beside a step, which may look wrong from within one patch.
    """
    data = process.system.data
    size = min(small_patch(data), process.count, len(data.points) // 2)
    found = _suspects(process, size)
    if len(suspects):
        earlier = find_rows(suspects, data.points)
        found = torch.cat([found, earlier[earlier >= 0]]).unique()
    return data.points[_isolated(process, size, found)]


def _suspects(process: VecchiaProcess, size: int) -> Tensor:
    """With all the points cut into patches of `size`, those that stand out in theirs."""
    data = process.system.data
    order = data.point.new_tensor(KDTree(places_of(data).numpy(force=True), size // 2).indices)
    patches = torch.cat([order[: len(order) // size * size], order[-size:]]).view(-1, size)
    distances, worst = _worst(process, patches)
    removed, found = patches[:, :0], [order[:0]]
    for _ in range(min(MAX_PASSES, size // 2)):  # a gross error hides the others in its patch
        if not (bad := distances > GAP * WORST).any():
            break
        patches, worst, before = patches[bad], worst[bad, None], distances[bad]
        removed = torch.cat([removed[bad], worst], -1)
        patches = patches[patches != worst].view(len(patches), -1)
        distances, worst = _worst(process, patches)
        found.append(removed[before > GAP * distances].flatten())
    return torch.cat(found).unique()


def _isolated(process: VecchiaProcess, size: int, suspects: Tensor) -> Tensor:
    """Those of `suspects` that have few others nearby, and stand out among their neighbours."""
    extra = math.ceil(MAX_SHARE * size)
    while len(suspects):
        around = process.neighbours.nearest(process.system.data.points[suspects], size + extra)
        doubted = torch.isin(around, suspects)
        if (alone := doubted.sum(-1) <= extra).all():
            around = without(around, doubted, size)
            own = _worst(process, torch.column_stack([suspects, around]))[0]
            alone = own > GAP * _worst(process, around)[0].clamp_min(WORST)
        if alone.all():
            break
        suspects = suspects[alone]  # those that are cleared may now clear others
    return suspects


def _worst(process: VecchiaProcess, patches: Tensor) -> tuple[Tensor, Tensor]:
    """In each line of points, the one that the rest explain least: how far off it is, and which."""
    system, distributed = process.system, process.distributed
    length = batch_length(system, cells_at(system.data, patches[:1]))

    def own_results() -> Tensor:
        results = system.noise.new_zeros(2, len(patches))
        with failing_together(patches.device, distributed):
            for piece in own_pieces(patches, length, distributed):
                batch = batch_of(system, cells_at(system.data, patches[piece]))
                points, residual = system.data.point[batch.index], process.residual[None]
                misfits = batch.held_out(batch.gather(residual)[:, 0], points).misfits
                rows = (points[:, None] == patches[piece, :, None]) & ~misfits[:, None].isnan()
                totals, place = (rows * misfits.nan_to_num()[:, None]).sum(-1).max(-1)
                counts = rows.sum(-1).gather(-1, place[:, None])[:, 0].clamp_min(1)
                results[:, piece] = torch.stack([(totals.abs() / counts).sqrt(), place])
        return results

    distances, places = sum_over_ranks(own_results, (), (), distributed)
    return distances, patches.gather(1, places.long()[:, None])[:, 0]

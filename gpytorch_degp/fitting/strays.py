"""Gross errors in large data, of which a search sees only a few patches."""

import math
from dataclasses import replace

import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..dataset import find_rows
from ..models.base import DerivativeModel
from ..models.nearby import Nearby
from ..models.trust import Outlier, Trust
from ..models.vecchia import Patched, places_of, small_patch
from ..solvers.batches import batch_length, batch_of, cells_at
from ..solvers.neighbours import without
from ..solvers.ranks import failing_together, own_pieces, sum_over_ranks
from .suspects import GAP, MAX_PASSES, MAX_SHARE, WORST


def with_strays(model: DerivativeModel) -> Trust:
    """The model's trust, with the outliers that all of its data shows.

    An outlier is `GAP` times further off than any of its neighbours is without it. That clears the
    points beside a step, which may look wrong from within one patch. All of a point's results go.
    """
    trust, whole, given = model.record.structure.trust, model.inference_on_all(), model.data
    if not isinstance(whole.training, Patched):
        return trust
    prior = model.prior.frozen()
    how = replace(trust, outliers=()), prior.scaling.logarithmic, prior.output_warp is not None
    predictor = replace(model.inference, data=(data := whole.prepared(*how).data)).predictor(prior)
    assert isinstance(predictor, Nearby)
    size = min(small_patch(data), predictor.count, len(data.points) // 2)
    suspects = _suspects(predictor, size)
    if trust.outliers:
        earlier = find_rows(data.points.new_tensor([o.point for o in trust.outliers]), data.points)
        suspects = torch.cat([suspects, earlier[earlier >= 0]]).unique()
    points = data.points[_isolated(predictor, size, suspects)]
    if not len(points):
        return replace(trust, outliers=())
    lines = given.rows_by_point[find_rows(points, given.points)]
    outliers = (
        Outlier.of(given, rows[given.orders[rows] == order])
        for rows in (line[line >= 0] for line in lines)
        for order in given.orders[rows].unique()
    )
    return replace(trust, outliers=tuple(outliers))


def _suspects(predictor: Nearby, size: int) -> Tensor:
    """With all the points cut into patches of `size`, those that stand out in theirs."""
    data = predictor.system.data
    order = data.point.new_tensor(KDTree(places_of(data).numpy(force=True), size // 2).indices)
    patches = torch.cat([order[: len(order) // size * size], order[-size:]]).view(-1, size)
    distances, worst = _worst(predictor, patches)
    removed, found = patches[:, :0], [order[:0]]
    for _ in range(min(MAX_PASSES, size // 2)):  # a gross error hides the others in its patch
        if not (bad := distances > GAP * WORST).any():
            break
        patches, worst, before = patches[bad], worst[bad, None], distances[bad]
        removed = torch.cat([removed[bad], worst], -1)
        patches = patches[patches != worst].view(len(patches), -1)
        distances, worst = _worst(predictor, patches)
        found.append(removed[before > GAP * distances].flatten())
    return torch.cat(found).unique()


def _isolated(predictor: Nearby, size: int, suspects: Tensor) -> Tensor:
    """Those of `suspects` that have few others nearby, and stand out among their neighbours."""
    extra = math.ceil(MAX_SHARE * size)
    while len(suspects):
        around = predictor.neighbours.nearest(predictor.system.data.points[suspects], size + extra)
        doubted = torch.isin(around, suspects)
        if (alone := doubted.sum(-1) <= extra).all():
            around = without(around, doubted, size)
            own = _worst(predictor, torch.column_stack([suspects, around]))[0]
            alone = own > GAP * _worst(predictor, around)[0].clamp_min(WORST)
        if alone.all():
            break
        suspects = suspects[alone]  # those that are cleared may now clear others
    return suspects


def _worst(predictor: Nearby, patches: Tensor) -> tuple[Tensor, Tensor]:
    """In each line of points, the one that the rest explain least: how far off it is, and which."""
    system, distributed = predictor.system, predictor.distributed
    length = batch_length(system, cells_at(system.data, patches[:1]))

    def own_results() -> Tensor:
        results = system.noise.new_zeros(2, len(patches))
        with failing_together(patches.device, distributed):
            for piece in own_pieces(patches, length, distributed):
                batch = batch_of(system, cells_at(system.data, patches[piece]))
                points, residual = system.data.point[batch.index], predictor.residual[None]
                misfits = batch.held_out(batch.gather(residual)[:, 0], points).misfits
                rows = (points[:, None] == patches[piece, :, None]) & ~misfits[:, None].isnan()
                totals, place = (rows * misfits.nan_to_num()[:, None]).sum(-1).max(-1)
                counts = rows.sum(-1).gather(-1, place[:, None])[:, 0].clamp_min(1)
                results[:, piece] = torch.stack([(totals.abs() / counts).sqrt(), place])
        return results

    distances, places = sum_over_ranks(own_results, (), (), distributed)
    return distances, patches.gather(1, places.long()[:, None])[:, 0]

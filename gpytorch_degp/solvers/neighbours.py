"""Which of the data's points are nearest to others, as the kernel measures distance."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial import KDTree
from torch import Tensor

from ..kernels.covariance import Covariance
from ..operators.rows import Rows, piece_size

STEPS = 64  # along each input, enough to follow a warp


class Neighbours:
    """A search tree over `points`, `(P, d)`. It lives on the CPU, whatever their device."""

    def __init__(self, covariance: Covariance, points: Tensor) -> None:
        self._coordinates = coordinates(covariance, points)
        pieces = points.split(piece_size(points.shape[-1], points.device))
        self._tree = KDTree(np.concatenate([self._coordinates(piece) for piece in pieces]))

    def nearest(self, X: Tensor, count: int) -> Tensor:
        """The numbers of up to `count` points for each of `X`, `(n, d)`, with the nearest first."""
        ranks, workers = range(1, 1 + min(count, self._tree.n)), torch.get_num_threads()
        workers = workers if len(X) > workers else 1
        found = self._tree.query(self._coordinates(X.detach()), ranks, workers=workers)[1]
        return torch.from_numpy(found).to(X.device)


def without(points: Tensor, unwanted: Tensor, count: int) -> Tensor:
    """The first `count` on each line of `points` that are not `unwanted`, padded with −1."""
    order = unwanted.byte().argsort(dim=-1, stable=True)[:, :count]
    return points.where(~unwanted, -1).gather(-1, order)


def coordinates(covariance: Covariance, points: Tensor) -> Callable[[Tensor], NDArray]:
    """A map to coordinates in which points that are close are closely correlated."""
    if covariance.radial_form(Rows(points[:1])) is None:
        return _arc_lengths(covariance, points)

    def in_lengthscales(X: Tensor) -> NDArray:
        form = covariance.radial_form(Rows(X))
        assert form is not None
        return form.rows.X.numpy(force=True)

    return in_lengthscales


def _arc_lengths(covariance: Covariance, points: Tensor) -> Callable[[Tensor], NDArray]:
    """For any kernel: each input counts by the prior's standard deviation of f's steps along it."""
    places = torch.linspace(0, len(points) - 1, STEPS + 1, device=points.device).round().long()
    centre, tables = points.median(0).values, []
    for axis, column in enumerate(points.unbind(-1)):
        knots = column.sort().values[places].unique()
        line = centre.repeat(len(knots), 1)
        line[:, axis] = knots
        K = covariance.matrix(Rows(line), Rows(line))
        steps = K.diff(dim=0).diff(dim=1).diagonal().clamp_min(0).sqrt()
        lengths = torch.cat([steps.new_zeros(1), steps.cumsum(0)])
        tables.append((knots.numpy(force=True), lengths.numpy(force=True)))

    def along_inputs(X: Tensor) -> NDArray:
        pairs = zip(X.numpy(force=True).T, tables, strict=True)
        return np.stack([np.interp(column, *table) for column, table in pairs], -1)

    return along_inputs

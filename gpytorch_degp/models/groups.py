"""Which group of an ensemble each point belongs to."""

import threading
import warnings
from collections.abc import Iterable
from numbers import Integral

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.cluster.vq import kmeans2
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist, pdist
from torch import Tensor

from ..arrays import ArrayLike
from ..dataset import Dataset

NEARLY_DUPLICATE = 0.05  # of the mean spacing; splitting closer points makes the weights swing
_FILTERS = threading.Lock()  # two threads would restore each other's warning filters


def label_points(
    points: Tensor, train_X: Tensor, groups: int | Iterable[ArrayLike]
) -> tuple[Tensor, int]:
    """The group of each of `points`, and the number of groups. Both sets are in the unit cube."""
    own, given = points.cpu().numpy(), train_X.cpu().numpy()
    if isinstance(groups, Iterable):
        members = _checked(groups, len(given))
        rows, count = np.concatenate(members), len(members)
        labels = np.repeat(np.arange(count), [len(member) for member in members])
        labels = labels[cdist(own, given[rows]).argmin(1)]
    else:
        count, most = groups, max(len(own), len(given))
        if not isinstance(count, Integral) or isinstance(count, bool) or not 1 <= count <= most:
            raise ValueError(f"groups is {count!r}; expected a count from 1 to {most}, or lists.")
        labels = balanced_clusters(own, min(count, len(own)))
    return torch.from_numpy(_with_twins_together(own, labels)).to(points.device), int(count)


def balanced_clusters(points: NDArray, count: int) -> NDArray:
    """k-means centres, each then given an equal share of the points at the least total cost."""
    if count == len(points):
        return np.arange(count)
    with _FILTERS, warnings.catch_warnings(action="ignore"):  # an empty cluster is filled below
        centres = kmeans2(points, count, minit="++", rng=0)[0]
    seats = np.arange(len(points)) % count
    for _ in range(3):
        labels = seats[linear_sum_assignment(cdist(points, centres, "sqeuclidean")[:, seats])[1]]
        centres = np.stack([points[labels == k].mean(0) for k in range(count)])
    return labels


def spacing(points: NDArray) -> float:
    """The mean edge of the spanning tree, weighted by length so that twins do not shorten it."""
    edges = linkage(pdist(points), "single")[:, 2] if len(points) > 1 else np.ones(1)
    return float(edges @ edges / edges.sum()) if edges.any() else 1.0


def twin_labels(points: NDArray) -> NDArray:
    """One label for each cluster of points that are far closer than the design's spacing."""
    if len(points) < 2:
        return np.zeros(len(points), int)
    tree = linkage(pdist(points), "single")
    return fcluster(tree, NEARLY_DUPLICATE * tree[:, 2].mean(), "distance")


def twin_places(data: Dataset, span: Tensor) -> Tensor:
    """The data's points, with their values as one more input, since twins are close in both.

    Otherwise the crowded end of an input that spans decades would count as one point.
    """
    is_value = data.orders == 0
    values, heights = data.values[is_value], torch.zeros_like(data.points[:, 0])
    if len(values) and values.max() > values.min():
        heights[data.point[is_value]] = (values - values.min()) / (values.max() - values.min())
    return torch.column_stack([(data.points - data.points[0]) / span, heights])


def _with_twins_together(points: NDArray, labels: NDArray) -> NDArray:
    twins = twin_labels(points)
    lowest = np.full(twins.max() + 1, labels.max())
    np.minimum.at(lowest, twins, labels)
    return lowest[twins]


def _checked(groups: Iterable[ArrayLike], n: int) -> list[NDArray]:
    members = []
    for k, group in enumerate(groups):
        rows = group.cpu().numpy() if isinstance(group, Tensor) else group
        rows = np.array(list(rows) if isinstance(rows, Iterable) else rows)
        if rows.size == 0:
            raise ValueError(f"groups[{k}] is empty; expected at least one row number.")
        if rows.ndim != 1 or rows.dtype.kind not in "iu":
            raise ValueError(f"groups[{k}] is {group!r}; expected a list of row numbers.")
        if rows.min() < 0 or rows.max() >= n:
            raise ValueError(f"groups[{k}] is out of range; expected rows from 0 to {n - 1}.")
        members.append(np.unique(rows).astype(np.int64))
    if not members:
        raise ValueError("groups is empty; expected a count, or lists of row numbers.")
    if (repeats := np.bincount(np.concatenate(members))).max() > 1:
        raise ValueError(f"groups overlap at row {repeats.argmax()}; expected disjoint groups.")
    return members

"""Which group of an ensemble each point belongs to."""

import threading
import warnings
from collections.abc import Iterable
from numbers import Integral

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.vq import kmeans2
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import Tensor

from ..arguments.arrays import ArrayLike
from .spacing import near_repeat_labels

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
    return torch.from_numpy(_with_repeats_together(own, labels)).to(points.device), int(count)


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


def _with_repeats_together(points: NDArray, labels: NDArray) -> NDArray:
    repeats = near_repeat_labels(points)
    lowest = np.full(repeats.max() + 1, labels.max())
    np.minimum.at(lowest, repeats, labels)
    return lowest[repeats]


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

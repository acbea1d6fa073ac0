"""How far apart the points are, and which of them are near repeats of each other."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.cluster.hierarchy import linkage
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from torch import Tensor

from .dataset import Dataset

NEAR_REPEAT = 0.05  # of the mean spacing; splitting closer points makes an ensemble's weights swing
TINY = np.finfo(float).tiny  # added to each edge, as a sparse zero is none
NEIGHBOURS = 16  # near repeats beyond those are found through each other


def spacing(points: NDArray) -> float:
    """The mean edge of the spanning tree, weighted by length so that repeats do not shorten it."""
    edges = linkage(pdist(points), "single")[:, 2] if len(points) > 1 else np.ones(1)
    return float(edges @ edges / edges.sum()) if edges.any() else 1.0


def near_repeat_labels(points: NDArray, local: bool = False) -> NDArray:
    """One label for each cluster of points that are far closer than the design's spacing.

    Args:
        local: Whether to only join near neighbours. That is quick for many points, and does not
            count the gaps between patches of them as spacing.
    """
    tree = (_neighbour_tree if local or len(points) < 2 else _whole_tree)(points)
    tree.data *= tree.data <= max(NEAR_REPEAT * tree.data.sum() / max(tree.nnz, 1), TINY)
    tree.eliminate_zeros()
    return connected_components(tree, directed=False)[1][: len(points)]


def folds_of(data: Dataset, span: Tensor, local: bool = False) -> Tensor:
    """A label for each row, shared by near repeats of a point, `(N,)`.

    Their values must be close too, or the crowded end of an input that spans decades would count as
    one point.
    """
    is_value = data.orders == 0
    values, heights = data.values[is_value], torch.zeros_like(data.points[:, 0])
    if len(values) and values.max() > values.min():
        heights[data.point[is_value]] = (values - values.min()) / (values.max() - values.min())
    places = torch.column_stack([(data.points - data.points[0]) / span, heights])
    return data.point.new_tensor(near_repeat_labels(places.numpy(force=True), local))[data.point]


def _neighbour_tree(points: NDArray) -> csr_array:
    """The spanning tree among each point's nearest neighbours."""
    n, count = len(points), min(NEIGHBOURS, len(points))
    # Near repeats are far closer than other points, so a rough search finds them.
    gaps, others = KDTree(points).query(points, range(1, 1 + count), eps=2)
    edges = gaps.ravel() + TINY, others.ravel(), count * np.arange(n + 1)
    return minimum_spanning_tree(csr_array(edges, (n, n)))


def _whole_tree(points: NDArray) -> csr_array:
    """The same among all pairs, with a node after the points for each merging of two clusters."""
    n, merges = len(points), linkage(pdist(points), "single")
    ends = merges[:, :2].ravel().astype(int), np.arange(n, 2 * n - 1).repeat(2)
    return csr_array((merges[:, 2].repeat(2) + TINY, ends), (2 * n - 1, 2 * n - 1))

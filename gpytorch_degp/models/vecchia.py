"""Inference from near neighbours: predictions on all the data, and training on patches of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.spatial import KDTree
from torch import Tensor

from ..dataset import Dataset, pad_by
from ..solvers.iterative import SUBSET_ROWS
from ..solvers.patches import Patches
from ..solvers.solver import HeldOut, System
from ..solvers.span import has_full_gradient
from .groups import NEARLY_DUPLICATE, twin_places
from .inference import GROUP_ROWS, Divided, Inference, Sampled, probes_among
from .nearby import Nearby
from .predictors import Predictor
from .prior import Prior
from .scaling import Scaling

NEIGHBOURS = 30
NEIGHBOUR_ROWS = 120, 1000  # fewer cost no less than the overhead, and more cost a cube
# A minibatch has enough patches to meet the data's different regions, within a number of rows.
PATCHES, MINIBATCH_ROWS = (8, 40), 20_000
SCOUT_PATCHES, LEAST_PATCH = 16, 8
TWIN_SEARCH = 16  # neighbours; twins beyond those are found through each other


@dataclass(frozen=True, eq=False)
class Patched(Divided):
    """Independent patches of up to `neighbours` points."""

    neighbours: int
    distributed: bool

    def solver(self, system: System) -> Patches:
        return Patches(system, self._tables, self.distributed)

    def predictor(self, prior: Prior) -> Nearby:
        solver = self.solver(prior.system(self.data))
        return Nearby(prior, solver, solver.system, self.neighbours, self.distributed)

    def from_values(self, prior: Prior) -> Predictor:
        return Inference(self.data).from_values(prior)

    def folds(self, span: Tensor) -> Tensor:
        return _local_twins(self.data, span)

    @property
    def probes(self) -> Tensor:
        """Within the patches, since the gaps between them are full of other data."""
        patches = (self.data.points[self.labels == label] for label in self.labels.unique())
        return torch.cat([probes_among(points, 2) for points in patches])

    @cached_property
    def is_wide(self) -> bool:
        return _is_wide(self.data, self.neighbours)

    def constrained(self, rows: Tensor, laws: Tensor) -> Inference:
        return self.select(rows) if rows.any() else Inference(self.data.select(rows))

    def scout(self, scaling: Scaling) -> Inference:
        """The middle of some of the patches."""
        data, chosen = self.data, []
        count, places = small_patch(data), places_of(data)
        for label in self.labels.unique()[:SCOUT_PATCHES]:
            own = (self.labels == label).nonzero()[:, 0]
            distances = (places[own] - places[own].mean(0)).norm(dim=-1)
            chosen.append(own[distances.argsort(stable=True)[:count]])
        return self.select(torch.isin(data.point, torch.cat(chosen)))

    @cached_property
    def _tables(self) -> list[Tensor]:
        table = pad_by(*self.labels.sort(stable=True))
        if not self.is_wide:
            return [table]
        sizes = (table >= 0).sum(-1)  # a reduced system takes no padding
        return [table[sizes == size] for size in sizes.unique()]


@dataclass(frozen=True, eq=False)
class Vecchia(Sampled):
    """Each prediction uses its nearest `neighbours`. Small data is trained on exactly."""

    neighbours: int
    distributed: bool

    @classmethod
    def on(cls, data: Dataset, neighbours: int | None, distributed: bool) -> Self:
        count = neighbours or _default_neighbours(data)
        if len(data) <= SUBSET_ROWS or len(data.points) <= count:
            return cls(data, Inference(data), count, distributed)
        labels = _patch_labels(data, count)
        sample = data.select(labels[data.point] >= 0)
        patches = Patched(sample, labels[labels >= 0], count, distributed)
        return cls(data, patches, count, distributed)

    def predictor(self, prior: Prior) -> Nearby:
        sample = self.subset.solver(prior.system(self.subset.data))
        return Nearby(prior, sample, prior.system(self.data), self.neighbours, self.distributed)

    def held_out(self, prior: Prior, folds: Tensor) -> HeldOut:
        """The values alone."""
        return self.predictor(prior).held_out(folds)

    def folds(self, span: Tensor) -> Tensor:
        if self.subset.data is self.data:
            return super().folds(span)
        return _local_twins(self.data, span)

    @property
    def validation(self) -> Inference:
        return self

    @property
    def is_wide(self) -> bool:
        return self.subset.is_wide


def _is_wide(data: Dataset, neighbours: int) -> bool:
    """Whether most neighbourhoods can be reduced to their span, and gain by it."""
    if data.dim <= neighbours or not len(data):
        return False
    return bool(has_full_gradient(data, data.rows_by_point).double().mean() > 0.99)


def _default_neighbours(data: Dataset) -> int:
    if _is_wide(data, NEIGHBOURS):
        return NEIGHBOURS
    least, most = (rows * len(data.points) // len(data) for rows in NEIGHBOUR_ROWS)
    return max(min(max(NEIGHBOURS, least), most), 2)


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


def _patch_labels(data: Dataset, size: int) -> Tensor:
    """Patches of `size` points around seeded random ones, with −1 for the other points, `(P,)`."""
    places, (least, most) = places_of(data), PATCHES
    count = min(max(MINIBATCH_ROWS * len(places) // (size * len(data)), least), most)
    labels, rng = torch.full_like(data.points[:, 0], -1, dtype=torch.long), np.random.default_rng(0)
    for label in range(min(count, len(places) // size)):
        free = (labels < 0).nonzero()[:, 0]
        distances = (places - places[free[rng.integers(len(free))]]).norm(dim=-1)[free]
        labels[free[distances.topk(size, largest=False).indices]] = label
    return labels


def _local_twins(data: Dataset, span: Tensor) -> Tensor:
    """As `Inference.folds`, with a spanning tree that only joins near neighbours."""
    places = twin_places(data, span).numpy(force=True)
    n, ranks = len(places), range(1, 1 + min(TWIN_SEARCH, len(places)))
    # Twins are far closer than other points, so a rough search finds them.
    gaps, others = KDTree(places).query(places, ranks, eps=2)
    gaps = gaps.ravel() + np.finfo(float).tiny  # a sparse zero is no edge
    graph = csr_array((gaps, others.ravel(), len(ranks) * np.arange(n + 1)), (n, n))
    tree = minimum_spanning_tree(graph)
    tree.data *= tree.data <= NEARLY_DUPLICATE * tree.data.sum() / max(tree.nnz, 1)
    tree.eliminate_zeros()
    return data.point.new_tensor(connected_components(tree, directed=False)[1])[data.point]

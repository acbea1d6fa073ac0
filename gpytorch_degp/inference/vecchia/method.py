"""Inference from near neighbours: predictions on all the data, and training on patches of it."""

from dataclasses import dataclass
from functools import cached_property
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from ...data.dataset import Dataset, pad_by
from ...data.preparation import Prepared
from ...prior.prior import Prior
from ...solvers.iterative import SUBSET_ROWS
from ...solvers.patches import Patches
from ...solvers.solver import System
from ...solvers.span import has_full_gradient
from ..kriging import Solved
from ..likelihood import Divided, Likelihood, probes_among
from ..method import Method
from .outliers import gross_errors, places_of, small_patch
from .process import CONFLICTS, VecchiaProcess

NEIGHBOURS = 30
NEIGHBOUR_ROWS = 120, 1000  # fewer cost no less than the overhead, and more cost a cube
# A minibatch has enough patches to meet the data's different regions, within a number of rows.
PATCHES, MINIBATCH_ROWS = (8, 40), 20_000
CHEAP_PATCHES = 8


@dataclass(frozen=True, eq=False)
class Patched(Divided):
    """Independent patches of up to `neighbours` points."""

    neighbours: int
    is_local = True

    def solver(self, system: System) -> Patches:
        return Patches(system, self._tables, self.distributed)

    def posterior(self, prior: Prior) -> VecchiaProcess:
        return VecchiaProcess(prior, self.data, self, self.neighbours, self.distributed)

    @property
    def probes(self) -> Tensor:
        """Within the patches, since the gaps between them are full of other data."""
        patches = (self.data.points[self.labels == label] for label in self.labels.unique())
        return torch.cat([probes_among(points, 2) for points in patches])

    @cached_property
    def is_wide(self) -> bool:
        return _is_wide(self.data, self.neighbours)

    def given(self, rows: Tensor, equations: Tensor) -> Likelihood:
        return self.select(rows) if rows.any() else Likelihood(self.data.select(rows))

    def cheaper(self, rows: int) -> Likelihood:
        """The middle of some of the patches."""
        data, chosen = self.data, []
        count, places = small_patch(data), places_of(data)
        for label in self.labels.unique()[:CHEAP_PATCHES]:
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
class Vecchia(Method):
    """Each prediction uses its nearest `neighbours`. Small data is trained on exactly."""

    NAME = "vecchia"
    CONFLICTS = CONFLICTS

    neighbours: int | None = None
    distributed: bool = False

    def __post_init__(self) -> None:
        count = self.neighbours
        if count is not None and not (isinstance(count, Integral) and int(count) > 1):
            raise ValueError(f"neighbours is {count!r}; expected a whole number, 2 or more.")

    def likelihood(self, data: Dataset) -> Likelihood:
        if len(data) <= SUBSET_ROWS or len(data.points) <= (count := self._count(data)):
            return Likelihood(data)
        labels = _patch_labels(data, count)
        sample = data.select(labels[data.point] >= 0)
        return Patched(sample, labels[labels >= 0], count, distributed=self.distributed)

    def posterior(self, prior: Prior, data: Prepared, sample: Likelihood) -> Solved:
        return self._process(prior, data, sample) if len(data.data) else sample.posterior(prior)

    def outliers(
        self, prior: Prior, data: Prepared, sample: Likelihood, suspects: Tensor
    ) -> Tensor | None:
        if not sample.is_local:
            return None
        return gross_errors(self._process(prior.frozen(), data, sample), suspects)

    def _process(self, prior: Prior, data: Prepared, sample: Likelihood) -> VecchiaProcess:
        return VecchiaProcess(prior, data.data, sample, self._count(data.given), self.distributed)

    def _count(self, data: Dataset) -> int:
        if self.neighbours or _is_wide(data, NEIGHBOURS):
            return int(self.neighbours or NEIGHBOURS)
        least, most = (rows * len(data.points) // len(data) for rows in NEIGHBOUR_ROWS)
        return max(min(max(NEIGHBOURS, least), most), 2)


def _is_wide(data: Dataset, neighbours: int) -> bool:
    """Whether most neighbourhoods can be reduced to their span, and gain by it."""
    if data.dim <= neighbours or not len(data):
        return False
    return bool(has_full_gradient(data, data.rows_by_point).double().mean() > 0.99)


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

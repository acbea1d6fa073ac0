"""Which observations a model takes as they are, which it rescales, and which it leaves out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..operators import SUMS, Operator, Partial
from .dataset import Dataset, find_rows
from .tables import Table

MAX_SHARE = 0.25  # of the points; more outliers than that are noise, or a shape the kernel lacks
MAX_PASSES = 6  # in search of them; each costs a factorisation
# Sound results near a peak or a kink can be 100 standard deviations off, but they form a tail. A
# fault is `GAP` times further off than any sound result, of which the worst is at least `WORST`.
GAP, WORST = 8.0, 2.5


def group_name(order: int) -> str:
    return "sums" if order == SUMS else f"order {order}"


class Source(NamedTuple):
    """Derivatives that go wrong together: all those of one order, or one input's first partials."""

    order: int
    axis: int | None = None

    def __str__(self) -> str:
        return group_name(self.order) if self.axis is None else f"input {self.axis}"

    def rows(self, data: Dataset) -> Tensor:
        """Whether each row comes from this source, `(N,)`."""
        return data.orders == self.order if self.axis is None else data.axes == self.axis

    def covers(self, operator: Operator) -> bool:
        return operator.group == self.order if self.axis is None else operator == Partial(self.axis)


class Outlier(NamedTuple):
    """One point's results of one order. Known by content, so that more data can join later."""

    point: tuple[float, ...]
    order: int
    values: tuple[float, ...]

    @staticmethod
    def of(data: Dataset, rows: Tensor) -> Outlier:
        """From the numbers of its `rows`."""
        point, order = data.points[data.point[rows[0]]], int(data.orders[rows[0]])
        return Outlier(tuple(point.tolist()), order, tuple(data.values[rows].tolist()))


class Oddity(NamedTuple):
    """A run that the others do not predict, but that does not contradict itself.

    Attributes:
        neighbours: The nearest sound points.
        expected: The value that those predict for it.
        surprise: How far off it is, in the same units.
        length: The distance in which that may change, as a share of the data's range.
    """

    point: tuple[float, ...]
    neighbours: tuple[tuple[float, ...], ...]
    expected: float
    surprise: float
    length: float


def outlier_rows(outliers: Sequence[Outlier], data: Dataset) -> Tensor:
    """Whether each row is part of one of `outliers`, `(N,)`."""
    found = torch.zeros_like(data.point, dtype=torch.bool)
    keys = data.values.new_tensor([(*o.point, o.order, v) for o in outliers for v in o.values])
    rows = torch.isin(data.values, keys[:, -1]).nonzero()[:, 0]
    own = data.points[data.point[rows]], data.orders[rows], data.values[rows]
    found[rows] = find_rows(torch.column_stack(own), keys) >= 0
    return found


@dataclass(frozen=True)
class Trust:
    """The exceptions to trusting all the data.

    Attributes:
        ignored: Sources that are left out.
        rescaled: Sources that are a factor times the truth, each with that factor.
        outliers: Single results that are left out.
        odd: Runs that are matched, but only have a say near themselves.
    """

    ignored: tuple[Source, ...] = ()
    rescaled: tuple[tuple[Source, float], ...] = ()
    outliers: tuple[Outlier, ...] = ()
    odd: tuple[Oddity, ...] = ()

    def __len__(self) -> int:
        return len(self.ignored) + len(self.rescaled) + len(self.runs)

    @property
    def runs(self) -> list[Outlier | Oddity]:
        """The doubts about single points."""
        return [*self.outliers, *self.odd]

    def kept(self, data: Dataset) -> Tensor:
        """Whether each row is used, `(N,)`."""
        kept = torch.ones_like(data.point, dtype=torch.bool)
        for source in self.ignored:
            kept &= ~source.rows(data)
        return kept & ~outlier_rows(self.outliers, data) if self.outliers else kept

    def fitted(self, data: Dataset) -> Tensor:
        """The same, without the `odd` runs, which have no say in the hyperparameters."""
        if not self.odd:
            return self.kept(data)
        odd = find_rows(data.points, data.points.new_tensor([each.point for each in self.odd]))
        return self.kept(data) & (odd < 0)[data.point]

    def factors(self, data: Dataset) -> Tensor:
        """What each row is to be divided by, `(N,)`."""
        factors = torch.ones_like(data.values)
        for source, factor in self.rescaled:
            factors = torch.where(source.rows(data), factor * factors, factors)
        return factors

    def corrected(self, data: Dataset) -> Dataset:
        """The same rows, with the factors divided out."""
        factors = self.factors(data)
        return replace(data, values=data.values / factors, variances=data.variances / factors**2)

    def applied(self, table: Table) -> Table:
        """New data from the same sources, with the factors divided out and NaN where ignored."""
        factors = table.X.new_ones(len(table.operators))
        for source, factor in (*self.rescaled, *((source, torch.nan) for source in self.ignored)):
            factors[[source.covers(operator) for operator in table.operators]] *= factor
        return table._replace(values=table.values / factors, variances=table.variances / factors**2)

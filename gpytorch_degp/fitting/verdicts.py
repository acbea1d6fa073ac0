"""What becomes of a suspect run. A number is only dropped if the run's others contradict it."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import GAP, Oddity, Outlier, Trust

AGREEING = 3.0  # a result agrees with the rest if it is within this times the worst sound one
NEIGHBOURS = 24  # that bound an odd run's cell
LOCAL_LENGTH = 0.25  # of an odd run's distance to its nearest neighbour, at most


def judged(
    trust: Trust, data: Dataset, span: Tensor, suspects: Tensor, errors: Tensor, distances: Tensor
) -> Trust:
    """`trust` with each of the `suspects`, `(P,)`, as either outliers or an oddity.

    Args:
        errors: Of each row at those points, when it is predicted from the sound ones, `(N,)`.
        distances: The same in standard deviations, over the most that a sound point has.
    """
    misses = _Misses(data, data.points / span, suspects, errors, distances)
    runs = {point: misses.run_at(point) for point in suspects.nonzero()[:, 0].tolist()}
    unexplained = {p for p, run in runs.items() if run.wrong and not misses.contradict(run)}
    outliers, odd = [], []
    for point, run in runs.items():
        # At the very bottom of a well, the gradient is as the rest predicts. A run beside it tells.
        nearest = int(misses.gaps(point).topk(2, largest=False)[1][1])
        if run.wrong and (
            {point, nearest} & unexplained
            or any(misses.are_past_one_step(run, other) for other in runs.values())
        ):
            odd.append(misses.oddity(run))
        else:
            outliers += [Outlier.of(data, rows) for rows in run.wrong]
    return replace(trust, outliers=(*trust.outliers, *outliers), odd=(*trust.odd, *odd))


def results_at(data: Dataset, point: int) -> list[Tensor]:
    """The rows of each value at a point, and those of each order of its derivatives."""
    rows = data.rows_by_point[point]
    rows, orders = rows[rows >= 0], data.orders[rows[rows >= 0]]
    return [
        *rows[orders == 0, None],
        *(rows[orders == order] for order in orders[orders > 0].unique()),
    ]


class _Run(NamedTuple):
    point: int
    agreeing: list[Tensor]  # the rows of each result that the sound points predict
    wrong: list[Tensor]
    neighbours: Tensor  # the nearest sound points
    length: Tensor  # of a feature that those would not show


class _Misses(NamedTuple):
    data: Dataset
    places: Tensor  # the points, as shares of their range
    suspects: Tensor
    errors: Tensor
    distances: Tensor

    def gaps(self, point: int) -> Tensor:
        return (self.places - self.places[point]).norm(dim=-1)

    def leeway(self, rows: Tensor) -> Tensor:
        """How far off a sound result may be."""
        return (self.errors[rows] / self.distances[rows]).nan_to_num()

    def run_at(self, point: int) -> _Run:
        agreeing, wrong = list[Tensor](), list[Tensor]()
        for rows in results_at(self.data, point):
            if (distances := self.distances[rows]).isfinite().any():
                (agreeing if distances.square().nanmean() < AGREEING**2 else wrong).append(rows)
        gaps = self.gaps(point).masked_fill(self.suspects, math.inf)
        gaps, near = gaps.topk(min(NEIGHBOURS, int((~self.suspects).sum())), largest=False)
        return _Run(point, agreeing, wrong, near, LOCAL_LENGTH * gaps[0])

    def contradict(self, run: _Run) -> bool:
        """Whether a result that agrees is a repeat, or is too sharp for a feature to be there.

        A feature would move the value and the derivatives alike, over its length. A result that the
        rest can only guess at agrees with anything, and so proves nothing.
        """

        def size(rows: Tensor) -> Tensor:
            most = self.errors[rows].nan_to_num().hypot(self.leeway(rows))
            return (most * run.length ** self.data.degrees[rows]).norm()

        orders = self.data.orders
        return any(
            orders[witness[0]] == orders[rows[0]] or GAP * size(witness) < size(rows)
            for witness in run.agreeing
            for rows in run.wrong
        )

    def are_past_one_step(self, one: _Run, other: _Run) -> bool:
        """Whether two values are off by the same amount. Failed runs give one number, or any."""
        if not other.wrong or one is other:
            return False
        rows = torch.stack([one.wrong[0][0], other.wrong[0][0]])
        return bool(
            not self.data.orders[rows].any()
            and self.data.values[rows].diff()
            and self.errors[rows].diff().abs() < self.leeway(rows).norm()
        )

    def oddity(self, run: _Run) -> Oddity:
        data, rows, length = self.data, torch.cat(run.agreeing + run.wrong), run.length
        errors, is_value = self.errors[rows].nan_to_num(), data.orders[rows] == 0
        if (miss := errors[is_value][:1].sum()) and not is_value.all():
            # A slope that is odder than its value must not throw the function far past that.
            length = length.minimum(miss.abs() / errors[~is_value].norm())
        surprise = (errors * length ** data.degrees[rows]).norm().copysign(miss)
        numbers = map(float, (data.values[rows[is_value][:1]].sum() - miss, surprise, length))
        neighbours = tuple(map(tuple, data.points[run.neighbours].tolist()))
        return Oddity(tuple(data.points[run.point].tolist()), neighbours, *numbers)

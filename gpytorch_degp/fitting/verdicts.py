"""What becomes of a suspect run. A number is only dropped if the run's others contradict it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import Oddity, Outlier, Trust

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
    places, points = data.points / span, suspects.nonzero()[:, 0].tolist()
    results = {p: [r for r in results_at(data, p) if distances[r].isfinite().any()] for p in points}
    wrong = {
        p: [rows for rows in results[p] if not distances[rows].square().nanmean() < AGREEING**2]
        for p in points
    }
    whole = {p for p in points if len(wrong[p]) == len(results[p]) > 0}
    # At the very bottom of a well, the gradient is as the rest predicts. A run beside it tells.
    nearest = {
        p: int((places - places[p]).norm(dim=-1).topk(2, largest=False)[1][1]) for p in points
    }
    odd = [p for p in points if p in whole or (wrong[p] and nearest[p] in whole)]
    outliers = [Outlier.of(data, rows) for p in points if p not in odd for rows in wrong[p]]
    oddities = [_oddity(data, span, suspects, torch.cat(results[p]), errors) for p in odd]
    return replace(trust, outliers=(*trust.outliers, *outliers), odd=(*trust.odd, *oddities))


def _oddity(data: Dataset, span: Tensor, suspects: Tensor, rows: Tensor, errors: Tensor) -> Oddity:
    point, is_value = data.points[data.point[rows[0]]], data.orders[rows] == 0
    gaps = ((data.points - point) / span).norm(dim=-1).masked_fill(suspects, math.inf)
    gaps, near = gaps.topk(min(NEIGHBOURS, int((~suspects).sum())), largest=False)
    length, errors, value = LOCAL_LENGTH * gaps[0], errors[rows].nan_to_num(), rows[is_value][:1]
    if (miss := errors[is_value][:1].sum()) and not is_value.all():
        # A slope that is odder than its value must not throw the function far past that.
        length = length.minimum(miss.abs() / errors[~is_value].norm())
    surprise = (errors * length ** data.degrees[rows]).norm().copysign(miss)
    numbers = map(float, (data.values[value].sum() - miss, surprise, length))
    return Oddity(tuple(point.tolist()), tuple(map(tuple, data.points[near].tolist())), *numbers)


def results_at(data: Dataset, point: int) -> list[Tensor]:
    """The rows of each value at a point, and those of each order of its derivatives."""
    rows = data.rows_by_point[point]
    rows, orders = rows[rows >= 0], data.orders[rows[rows >= 0]]
    return [
        *rows[orders == 0, None],
        *(rows[orders == order] for order in orders[orders > 0].unique()),
    ]

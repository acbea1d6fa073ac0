"""What becomes of a suspect run. A number is only dropped if the run's others contradict it."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import Oddity, Outlier, Trust
from ..kernels.local import rbf_with
from ..solvers.cholesky import gaussian_terms
from .training_data import CHEAP_ROWS

AGREEING = 3.0  # a result agrees with the rest if it is within this times the worst sound one
NEIGHBOURS = 24  # that bound an odd run's cell
LOCAL_LENGTH = 0.3  # of an odd run's distance to its nearest neighbour, at most
SHARED_LENGTHS = [0.02, 0.05, 0.12, 0.3, 0.7, 1.6]  # to try for odd runs that have one cause
SHARED_NOISE = 1e-4  # as a share of the variance; their errors are only known so well


def judged(
    trust: Trust, data: Dataset, span: Tensor, suspects: Tensor, errors: Tensor, distances: Tensor
) -> Trust:
    """`trust` with each of the `suspects`, `(P,)`, as either outliers or an oddity.

    Args:
        errors: Of each row at those points, when it is predicted from the sound ones, `(N,)`.
        distances: The same in standard deviations, over the most that a sound point has.
    """
    outliers, odd, odd_rows = list(trust.outliers), [], torch.zeros_like(errors, dtype=torch.bool)
    for point in suspects.nonzero()[:, 0].tolist():
        results = [rows for rows in results_at(data, point) if distances[rows].isfinite().any()]
        agree = [bool(distances[rows].square().nanmean() < AGREEING**2) for rows in results]
        if any(agree):
            outliers += [
                Outlier.of(data, r) for r, ok in zip(results, agree, strict=True) if not ok
            ]
            continue
        odd.append(_oddity(data, span, suspects, torch.cat(results), errors))
        odd_rows[torch.cat(results)] = True
    if len(odd) > 1:
        missed = replace(data, values=errors * data.ray_lengths(span)).select(
            odd_rows & errors.isfinite()
        )
        odd = _with_one_cause(odd, missed.subset(CHEAP_ROWS), span)
    return replace(trust, outliers=tuple(outliers), odd=(*trust.odd, *odd))


def _with_one_cause(odd: list[Oddity], errors: Dataset, span: Tensor) -> list[Oddity]:
    """With one length and size, if their `errors` are far likelier as one function than apart."""

    def loss_and_size(length: float, together: bool) -> tuple[float, float]:
        K = rbf_with(length * span).among(errors.blocks)
        K = K if together else K * (errors.point[:, None] == errors.point)
        prior = K.diagonal().clone()
        logdet, gram = gaussian_terms(K, SHARED_NOISE * prior, prior, errors.values[None])
        variance = gram[0, 0] / len(errors)
        return float(logdet + len(errors) * variance.log()) / 2, float(variance.sqrt())

    apart = min(loss_and_size(length, together=False)[0] for length in SHARED_LENGTHS)
    loss, size, length = min((*loss_and_size(each, True), each) for each in SHARED_LENGTHS)
    if loss > apart - len(errors.points):
        return odd
    return [
        each._replace(surprise=math.copysign(size, each.surprise), length=length) for each in odd
    ]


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

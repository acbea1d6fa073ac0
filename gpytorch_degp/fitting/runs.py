"""Single runs that the others do not predict. They are only dropped if they contradict themselves."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import GAP, MAX_SHARE, WORST, Oddity, Outlier, Trust
from ..operators import SUMS
from .held_out import Candidate
from .members import plain_fit
from .problem import Problem
from .training import ROUGH

TRIMMED = [0.1, 0.2, 0.3]  # shares of the points, in turn; faults hide each other
AGREEING = 3.0  # a result agrees with the rest if it is within this times the worst sound one
NEIGHBOURS = 24  # that bound an odd run's cell


def with_suspect_runs(pilot: Candidate) -> Trust:
    """`pilot`'s trust, less the runs that are `GAP` times further off than any sound one.

    The points that fit worst are left out, the rest are fitted again, and so on. What is then left
    out without good reason comes back.
    """
    problem, trust, data = pilot.problem, pilot.structure.trust, pilot.problem.data
    points, last = len(data.points), pilot
    left_out = torch.zeros_like(data.points[:, 0], dtype=torch.bool)
    for count in sorted({math.ceil(share * points) for share in TRIMMED}):
        if points - count < 3:
            break
        worst = _distances(last).topk(count).indices
        left_out = torch.zeros_like(left_out).index_fill(0, worst, True)
        last = _without(problem, trust, left_out)
    for _ in TRIMMED:
        distances = _distances(last)
        gross = distances > _worst_sound(distances, left_out)
        if not gross.any() or gross.sum() > math.ceil(MAX_SHARE * points):
            return trust
        if gross.equal(left_out):
            break
        last, left_out = _without(problem, trust, gross), gross
    sound = max(WORST, float(_distances(last)[~left_out].max()))
    errors, standard = last.misses
    return judged(trust, data, problem.model.scaling.span, left_out, errors, standard / sound)


def judged(
    trust: Trust, data: Dataset, span: Tensor, suspects: Tensor, errors: Tensor, distances: Tensor
) -> Trust:
    """`trust` with each of the `suspects`, `(P,)`, as either outliers or an oddity.

    Args:
        errors: Of each row at those points, when it is predicted from the sound ones, `(N,)`.
        distances: The same in standard deviations, over the most that a sound point has.
    """
    outliers, odd, places = list(trust.outliers), list(trust.odd), data.points / span
    for point in suspects.nonzero()[:, 0].tolist():
        results = [rows for rows in _results(data, point) if distances[rows].isfinite().any()]
        agree = [bool(distances[rows].square().nanmean() < AGREEING**2) for rows in results]
        if any(agree):
            outliers += [
                Outlier.of(data, r) for r, ok in zip(results, agree, strict=True) if not ok
            ]
            continue
        gaps = (places - places[point]).norm(dim=-1).masked_fill(suspects, math.inf)
        gaps, near = gaps.topk(min(NEIGHBOURS, int((~suspects).sum())), largest=False)
        rows = torch.cat(results)
        size = float((errors[rows] * (gaps[0] / 2) ** data.degrees[rows]).nan_to_num().norm())
        value = rows[data.orders[rows] == 0][:1]
        expected, sign = (data.values - errors)[value].sum(), errors[value].sum()
        neighbours = tuple(map(tuple, data.points[near].tolist()))
        odd.append(
            Oddity(
                tuple(data.points[point].tolist()),
                neighbours,
                float(expected),
                math.copysign(size, sign),
            )
        )
    return replace(trust, outliers=tuple(outliers), odd=tuple(odd))


def _results(data: Dataset, point: int) -> list[Tensor]:
    """The rows of each value at a point, and those of each order of its derivatives."""
    rows = data.rows_by_point[point]
    rows, orders = rows[rows >= 0], data.orders[rows[rows >= 0]]
    return [
        *rows[orders == 0, None],
        *(rows[orders == order] for order in orders[orders > 0].unique()),
    ]


def _without(problem: Problem, trust: Trust, points: Tensor) -> Candidate:
    data = problem.data
    results = (rows for point in points.nonzero()[:, 0].tolist() for rows in _results(data, point))
    outliers = tuple(Outlier.of(data, rows) for rows in results)
    fewer = replace(trust, outliers=(*trust.outliers, *outliers))
    return Candidate(problem, plain_fit(problem, fewer, noisy=True, effort=ROUGH))


def _distances(candidate: Candidate) -> Tensor:
    """For each point, the root mean square standardised error of its worst order, `(P,)`."""
    data, squares = candidate.problem.data, candidate.misses[1].square().nan_to_num()
    table = squares.new_zeros(len(data.points) * (SUMS + 1))
    table.scatter_reduce_(
        0, data.point * (SUMS + 1) + data.orders, squares, "mean", include_self=False
    )
    return table.view(-1, SUMS + 1).amax(-1).sqrt()


def _worst_sound(distances: Tensor, left_out: Tensor) -> float:
    """Sound results near a peak or a kink can be far off too, but they form a tail with no gap."""
    sound = max([WORST, *distances[~left_out].tolist()])
    for distance in distances[left_out].sort().values.tolist():
        if distance > GAP * sound:
            break
        sound = max(sound, distance)
    return sound

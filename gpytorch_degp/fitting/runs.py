"""Single runs that the others do not predict."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..data.trust import GAP, MAX_SHARE, WORST, Outlier, Trust
from ..operators import SUMS
from ..prior.prior import Prior
from .held_out import Candidate
from .members import may_warp_output
from .plain import pilot
from .problem import Problem
from .starts import UNEVEN, crowding, exact, simplest, typical, with_output_warp
from .training import trained
from .training_data import CHEAP_ROWS
from .verdicts import judged, results_at

TRIMMED = 0.35  # of the points; somewhat more than may be wrong
LEAST_POINTS = 3  # fewer cannot judge another
LEVELS = [0.3, 0.1, 0.03, 0.01]  # of noise, as shares of the prior's standard deviation
MUTED = 1e4  # times a row's prior variance, as noise, leaves it no say
ATTEMPTS = 4  # to settle which points are sound


def with_suspect_runs(problem: Problem, trust: Trust) -> Trust:
    """`trust`, less the runs that are `GAP` times further off than any sound one.

    Faults hide each other. So the points that fit worst are all left out, the rest are fitted, and
    what was left out without good reason comes back.
    """
    view = problem.view(trust)
    points = len(view.data.point[~view.homogeneous_equations].unique())
    if points - (count := math.ceil(TRIMMED * points)) < LEAST_POINTS:
        return trust
    left_out = _least_smooth(problem, trust, count)
    for attempt in range(ATTEMPTS):
        fitted = _without(problem, trust, left_out)
        distances = _distances(problem, fitted.misses[1])
        gross = distances > _worst_sound(distances, left_out)
        if not 0 < gross.sum() <= math.ceil(MAX_SHARE * points):
            if attempt:
                break
            # More points make a sharper judge. A remote run can bend a noisy fit to itself, but
            # then strains an exact one the most.
            strained = Candidate(problem, exact(problem, pilot(problem, trust)), sampled=True)
            gross = _worst(distances, math.ceil(count / 3) - 1) | _worst(strained.misfits, 1)
        elif gross.equal(left_out):
            return _judged(trust, fitted, gross)
        left_out = gross
    return trust


def with_suspect_extreme(problem: Problem, trust: Trust) -> Trust:
    """`trust`, less the lowest or highest value, if it alone spoils a logarithm of the others.

    Where f spans decades, the plain kernel is too poor a judge to see a −999 among them.
    """
    data = problem.data
    if not may_warp_output(problem, trust) or problem.model.scaling.logarithmic:
        return trust
    values, points = data.values[data.orders == 0], data.point[data.orders == 0]
    for end, extreme in enumerate(values.aminmax()):
        gains = [
            crowding((each[:, None] - each.min()) / (each.max() - each.min()))[end].max()
            for each in (values, values[values != extreme])
        ]
        if gains[1] > gains[0].clamp_min(0) + UNEVEN:
            left_out = points[values == extreme].bincount(minlength=len(data.points)) > 0
            plain = _without(problem, trust, left_out).fit
            fitted = Candidate(problem, trained(problem, [with_output_warp(problem, plain)]))
            distances = _distances(problem, fitted.misses[1])
            if (distances > _worst_sound(distances, left_out)).equal(left_out):
                return _judged(trust, fitted, left_out)
    return trust


def _judged(trust: Trust, fitted: Candidate, gross: Tensor) -> Trust:
    problem, (errors, standard) = fitted.problem, fitted.misses
    sound = max(WORST, float(_distances(problem, standard)[~gross].max()))
    return judged(trust, problem.data, problem.model.scaling.span, gross, errors, standard / sound)


def _least_smooth(problem: Problem, trust: Trust, count: int) -> Tensor:
    """A mask of the `count` points that suit a smooth function least, as its noise falls.

    Under loud noise, no wrong result can bend the function to itself, or vouch for another.
    """
    view, guess = problem.view(trust), typical(problem, simplest(problem, trust))
    data, left_out = view.data, torch.zeros_like(problem.data.points[:, 0], dtype=torch.bool)

    def standardised(prior: Prior, level: float) -> Tensor:
        system, (mean, basis) = prior.system(data), prior.trend(data)
        variances = system.covariance.variances(data.blocks)
        muted = MUTED * variances * left_out[problem.data.point[view.rows]]
        solver = view.likelihood.solver(replace(system, noise=level**2 * variances + muted))
        basis = basis if len(basis) or not data.value_part.any() else data.value_part[None]
        found = solver.held_out(torch.cat([(data.values - mean)[None], basis]), view.folds)
        return found.errors / (found.variances - muted).abs().sqrt()

    for level in LEVELS if len(data) <= CHEAP_ROWS else LEVELS[:2]:  # many points hide less
        found = problem.using(guess, partial(standardised, level=level))
        rows = torch.zeros_like(problem.data.values).index_copy(0, view.rows, found)
        left_out = _worst(_distances(problem, rows), count)
    return left_out


def _worst(distances: Tensor, count: int) -> Tensor:
    return torch.zeros_like(distances, dtype=torch.bool).index_fill(
        0, distances.topk(count).indices, True
    )


def _without(problem: Problem, trust: Trust, points: Tensor) -> Candidate:
    data = problem.data
    results = (
        rows for point in points.nonzero()[:, 0].tolist() for rows in results_at(data, point)
    )
    outliers = tuple(Outlier.of(data, rows) for rows in results)
    fewer = replace(trust, outliers=(*trust.outliers, *outliers))
    return Candidate(problem, pilot(problem, fewer))


def _distances(problem: Problem, standard: Tensor) -> Tensor:
    """For each point, the root mean square standardised error of its worst order, `(P,)`."""
    data, view = problem.data, problem.view(Trust())
    weights = torch.ones_like(standard)
    weights[view.rows[view.homogeneous_equations]] = 0  # those are known, and are no runs
    weights[(data.axes >= 0) & ~data.gradients().nan_to_num().any(0)[data.axes]] = 0  # idle inputs
    table = standard.new_zeros(2, len(data.points) * (SUMS + 1))
    entries = torch.stack([weights * standard.square().nan_to_num(), weights])
    totals, counts = table.index_add(1, data.point * (SUMS + 1) + data.orders, entries)
    return (totals / counts.clamp_min(1)).view(-1, SUMS + 1).amax(-1).sqrt()


def _worst_sound(distances: Tensor, left_out: Tensor) -> float:
    """Sound results near a peak or a kink can be far off too, but they form a tail with no gap."""
    sound = max([WORST, *distances[~left_out].tolist()])
    for distance in distances[left_out].sort().values.tolist():
        if distance > GAP * sound:
            break
        sound = max(sound, distance)
    return sound

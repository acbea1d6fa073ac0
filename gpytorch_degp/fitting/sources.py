"""Whole sources of derivatives that the values contradict: a wrong sign, scale or column."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from scipy.special import fdtrc
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import Source, Trust
from ..inference.likelihood import Likelihood
from ..operators import SUMS
from ..prior.prior import Prior
from .held_out import Candidate
from .members import plain_fit
from .problem import Fit, Problem
from .training import ROUGH

CHANCE = 1e-3  # that any part of sound data is suspected
NEGLIGIBLE = 0.01  # a factor this close to 1 is the error of its own estimate
# An input's slopes, as the values alone predict them, are this far off as a share of their size.
CONFIRMED, DENIED = 0.2, 0.7


def suspect_sources(pilot: Candidate) -> Iterator[Trust]:
    """Each way to distrust a source, that the values or the other inputs' slopes point to."""
    problem, trust, data = pilot.problem, pilot.structure.trust, pilot.view.data
    if not data.max_order or not pilot.view.informative[data.orders == 0].any():
        return
    orders = problem.data.orders.unique().tolist()[1:]
    alone = replace(trust, ignored=tuple(map(Source, orders)), rescaled=())
    inputs, fit = _inputs(data), plain_fit(problem, alone, noisy=True, effort=ROUGH)
    for each in pilot.fit, fit:
        given, errors = _against_values(problem, each, trust)
        yield from _rescaling(trust, data, given, errors, [Source(o) for o in orders if o < SUMS])
    if len(inputs) < 2:
        return
    yield from _rescaling(trust, data, given, errors, inputs)
    shares = [errors[rows].norm() / given[rows].norm() for rows in (s.rows(data) for s in inputs)]
    denied = [source for source, share in zip(inputs, shares, strict=True) if share > DENIED]
    if denied and min(shares) < CONFIRMED:
        yield _ignoring(trust, denied)
    held_out = problem.held_out(pilot.fit, data.axes)
    weights = held_out.variances.rsqrt()
    yield from _rescaling(trust, data, weights * given, weights * held_out.errors, inputs)


def with_clear_factors(candidate: Candidate) -> Trust:
    """Its trust, with only the factors that change their source by over twice the error left."""
    trust, data = candidate.structure.trust, candidate.problem.data
    given, errors = (
        data.values / trust.factors(data) / candidate.problem.lengths,
        candidate.misses[0],
    )

    def is_clear(source: Source, factor: float) -> bool:
        rows = source.rows(data) & trust.fitted(data)
        left = float(errors[rows].nan_to_num().norm() / given[rows].norm())
        return abs(factor - 1) / max(abs(factor), 1) > max(2 * left, NEGLIGIBLE)

    return replace(trust, rescaled=tuple(pair for pair in trust.rescaled if is_clear(*pair)))


def is_negated(trust: Trust) -> bool:
    """Whether all the first derivatives have the wrong sign."""
    return dict(trust.rescaled).get(Source(1), 1) < 0


def _inputs(data: Dataset) -> list[Source]:
    return [Source(1, axis) for axis in data.axes[data.axes >= 0].unique().tolist()]


def _ignoring(trust: Trust, sources: list[Source]) -> Trust:
    rescaled = tuple(pair for pair in trust.rescaled if pair[0] not in sources)
    return replace(trust, ignored=(*trust.ignored, *sources), rescaled=rescaled)


def _against_values(problem: Problem, fit: Fit, trust: Trust) -> tuple[Tensor, Tensor]:
    """Each row, and its error when it is predicted from the values alone."""
    data = problem.view(trust).data

    def compared(prior: Prior) -> tuple[Tensor, Tensor]:
        process = Likelihood(data).select(data.orders == 0).posterior(prior)
        given = prior.output.forward(data)[0]
        predicted = [process.in_pieces(process.mean, block) for block in data.blocks]
        return given, given - torch.cat(predicted)

    return problem.using(fit, compared)


def _rescaling(
    trust: Trust, data: Dataset, given: Tensor, errors: Tensor, sources: list[Source]
) -> Iterator[Trust]:
    """`trust` with a factor for each source whose errors are mostly a multiple of its data."""
    factors = dict(trust.rescaled)
    for source in sources:
        own, error = given[source.rows(data)], errors[source.rows(data)]
        predicted = own - error
        factor = float(own @ predicted / (predicted @ predicted))
        left = (own - factor * predicted).square().sum()
        # A wrong sign is worth a trial even where the values predict the slopes loosely.
        negated = factor < 0 and source.axis is None
        spare = max(len(own) / 2 - 1, 1)  # neighbours' errors are correlated
        chance = fdtrc(1, spare, spare * float(error @ error / left - 1))
        if (chance * len(sources) < CHANCE or negated) and 0 < abs(factor) < math.inf:
            factors[source] = factor * factors.get(source, 1.0)
    if factors != dict(trust.rescaled):
        yield replace(trust, rescaled=tuple(factors.items()))

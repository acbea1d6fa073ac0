"""Whole sources of derivatives that the values contradict: a wrong sign, scale or column."""

import math
from collections.abc import Iterator
from dataclasses import replace

from scipy.special import fdtrc
from torch import Tensor

from ..data.dataset import Dataset
from ..data.preparation import Preparation
from ..data.trust import WORST, Source, Trust
from ..operators import SUMS
from .held_out import Candidate
from .members import pilot

CHANCE = 1e-3  # that any part of sound data is suspected
NEGLIGIBLE = 0.01  # a factor this close to 1 is the error of its own estimate
PREDICTED = 0.5  # of their size; derivatives with smaller held-out errors agree with each other
DENIED = 0.2  # of their size; derivatives that are less far off are only inexact


def suspect_sources(first: Candidate, may_ignore: bool) -> Iterator[Trust]:
    """Each way to distrust a source, that the values or the other inputs' slopes point to."""
    problem, trust, view = first.problem, first.structure.trust, first.view
    orders = [Source(order) for order in problem.data.orders.unique().tolist() if order]
    fit = pilot(problem, replace(trust, ignored=tuple(orders)))
    alone, data, inputs = Candidate(problem, fit), view.data, _inputs(view.data)
    inputs = [] if view.likelihood.is_wide else inputs  # the span solver needs them all
    given, errors = (view.modelled.values / problem.lengths[view.rows]), alone.misses[0, view.rows]
    yield from _rescaling(trust, data, given, errors, [s for s in orders if s.order < SUMS])
    if len(inputs) > 1:
        yield from _rescaling(trust, data, given, errors, inputs)
        yield from _against_other_inputs(first)
    if not may_ignore:
        return
    if 0 < len(denied := [s for s in inputs if _is_denied(alone, s)]) < len(inputs):
        yield _ignoring(trust, denied)
    # Derivatives that do not even predict each other may be ripples, which noise allows for.
    if denied := [s for s in orders if _is_denied(alone, s) and _share(first, s) < PREDICTED]:
        yield _ignoring(trust, denied)


def _against_other_inputs(first: Candidate) -> Iterator[Trust]:
    """Factors for the inputs whose slopes are a multiple of what all the other rows predict."""
    likelihood = first.view.training(first.structure, cheap=True)
    data, trust = likelihood.data, first.structure.trust
    found = first.problem.using(first.fit, lambda prior: likelihood.held_out(prior, data.axes))
    weights = found.variances.rsqrt()
    return _rescaling(trust, data, weights * data.values, weights * found.errors, _inputs(data))


def confirmed(candidate: Candidate) -> Trust:
    """Its trust, with only those doubts about sources that its own predictions bear out."""

    def is_clear(source: Source, factor: float) -> bool:
        return abs(factor - 1) / max(abs(factor), 1) > max(
            2 * _share(candidate, source), NEGLIGIBLE
        )

    trust = candidate.structure.trust
    rescaled = tuple(pair for pair in trust.rescaled if is_clear(*pair))
    ignored = tuple(source for source in trust.ignored if _is_denied(candidate, source))
    return replace(trust, rescaled=rescaled, ignored=ignored)


def _share(candidate: Candidate, source: Source) -> float:
    """The size of a source's errors over that of its data."""
    problem, trust = candidate.problem, candidate.structure.trust
    data = Preparation(Trust(rescaled=trust.rescaled), problem.model.scaling.logarithmic)(
        problem.data
    )
    rows = source.rows(data.data) & replace(trust, ignored=()).fitted(problem.data)[data.rows]
    given = data.data.values / problem.lengths[data.rows]
    errors = candidate.misses[0, data.rows[rows]]
    return float(errors.square().nanmean().sqrt() / given[rows].square().mean().sqrt())


def _is_denied(candidate: Candidate, source: Source) -> bool:
    """Whether a fit without it is sure enough of its rows to contradict them."""
    standard = candidate.misses[1, source.rows(candidate.problem.data)]
    return _share(candidate, source) > DENIED and bool(standard.abs().nanmedian() > WORST)


def is_negated(trust: Trust) -> bool:
    """Whether all the first derivatives have the wrong sign."""
    return dict(trust.rescaled).get(Source(1), 1) < 0


def _inputs(data: Dataset) -> list[Source]:
    return [Source(1, axis) for axis in data.axes[data.axes >= 0].unique().tolist()]


def _ignoring(trust: Trust, sources: list[Source]) -> Trust:
    rescaled = tuple(pair for pair in trust.rescaled if pair[0] not in sources)
    return replace(trust, ignored=(*trust.ignored, *sources), rescaled=rescaled)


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

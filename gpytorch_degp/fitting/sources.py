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
from .plain import from_values

CHANCE = 1e-3  # that any part of sound data is suspected
NEGLIGIBLE = 0.01  # a factor this close to 1 is the error of its own estimate
PREDICTED = 0.5  # of their size; derivatives with smaller held-out errors agree with each other
DENIED = 0.2  # of their size; derivatives that are less far off are only inexact

Pairs = dict[Source, tuple[Tensor, Tensor]]
"""What each source says, and what other data predicts for that."""


def suspect_sources(first: Candidate, may_ignore: bool) -> Iterator[Trust]:
    """Each way to distrust a source that the other data points to. `first` is the pilot."""
    problem, trust, view = first.problem, first.structure.trust, first.view
    alone, data = Candidate(problem, from_values(problem, trust), sampled=True), view.data
    orders = [Source(order) for order in data.orders.unique().tolist() if 0 < order < SUMS]
    inputs = [] if view.likelihood.is_wide else _inputs(data)  # the span solver needs them all
    given, errors = view.modelled.values / problem.lengths[view.rows], alone.misses[0, view.rows]
    yield _rescaling(trust, _by_source(orders, data, given, errors))
    # Or else the slopes give the values' shape, and the values its size.
    values, missed = given[data.orders == 0], first.misses[0, view.rows[data.orders == 0]]
    values, shape = values[missed.isfinite()], (values - missed)[missed.isfinite()]
    yield _rescaling(trust, dict.fromkeys(orders, (shape - shape.mean(), values - values.mean())))
    if len(inputs) > 1:
        yield _rescaling(trust, _by_source(inputs, data, given, errors))
        yield from _against_other_inputs(first, may_ignore)
    if may_ignore and 0 < len(denied := [s for s in inputs if _is_denied(alone, s)]) < len(inputs):
        yield _ignoring(trust, denied)
    # Derivatives that do not even predict each other may be ripples, which noise allows for.
    denied = [s for s in orders if _is_denied(alone, s) and _share(first, s) < PREDICTED]
    yield _ignoring(trust, denied if may_ignore else [])


def _against_other_inputs(first: Candidate, may_ignore: bool) -> Iterator[Trust]:
    """From each input's slopes, as all the other rows predict them."""
    trust, data = first.structure.trust, first.sample.data
    found = first.problem.using(first.fit, lambda prior: first.sample.held_out(prior, data.axes))
    weights, inputs = found.variances.rsqrt(), _inputs(data)
    yield _rescaling(trust, _by_source(inputs, data, weights * data.values, weights * found.errors))
    misfits = {source: float(found.misfits[source.rows(data)].mean()) for source in inputs}
    if (
        may_ignore
        and misfits
        and misfits[worst := max(misfits, key=misfits.__getitem__)] > WORST**2
    ):
        yield _ignoring(trust, [worst])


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


def _by_source(sources: list[Source], data: Dataset, given: Tensor, errors: Tensor) -> Pairs:
    masks = {source: source.rows(data) & errors.isfinite() for source in sources}
    return {source: (given[rows], (given - errors)[rows]) for source, rows in masks.items()}


def _rescaling(trust: Trust, pairs: Pairs) -> Trust:
    """`trust` with a factor for each source whose errors are mostly a multiple of its data."""
    factors = dict(trust.rescaled)
    for source, (own, predicted) in pairs.items():
        factor = float(own @ predicted / (predicted @ predicted))
        before, left = ((own - each * predicted).square().sum() for each in (1, factor))
        # A wrong sign is worth a trial even where the values predict the slopes loosely.
        negated = factor < 0 and source.axis is None
        spare = max(len(own) / 2 - 1, 1)  # neighbours' errors are correlated
        chance = fdtrc(1, spare, spare * float(before / left - 1))
        if (chance * len(pairs) < CHANCE or negated) and 0 < abs(factor) < math.inf:
            factors[source] = factor * factors.get(source, 1.0)
    return replace(trust, rescaled=tuple(factors.items()))

"""Data that may be wrong. These are only suspicions, which the score then tries."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from scipy.special import fdtrc
from torch import Tensor

from ..data.dataset import Dataset
from ..data.trust import GAP, MAX_PASSES, MAX_SHARE, WORST, Outlier, Source, Trust, outlier_rows
from ..inference.likelihood import Likelihood
from ..operators import SUMS
from ..prior.prior import Prior
from ..solvers.solver import HeldOut
from .problem import Fit, Problem
from .score import DROWNING, Candidate
from .starts import LOUD, QUIET, noise_levels, with_noise
from .training_data import TrainingData

CHANCE = 1e-3  # that any part of sound data is suspected
WORTH_A_TRIAL = 4.0  # standard deviations; under noise that it has inflated, a fault shows little
NEGLIGIBLE = 0.01  # a factor this close to 1 is the error of its own estimate


def without_derivatives(problem: Problem, trust: Trust) -> list[Trust]:
    """The values alone; and without the derivatives of the highest order, if there are several."""
    view = problem.view(trust)
    orders = view.data.orders.unique().tolist()[1:]
    if not orders or not view.informative[view.data.orders == 0].any():
        return []
    every = tuple(map(Source, problem.data.orders.unique().tolist()[1:]))
    alone = Trust(every, outliers=tuple(o for o in trust.outliers if o.order == 0))
    return [alone, _ignoring(trust, [Source(orders[-1])])][: len(orders)]


def suspected(problem: Problem, fit: Fit) -> Iterator[Trust]:
    """Each way to distrust more than `fit` does, that its held-out errors point to."""
    fit, trust = _with_slack(problem, fit), fit.structure.trust
    data = problem.view(trust).data
    yield from rescaled_orders(problem, fit, trust)
    if problem.view(trust).likelihood.is_wide:  # the span solver needs every row
        return
    if outliers := _outliers(problem, fit):
        yield replace(trust, outliers=(*trust.outliers, *outliers))
    if len(inputs := _inputs(data)) > 1:
        held_out, total = _misfits(problem, fit, data.axes)
        given = problem.using(fit, lambda prior: prior.output.forward(data)[0])
        weights = held_out.variances.rsqrt()
        yield from _rescaling(trust, data, weights * given, weights * held_out.errors, inputs)
        if wrong := _wrong_inputs(problem, fit, held_out, total):
            yield _ignoring(trust, wrong)


def rescaled_orders(problem: Problem, fit: Fit, trust: Trust) -> Iterator[Trust]:
    """`trust`, if whole orders seem to be a multiple of what the values predict under `fit`."""
    data = problem.view(trust).data
    if compared := _against_values(problem, fit, trust):
        orders = [Source(order) for order in data.orders.unique().tolist() if 0 < order < SUMS]
        yield from _rescaling(trust, data, *compared, orders)


def contradicted_inputs(problem: Problem, fit: Fit, trust: Trust) -> Iterator[Trust]:
    """The same for single inputs; and without those that the values deny, if they confirm some."""
    data = problem.view(trust).data
    if len(inputs := _inputs(data)) < 2 or not (compared := _against_values(problem, fit, trust)):
        return
    yield from _rescaling(trust, data, *compared, inputs)
    given, errors = compared
    shares = [errors[rows].norm() / given[rows].norm() for rows in (s.rows(data) for s in inputs)]
    denied = [source for source, share in zip(inputs, shares, strict=True) if share > DROWNING]
    if denied and any(share < LOUD for share in shares):
        yield _ignoring(trust, denied)


def confirmed(candidate: Candidate, earlier: Trust) -> Trust:
    """`candidate`'s trust, less the new exceptions that its fit shows to be needless."""
    trust = candidate.structure.trust
    new = [outlier for outlier in trust.outliers if outlier not in earlier.outliers]
    outliers = [outlier for outlier in trust.outliers if outlier not in new]
    rescaled = tuple(pair for pair in trust.rescaled if _is_clear(candidate, *pair))
    return replace(trust, rescaled=rescaled, outliers=(*outliers, *_gross(candidate, earlier, new)))


def _is_clear(candidate: Candidate, source: Source, factor: float) -> bool:
    """Whether a factor changes its source by more than twice the error that is then left in it."""
    rows, errors = source.rows(candidate.view.data), candidate.held_out.errors
    given = candidate.problem.using(
        candidate.fit, lambda prior: prior.output.forward(candidate.view.data)[0]
    )
    left = float(errors[rows].nan_to_num().norm() / given[rows].norm())
    return abs(factor - 1) / max(abs(factor), 1) > max(2 * left, NEGLIGIBLE)


def _gross(candidate: Candidate, earlier: Trust, suspects: list[Outlier]) -> list[Outlier]:
    """Those of `suspects` that `candidate`, which left them out, predicts far worse than any."""
    if not suspects:
        return []
    problem, view, before = candidate.problem, candidate.view, candidate.problem.view(earlier)
    data = view.standardised(before.modelled)
    members = torch.stack([outlier_rows([each], problem.data)[before.rows] for each in suspects])
    index = members.any(0).nonzero()

    def squares(prior: Prior) -> Tensor:
        process, rows = view.likelihood.posterior(prior), data.rows(index)
        errors = prior.output.forward(data)[0][index[:, 0]] - process.mean(rows)
        return errors.square() / (process.variance(rows) + prior.system(data).noise[index[:, 0]])

    rest = (candidate.held_out.errors.square() / candidate.held_out.variances)[view.distinct]
    own = (problem.using(candidate.fit, squares) * members[:, index[:, 0]]).amax(-1).sqrt()
    sound = max([WORST, *rest.nan_to_num().sqrt().tolist()])
    for distance in own.sort().values.tolist():
        if distance > GAP * sound:
            break
        sound = max(sound, distance)
    return [suspect for suspect, far in zip(suspects, own > sound, strict=True) if far]


def _with_slack(problem: Problem, fit: Fit) -> Fit:
    """With a little noise at every order. Without any, one fault makes all rows look wrong."""
    levels = noise_levels(problem, fit)
    orders = problem.view(fit.structure.trust).data.orders.unique().tolist()
    return with_noise(problem, fit, {order: max(levels.get(order, 0), QUIET) for order in orders})


def _inputs(data: Dataset) -> list[Source]:
    return [Source(1, axis) for axis in data.axes[data.axes >= 0].unique().tolist()]


def _ignoring(trust: Trust, sources: list[Source]) -> Trust:
    rescaled = tuple(pair for pair in trust.rescaled if pair[0] not in sources)
    return replace(trust, ignored=(*trust.ignored, *sources), rescaled=rescaled)


def _against_values(problem: Problem, fit: Fit, trust: Trust) -> tuple[Tensor, Tensor] | None:
    """Each row, and its error when it is predicted from the values alone, if those can."""
    view = problem.view(trust)
    data, is_value = view.data, view.data.orders == 0
    if not data.max_order or not view.informative[is_value].any():
        return None

    def compared(prior: Prior) -> tuple[Tensor, Tensor]:
        process = Likelihood(data).select(is_value).posterior(prior)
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


def _misfits(problem: Problem, fit: Fit, folds: Tensor) -> tuple[HeldOut, float]:
    likelihood = problem.view(fit.structure.trust).likelihood

    def both(prior: Prior) -> tuple[HeldOut, float]:
        solver = likelihood.solver(prior.system(likelihood.data))
        vectors = prior.vectors(likelihood.data)
        return solver.held_out(vectors, folds), solver.misfit(vectors)

    return problem.using(fit, both)


def _standing_out(view: TrainingData, folds: Tensor, held_out: HeldOut, total: float) -> Tensor:
    """Each fold's mean misfit over that of all other rows, or 0 if chance explains it."""
    rows = folds >= 0
    own, sizes = folds[rows].bincount(held_out.misfits[rows].nan_to_num()), folds[rows].bincount()
    return _f_test(own, sizes, own.new_tensor(total), view.informative.sum())


def _standing_out_of_its_order(data: Dataset, folds: Tensor, misfits: Tensor) -> Tensor:
    """The same against the rows of the fold's own order, whose noise level it may have set."""
    misfits, sizes = misfits.nan_to_num(), folds.bincount()
    orders = torch.zeros_like(sizes).index_copy(0, folds, data.orders)
    totals, counts = data.orders.bincount(misfits), data.orders.bincount()
    return _f_test(folds.bincount(misfits), sizes, totals[orders], counts[orders])


def _f_test(own: Tensor, sizes: Tensor, total: Tensor, count: Tensor) -> Tensor:
    """The ratio of each part's mean to the mean of the rest, where it is significant, or else 0."""
    sizes, rest = sizes.clamp_min(1), (count - sizes).clamp_min(1)
    ratio = (own / sizes) / ((total - own).maximum(1e-9 * total + 1e-300) / rest)
    chance = fdtrc(*(part.cpu().numpy() for part in (sizes, rest, ratio)))
    return ratio * (ratio.new_tensor(chance) * len(own) < CHANCE)


def _outliers(problem: Problem, fit: Fit) -> list[Outlier]:
    """The worst results, then the worst of the rest, and so on: a gross one hides the others."""
    found: list[Outlier] = []
    trust, points = fit.structure.trust, len(problem.data.points)
    most, convincing = min(math.ceil(MAX_SHARE * points), points - 1), 0
    for _ in range(MAX_PASSES):
        fit = fit.having(trust=replace(trust, outliers=(*trust.outliers, *found)))
        if not (view := problem.view(fit.structure.trust)).suits(fit.structure):
            break
        keys = torch.column_stack([view.data.point, view.data.orders])
        folds = keys.unique(dim=0, return_inverse=True)[1]
        held_out, total = _misfits(problem, fit, folds)
        misfits, ratios = held_out.misfits, _standing_out(view, folds, held_out, total)
        ratios = ratios.maximum(_standing_out_of_its_order(view.data, folds, misfits))
        worst = (ratios > ratios.max() / 2).nonzero()[:, 0]
        # A bad result makes its point's other orders look bad too, but explains more than they do.
        worst = worst[folds.bincount(misfits.nan_to_num())[worst].argsort(stable=True)]
        suspects = [Outlier.of(problem.data, view.rows[folds == fold]) for fold in worst]
        new = list({outlier.point: outlier for outlier in suspects}.values())
        if not new or len({outlier.point for outlier in (*trust.outliers, *found, *new)}) > most:
            break
        found += new
        convincing = len(found) if ratios.max() * len(new) > WORTH_A_TRIAL**2 else convincing
    return found[:convincing]


def _wrong_inputs(problem: Problem, fit: Fit, held_out: HeldOut, total: float) -> list[Source]:
    """The input whose derivatives fit worst, then the worst of the rest, and so on."""
    found: list[Source] = []
    trust, view = fit.structure.trust, problem.view(fit.structure.trust)
    while len(found) < MAX_PASSES and len(_inputs(view.data)) > 1:
        if found:
            held_out, total = _misfits(problem, fit, view.data.axes)
        if not (ratios := _standing_out(view, view.data.axes, held_out, total)).any():
            break
        found.append(Source(1, int(ratios.argmax())))
        fit = fit.having(trust=_ignoring(trust, found))
        if not (view := problem.view(fit.structure.trust)).suits(fit.structure):
            break
    return found

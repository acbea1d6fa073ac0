"""The members' fits, made ready to average: with the same noise, and trained on all the data."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..data.trust import Trust
from ..operators import SUMS
from .held_out import Candidate, ranked
from .members import member_fits
from .optimisers import Effort
from .plain import from_values, pilot, plain_fit, tied_to_slopes
from .problem import Fit, Parameters, Problem
from .starts import noise_levels, optional_noise, with_noise
from .training import BRISK, LARGE, THOROUGH, screened, trained, uses_cheap_likelihood
from .training_data import CHEAP_ROWS
from .unseen import tested, unseen_points

EVIDENCE = 2.5  # nats that noise must gain at an order, or else the data is taken as exact
AVERAGED_ROWS = 3000  # in all the members together; past this, there is only one
WORSE = 1.2  # or else the factor by which it must lower the held-out error
FAINT = 1e-3  # of the data's size; noise and errors under this decide nothing
REAL = 0.5  # of the held-out error; noise may only vary if it is more
DROWNED = 10.0  # noise of so many times their size leaves derivatives no say
NEGLIGIBLE = 0.1  # of the held-out error; so much may the nugget add to it


def fitted_members(
    problem: Problem, trust: Trust, hints: Sequence[Parameters] = ()
) -> list[Candidate]:
    """Each member, trained on a stand-in if the data is large."""
    may_be_noisy = bool(optional_noise(problem, trust))
    plain = plain_fit(problem, trust, may_be_noisy, hints)
    problem.progress.best = lambda: plain
    fits = member_fits(problem, plain)
    if plain in fits and may_be_noisy:  # it may lie far from where the noisy one settles
        exact = plain_fit(problem, trust, False, hints)
        # Held-out values cannot show that noise on them was matched, but the likelihood can.
        is_refuted = exact.loss > plain.loss + EVIDENCE * len(optional_noise(problem, trust))
        if not (is_refuted and noise_levels(problem, plain).get(0, 0) > FAINT):
            fits.insert(0, exact)
    if plain in fits and problem.chooses_kernel and problem.view(trust).likelihood.is_wide:
        fits.append(tied_to_slopes(problem, trust))  # so many free lengthscales can overfit
    return [Candidate(problem, fit, sampled=True) for fit in fits]


def without_derivatives(problem: Problem, others: list[Candidate]) -> list[Candidate]:
    """One more member, in which noise drowns them, if they may have any.

    The likelihood takes a step for noise on the values, as the many slopes all agree. And one wrong
    gradient may do much harm, and yet not be so far off that it can be dropped.
    """
    trust = others[0].structure.trust
    orders, view = optional_noise(problem, trust), problem.view(trust)
    if 0 not in orders or len(orders) < 2 or trust.rescaled or problem.required:
        return []
    if view.likelihood.is_wide or view.data.has_sums:
        return []
    alone = from_values(problem, trust)
    if alone.free >= problem.wanted[problem.data.orders == 0].sum():  # it could match any value
        return []
    levels = {order: DROWNED for order in orders if order}
    drowned = with_noise(problem, alone.having(trust=trust), levels)
    (fit,) = screened(problem, [replace(drowned, is_held=True)])
    member = Candidate(problem, fit, sampled=True)
    return [] if _only_copies_values(member, others) else [member]


def _only_copies_values(member: Candidate, others: list[Candidate]) -> bool:
    """Whether it matches held-out values far better than its slopes allow between the points.

    On a symmetric design, it can copy each value of a symmetric function from its mirror image.
    """
    if len(errors := member.mean_errors) < 2:
        return False
    excess = errors[1] - min(min(each.mean_errors[1:], default=math.inf) for each in others)
    n, d = member.sample.data.points.shape
    return errors[0] < FAINT * excess / n ** (1 / d)


def finished(problem: Problem, tried: list[Candidate], most: int | None) -> list[Candidate]:
    """Those of `tried` that are worth averaging, or at `most` so many; the heaviest first.

    With no such limit the runner-up stays, even if light. A lone member is too sure of itself
    wherever its form is wrong, and only another one's disagreement can show that.
    """
    fewest = 1 if most else 2
    affordable = AVERAGED_ROWS // len(problem.model.data) if problem.model.method.AVERAGES else 1
    first, *others = ranked(tried, fewest)[:most][: max(affordable, 1)]
    problem.progress.best = lambda: first.fit
    dominates = len(ranked([first, *others])) == 1
    leader = _with_needed_noise(_on_all_data(first, further=dominates))
    if varying := _with_varying_noise(leader):
        return finished(problem, [Candidate(problem, fit, sampled=True) for fit in varying], most)
    members, orders = [leader], set(leader.structure.noisy)
    for each in (each for each in others if orders <= set(each.structure.noisy)):
        # The average only matches the values, or all the data, if every member does.
        noisy = tuple(
            order for order in each.structure.noisy if order in orders or (order and orders)
        )
        start = each.fit.having(noisy=noisy)
        if orders or all(start.structure != member.structure for member in members):
            members.append(
                _on_all_data(each, start=None if noisy == each.structure.noisy else start)
            )
    return ranked(members, fewest)


def _on_all_data(
    candidate: Candidate, further: bool = False, start: Fit | None = None
) -> Candidate:
    """Trained on the model's own likelihood if it was not, or `further`, or from a new `start`."""
    problem, fit = candidate.problem, start or candidate.fit
    if not (further or start or uses_cheap_likelihood(problem, fit)):
        return candidate if len(candidate.view.data) <= CHEAP_ROWS else Candidate(problem, fit)
    is_plain = not (fit.structure.form.used or fit.structure.output_warp)
    effort = LARGE if len(candidate.view.data) > CHEAP_ROWS else THOROUGH if is_plain else BRISK
    slack = float(f"{NEGLIGIBLE * candidate.spread(0):.2g}")  # so that any units give the same bits
    if len(unseen := unseen_points(problem, fit)):
        return tested(problem, fit, unseen, slack)
    return Candidate(problem, trained(problem, [fit], effort, cheap=False, nugget_noise=slack))


def _with_needed_noise(best: Candidate) -> Candidate:
    """Without noise at each order where neither the likelihood nor held-out points call for it."""
    problem, trust = best.problem, best.structure.trust
    optional = [order for order in optional_noise(problem, trust) if order in best.structure.noisy]
    if best.fit.is_held:  # the member that follows the values alone, which no likelihood favours
        optional = [order for order in optional if not order]
    optional.sort(key=lambda order: order != SUMS)  # an equation is the likeliest to be exact
    is_small = len(problem.data) <= CHEAP_ROWS
    for orders in [optional, *([order] for order in optional if len(optional) > 1)]:
        if dropped := set(orders) & set(noisy := best.structure.noisy):
            start = best.fit.having(noisy=tuple(order for order in noisy if order not in dropped))
            allowed, effort = (
                best.fit.loss + EVIDENCE * len(dropped),
                BRISK if is_small else Effort(0, 0),
            )
            fit = trained(problem, [start], effort, cheap=False, to_beat=allowed)
            quieter, least = replace(best, fit=fit, sampled=False), FAINT * float(best.view.size[0])
            is_worse = is_small and quieter.error > max(WORSE * best.error, least)
            if fit.loss < (best.fit.loss - EVIDENCE if is_worse else allowed):
                best = quieter
    return best


def _with_varying_noise(leader: Candidate) -> list[Fit]:
    """Every member afresh, if noise that varies beats `leader` by the BIC; or none."""
    problem, structure = leader.problem, leader.structure
    settled = structure.varying or leader.fit.is_held or not problem.learns_noise
    levels = {} if settled or leader.view.likelihood.is_wide else noise_levels(problem, leader.fit)
    # Noise that is far below the held-out errors is only slack for the kernel. A kernel that is
    # given may lack f's form, and then needs so much slack that one order alone proves nothing.
    real = [level > max(REAL * leader.spread(order), FAINT) for order, level in levels.items()]
    if not (any(real) and (problem.chooses_kernel or all(real))):
        return []
    price = EVIDENCE + problem.data.dim * math.log(len(problem.data))
    needed = screened(problem, [leader.fit])[0].loss - price
    # A warp of the output may only have stood in for it, so the plain kernel has its chance too.
    flat, fits = (
        problem.values_for(problem.model.likelihood, drift=0),
        (pilot(problem, structure.trust), leader.fit),
    )
    starts = [fit.having(varying=True).starting_at(flat) for fit in fits]
    rivals = (start for start in starts if problem.are_comparable(start, leader.fit))
    if all(trained(problem, [start], BRISK, to_beat=needed).loss > needed for start in rivals):
        return []
    return member_fits(problem, trained(problem, starts[:1]))

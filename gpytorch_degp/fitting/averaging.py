"""The members' fits, made ready to average: with the same noise, and trained on all the data."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..data.trust import Trust
from .held_out import Candidate, ranked
from .members import member_fits
from .optimisers import Effort
from .plain import from_values, pilot, plain_fit
from .problem import Fit, Parameters, Problem
from .starts import QUIET, noise_levels, optional_noise, with_noise
from .training import BRISK, LARGE, THOROUGH, screened, trained, uses_cheap_likelihood
from .training_data import CHEAP_ROWS

EVIDENCE = 2.5  # nats that noise must gain at an order, or else the data is taken as exact
AVERAGED_ROWS = 3000  # in all the members together; past this, there is only one
REAL, FAINT = 0.5, 1e-3  # noise may only vary if it is past these shares of the errors and the data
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
        fits.insert(0, plain_fit(problem, trust, False, hints))
    levels = noise_levels(problem, plain)
    if plain in fits and len(levels) > 1 and levels.get(0, 0) > QUIET and not trust.rescaled:
        # The likelihood takes a step for noise on the values, as the many slopes all agree.
        alone = from_values(problem, trust).having(trust=trust)
        drowned = with_noise(problem, alone, {order: DROWNED for order in levels if order})
        fits += screened(problem, [replace(drowned, is_held=True)])
    return [Candidate(problem, fit, sampled=True) for fit in fits]


def finished(problem: Problem, tried: list[Candidate], most: int | None) -> list[Candidate]:
    """Those of `tried` that are worth averaging, or at `most` so many; the heaviest first."""
    kept, rows = ranked(tried)[:most], len(problem.model.data)
    kept = kept[: max(AVERAGED_ROWS // rows, 1) if problem.model.method.AVERAGES else 1]
    problem.progress.best = lambda: kept[0].fit
    leader = _with_needed_noise(problem, _on_all_data(kept[0], alone=len(kept) == 1))
    # Noise that is far below the held-out errors is only slack for the kernel.
    levels = noise_levels(problem, leader)
    is_real = any(level > max(REAL * kept[0].spread(o), FAINT) for o, level in levels.items())
    if is_real and (varying := _with_varying_noise(problem, leader)):
        return finished(problem, [Candidate(problem, fit, sampled=True) for fit in varying], most)
    fits = [leader]
    for each in (each for each in kept[1:] if levels.keys() <= set(each.structure.noisy)):
        # The average only matches the values, or all the data, if every member does.
        noisy = tuple(o for o in each.structure.noisy if o in levels or (o and levels))
        start = each.fit.having(noisy=noisy)
        if levels or all(start.structure != fit.structure for fit in fits):
            same = start.structure == each.structure
            fits.append(_on_all_data(each, alone=False) if same else _retrained(problem, start))
    known = {each.fit: each for each in tried if rows <= CHEAP_ROWS}
    return ranked([known.get(fit) or Candidate(problem, fit) for fit in fits])


def _on_all_data(candidate: Candidate, alone: bool) -> Fit:
    problem, fit = candidate.problem, candidate.fit
    if not (alone or uses_cheap_likelihood(problem, fit)):
        return fit
    is_plain = not (fit.structure.form.used or fit.structure.output_warp)
    effort = THOROUGH if is_plain else BRISK
    effort = effort if len(candidate.view.data) <= CHEAP_ROWS else LARGE
    slack = float(f"{NEGLIGIBLE * candidate.spread(0):.2g}")  # so that any units give the same bits
    return trained(problem, [fit], effort, cheap=False, nugget_noise=slack)


def _retrained(problem: Problem, start: Fit) -> Fit:
    return trained(
        problem, [start], BRISK if len(problem.data) <= CHEAP_ROWS else LARGE, cheap=False
    )


def _with_needed_noise(problem: Problem, fit: Fit) -> Fit:
    """`fit` without noise at each order where a likelihood-ratio test does not call for it."""
    optional = [o for o in optional_noise(problem, fit.structure.trust) if o in fit.structure.noisy]
    effort = BRISK if len(problem.data) <= CHEAP_ROWS else Effort(0, 0)
    for orders in [optional, *([o] for o in optional if len(optional) > 1)] if optional else []:
        if left := set(orders) & set(fit.structure.noisy):
            start = fit.having(noisy=tuple(o for o in fit.structure.noisy if o not in left))
            allowed = fit.loss + EVIDENCE * len(left)
            quieter = trained(problem, [start], effort, cheap=False, to_beat=allowed)
            fit = quieter if quieter.loss < allowed else fit
    return fit


def _with_varying_noise(problem: Problem, leader: Fit) -> list[Fit]:
    """Every member afresh, if noise that varies beats `leader` by the BIC; or none."""
    structure, trust = leader.structure, leader.structure.trust
    wide = problem.view(trust).likelihood.is_wide
    if structure.varying or wide or not problem.learns_noise:
        return []
    plain = pilot(problem, trust)
    flat = problem.values_for(problem.model.likelihood, drift=0)
    needed = (
        screened(problem, [leader])[0].loss
        - EVIDENCE
        - problem.data.dim * math.log(len(problem.data))
    )
    starts = [fit.having(varying=True).starting_at(flat) for fit in (plain, leader)]
    # A warp of the output may only have stood in for it, so the plain kernel has its chance too.
    if all(trained(problem, [start], BRISK, to_beat=needed).loss > needed for start in starts):
        return []
    return member_fits(problem, trained(problem, starts[:1]))

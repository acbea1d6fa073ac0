"""Widens the variances, which are too sure of hyperparameters that came from the same data."""

import torch
from scipy.special import stdtrit
from torch import Tensor

from ..operators.rows import Rows
from ..prior.prior import Prior
from ..validation import Z_95
from .score import Candidate

MAX_RIVALS = 4  # each costs a factorisation
MEDIAN_SQUARE = 0.455  # of a standard normal
MAX_FACTOR = 3  # with more parameters than that takes, priors hold them more than the data does


def variance_scale(best: Candidate, tried: list[Candidate]) -> float:
    """The factor on the variances of `best`: for its held-out errors, and for the choice itself."""
    rivals = {each.structure: each for each in tried if not each.trails_clearly(best)}
    rivals.pop(best.structure, None)
    closest = sorted(rivals.values(), key=lambda rival: -rival.advantage(best))[:MAX_RIVALS]
    return _from_held_out(best) + _disagreement(best, closest)


def _disagreement(best: Candidate, rivals: list[Candidate]) -> float:
    """The mean squared distance of the rivals' predictions from `best`'s, in its variances."""
    if not rivals:
        return 0.0
    rows = Rows(best.view.likelihood.probes)

    def predicted(candidate: Candidate) -> tuple[Tensor, Tensor]:
        def moments(prior: Prior) -> tuple[Tensor, Tensor]:
            process = view.likelihood.posterior(prior)
            mean, slope = prior.output.linearised(process.mean(rows))
            spread = slope * process.in_pieces(process.variance, rows).sqrt()
            return view.y_mean + view.y_std * mean, view.y_std * spread

        view = candidate.view
        return candidate.problem.using(candidate.fit, moments)

    mean, spread = predicted(best)
    # Medians, so that a rival that is wild in one corner does not widen every interval.
    typical = [((predicted(rival)[0] - mean) / spread).square().nanmedian() for rival in rivals]
    return float(torch.stack(typical).nan_to_num(0, 0).mean()) / MEDIAN_SQUARE


def _from_held_out(candidate: Candidate) -> float:
    """max(1, z̄²) × (1 + p/n) × N/(N − p) × (t/1.96)², for p hyperparameters, n points and N rows.

    z̄² is the mean squared standardised held-out error of the values or of the derivatives,
    whichever is larger. The other factors are those of a regression's prediction interval, with p
    estimated coefficients and an estimated variance. The errors are correlated and have long
    tails, so Student's t gets a third of the usual degrees of freedom. Where warps have nearly as
    many parameters as there are rows, their `overfit_factor` replaces the two middle factors. The
    highest fidelity has a z̄² of its own, and alone gives the degrees of freedom.
    """
    view, held_out, count = candidate.view, candidate.held_out, candidate.fit.free
    n, is_value = len(view.folds.unique()), view.data.orders == 0
    squares = held_out.errors.square() / held_out.variances
    wanted = candidate.problem.wanted[view.rows]
    kinds = [view.distinct & kind for kind in (is_value, ~is_value)]
    kinds += [kind & wanted for kind in kinds]
    means = [float(squares[kind].nanmean().nan_to_num(1, 1)) for kind in kinds]
    freedom = (len(view.folds[wanted].unique()) + 2) / 3
    spare = 1 - count / max(candidate.informing_rows, 1)
    estimation = min(1 + count / n, MAX_FACTOR) / max(spare, 1 / MAX_FACTOR)
    # However flattered the errors are, the true ones are no larger than the data's own spread.
    overfit_factor = min(
        candidate.overfit_factor, 1 / candidate.error if candidate.error > 0 else 1
    )
    estimation = max(estimation, overfit_factor**2)
    return max(1.0, *means) * estimation * float(stdtrit(freedom, 0.975) / Z_95) ** 2

"""A test on points that the hyperparameters have not seen.

With no more points than inputs, a member's many parameters can fit each held-out point too, so
that its errors there are ten times lower than anywhere else.
"""

import torch
from torch import Tensor

from ..data.dataset import find_rows
from .held_out import Candidate
from .optimisers import Effort
from .problem import Fit, Problem
from .training import LARGE, trained
from .training_data import has_few_points

UNSEEN = 5  # points
FINISHING = Effort(5, LARGE.per_row)  # with them, once they have served as a test


def may_overfit(problem: Problem, fit: Fit) -> bool:
    view = problem.view(fit.structure.trust)
    return bool(fit.structure.form.used) and view.likelihood.is_dense and has_few_points(view.data)


def unseen_points(problem: Problem, fit: Fit) -> Tensor:
    """A few that its training on a sample has left out, `(k, d)`; none unless it `may_overfit`."""
    view = problem.view(fit.structure.trust)
    if not may_overfit(problem, fit):
        return view.data.points[:0]
    whole, sample = (view.training(fit.structure, cheap).data.points for cheap in (False, True))
    unseen = whole[find_rows(whole, sample) < 0]
    return unseen[torch.linspace(0, len(unseen) - 1, min(UNSEEN, len(unseen))).long()]


def tested(problem: Problem, fit: Fit, unseen: Tensor, nugget_noise: float) -> Candidate:
    """Trained on all the data, and wide enough for its earlier errors at the `unseen` points."""
    view = problem.view(fit.structure.trust)
    fit = trained(problem, [fit], LARGE, cheap=False, without=unseen, nugget_noise=nugget_noise)
    rows = view.rows[(find_rows(view.data.points, unseen) >= 0)[view.data.point]]
    squares = Candidate(problem, fit).misses[0, rows].square()
    fit = trained(problem, [fit], FINISHING, cheap=False, nugget_noise=nugget_noise)
    member = Candidate(problem, fit)
    errors, standardised = member.misses[:, rows]
    excess = squares.nansum() / (errors / standardised).square().nansum()
    member.least_scale = float(excess.nan_to_num(0, 0))
    return member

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

UNSEEN = 5  # points
FINISHING = Effort(5, LARGE.per_row)  # with them, once they have served as a test


def unseen_points(problem: Problem, fit: Fit) -> Tensor:
    """A few that its training on a sample has left out, `(k, d)`; none unless it may overfit so."""
    view = problem.view(fit.structure.trust)
    n, d = view.data.points.shape
    if not (n <= d and fit.structure.form.used and view.likelihood.is_dense):
        return view.data.points[:0]
    whole, sample = (view.training(fit.structure, cheap).data.points for cheap in (False, True))
    unseen = whole[find_rows(whole, sample) < 0]
    return unseen[torch.linspace(0, len(unseen) - 1, min(UNSEEN, len(unseen))).long()]


def tested(problem: Problem, fit: Fit, unseen: Tensor, nugget_noise: float) -> Candidate:
    """Trained on all the data, with its errors at the `unseen` points from before it saw them."""
    view = problem.view(fit.structure.trust)
    fit = trained(problem, [fit], LARGE, cheap=False, without=unseen, nugget_noise=nugget_noise)
    rows = view.rows[(find_rows(view.data.points, unseen) >= 0)[view.data.point]]
    errors = torch.full_like(problem.data.values, torch.nan)
    errors[rows] = Candidate(problem, fit).misses[0, rows]
    fit = trained(problem, [fit], FINISHING, cheap=False, nugget_noise=nugget_noise)
    return Candidate(problem, fit, unseen_errors=errors)

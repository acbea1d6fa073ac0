"""The stage that decides which data to trust, with quick fits of the plain kernel."""

import math
import warnings
from collections.abc import Sequence

from ..data.trust import Trust
from ..models.base import DerivativeModel
from ..prior.description import row_of
from .averaging import fitted_members, without_derivatives
from .design import is_grid
from .held_out import Candidate, ranked
from .plain import pilot
from .problem import Parameters, Problem, opened
from .report import DistrustWarning
from .runs import with_suspect_extreme, with_suspect_runs
from .sources import confirmed, is_negated, suspect_sources
from .starts import QUIET, noise_levels

# To be believed, a fault must lower the log of the held-out error by a margin, and by some nats
# over all the points.
MARGIN, NATS = 0.1, 4.0
HARMLESS = 1e-4  # of the data's size; a fault that costs less is not worth an accusation
DROWNING = 0.5  # noise of this share of their size leaves derivatives almost no say
ODD_MARGIN = 1.0  # leaving out the hardest points of any function helps the others somewhat
WRONG_SIGN = (
    "The sign of the derivatives seems to be wrong: negated, they predict the values far better. "
    "Forces are minus the gradient. If the sign is right, pass check_sign=False."
)


def check_jacobians(guide: DerivativeModel) -> None:
    """Raise or warn about what seems wrong with one sum of a field's outputs.

    One sum is too little evidence to leave any of the field's data out.
    """
    with opened(guide) as problem:
        trust = _diagnosis(problem, check_sign=True)
    if is_negated(trust):
        raise ValueError(WRONG_SIGN)
    if rows := sorted({row_of(each, guide.train_X) for each in trust.outliers} - {-1}):
        message = f"The results of the runs {rows} seem to contradict each other. They are kept; "
        warnings.warn(message + "if those runs failed, set them to NaN.", DistrustWarning, 3)
    if sources := ", ".join(map(str, [*trust.ignored, *dict(trust.rescaled)])):
        message = f"The derivatives of {sources} seem to disagree with the fields. They are kept; "
        warnings.warn(
            message + "check their scale, and the order of their axes.", DistrustWarning, 3
        )


def on_trusted_data(
    problem: Problem, check_sign: bool, hints: Sequence[Parameters] = ()
) -> list[Candidate]:
    """The `fitted_members` of all the data, or of less if that is clearly better."""
    trust, members = _diagnosis(problem, check_sign), fitted_members(problem, Trust(), hints)
    if trust:  # the plain kernel may only have lacked a form that another member has
        doubting = fitted_members(problem, trust, hints)
        members = doubting if _is_clearly_better(ranked(doubting), ranked(members)) else members
    return members + without_derivatives(problem, members)


def _diagnosis(problem: Problem, check_sign: bool) -> Trust:
    """What seems to be wrong with the data, if anything."""
    view = problem.view(Trust())
    if view.mostly_equations or problem.given.pooled is not None:
        return Trust()
    if not (problem.learns_noise or check_sign):
        return Trust()
    # The span solver needs every row.
    doubts_runs = problem.doubts_runs and problem.learns_noise and not view.likelihood.is_wide
    trust = Trust()
    if doubts_runs:
        trust = with_suspect_runs(problem, trust) or with_suspect_extreme(problem, trust)
    if not (view.data.max_order and view.informative[view.data.orders == 0].any()):
        return trust

    def allowed(trust: Trust) -> bool:
        return check_sign if is_negated(trust) else problem.learns_noise

    best = first = _piloted(problem, trust)
    on_grid = is_grid(problem.model.scaling.unit_points(problem.data.points))
    for trust in dict.fromkeys(suspect_sources(first, may_ignore=not on_grid)):
        if trust != first.structure.trust and allowed(trust):
            rival = _piloted(problem, trust)
            if (clear := confirmed(rival)) != rival.structure.trust:
                rival = _piloted(problem, clear) if clear != first.structure.trust else first
            best = rival if allowed(clear) and _is_clearly_better([rival], [best]) else best
    levels = noise_levels(problem, best.fit)
    # Such derivatives may be all that shows of a wave between the nodes.
    problem.hides_wave = (
        on_grid and levels.pop(0, 0) < QUIET and max(levels.values(), default=0) > DROWNING
    )
    return best.structure.trust


def _is_clearly_better(doubting: list[Candidate], trusting: list[Candidate]) -> bool:
    """Whether the best of the first is, on the rows that both take as they are; odd runs too."""
    problem, data = doubting[0].problem, doubting[0].problem.data
    one, other = doubting[0].structure.trust, trusting[0].structure.trust
    rows = one.kept(data) & other.kept(data) & (one.factors(data) == other.factors(data))
    points, least = len(problem.folds[rows].unique()), HARMLESS * doubting[0].view.size
    errors = [min(c.typical_error(rows, least) for c in each) for each in (doubting, trusting)]
    margin = ODD_MARGIN if len(one.odd) > len(other.odd) else MARGIN
    return points > 2 and errors[0] < math.exp(-margin - NATS / points) * errors[1]


def _piloted(problem: Problem, trust: Trust) -> Candidate:
    return Candidate(problem, pilot(problem, trust), sampled=True)

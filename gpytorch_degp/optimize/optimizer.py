"""The search as `ask` and `tell`."""

import os
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..arguments.arrays import ArrayLike
from ..models import DerivativeGP
from ..runs.asking import AskAndTell
from ..runs.evaluations import as_array
from .arguments import evaluations_of, positive
from .box import FIRST_STEP, box_of
from .exploring import FIRST_DESIGN, furthest, global_model, is_beside, most_promising, thinned
from .files import read_optimizer, write_optimizer
from .history import History
from .local import Descent, Step, is_promising
from .result import Result, is_as_good_as_any, result_of
from .search import Pending, Search, Tolerances

# Of the spread of the better half of the values. With less to gain, a descent knows its depth.
SETTLED = 1e-3
EXPLORING_LEAD = 2.0  # over a step's gain, since further steps would follow that one
FADING = 0.25  # of the credit in a step's gain, with each further run that finds nothing better


class Optimizer(AskAndTell):
    """Minimises a function that runs elsewhere: `ask` for points, and `tell` their results.

    A descent in a trust region leads to the nearest minimum. A global search also explores, by
    expected improvement on a `DerivativeGP`, and descends from any better point that it finds.

    Args:
        bounds: SciPy's `Bounds`, or a (lower, upper) pair for each input; `None` is no limit.
        x0: Where to start, `(d,)`. By default, the best earlier data, or else the box's middle.
        search: `"local"` only descends, as does any search without finite bounds on all inputs.
        equalities: The numbers of the constraints that are c = 0. The others are c ≥ 0.
        max_evaluations: If it is known, a global search gives the last ones to the descent.
        tol: A descent ends once the objective has less than this left to gain.
        gtol: It also ends once no slope of the Lagrangian is over this. By default, that must be
            under 1e-5, and under 1e-5 of the steepest that each input has been; and it goes on for
            three more digits while they come quickly.
        constraint_tol: By how much a constraint may be missed; by default about 1e-6.
        x_scale: A change that matters in each input, `(d,)` or one number. The first step is about
            that long. By default it is a quarter of the input's range, or else 1.
        max_step: The greatest length of a descent's step, in the inputs' own units.
        seed: For the random choices. The global random state is neither used nor changed.

    Attributes:
        history: Every evaluation that was told.
    """

    history: History

    def __init__(
        self,
        bounds: Any = None,
        x0: ArrayLike = None,
        *,
        search: Literal["global", "local"] = "global",
        equalities: ArrayLike = (),
        max_evaluations: int | None = None,
        tol: float | None = None,
        gtol: float | None = None,
        constraint_tol: float | None = None,
        x_scale: ArrayLike = None,
        max_step: float | None = None,
        seed: int = 0,
    ) -> None:
        if search not in ("global", "local"):
            raise ValueError(f'search is {search!r}; expected "global" or "local".')
        self._box, explorable = box_of(bounds, x0, x_scale)
        self._x0 = None if x0 is None else self._box.clipped(as_array(x0, "x0").ravel()).tolist()
        self._explores = search == "global" and explorable
        self._equalities = np.ravel(equalities).astype(int).tolist()
        self._budget, self._seed = max_evaluations and int(max_evaluations), int(seed)
        self._tolerances = Tolerances(*positive(tol=tol, gtol=gtol, max_step=max_step))
        self.history = History.empty(self._box.width, *positive(constraint_tol=constraint_tol))
        self._pending: list[Pending] = []
        self._search: Search | None = None
        self._ends: dict[int, str] = {}  # the outcome at each run where a descent has ended
        self._retried: list[int] = []  # the runs that one had left behind, and came back to
        self._last = "start"  # the kind of the last result
        self._model: DerivativeGP | None = None
        self._queue: list[tuple[NDArray, float]] = []  # its other proposals, with their promise
        self._exhausted = False  # whether the model last saw no promise in any new place
        self._modelled = 0  # how many evaluations there were when the model was fitted

    @property
    def converged(self) -> bool:
        """Whether a local search has ended; `result` says if that was at a minimum.

        A global search can always go on.
        """
        return self._has_ended and not self._explores

    def tell(
        self,
        X: ArrayLike,
        y: ArrayLike,
        grad: ArrayLike = None,
        constraints: ArrayLike = None,
        jacobian: ArrayLike = None,
    ) -> None:
        """Add results, at points that were asked for or at any others, in any order.

        Args:
            X: `(n, d)`, or one point, `(d,)`; then the others have no n either.
            y: The objective, `(n,)`. NaN marks a failed run, which needs no other results.
            grad: Its gradient, `(n, d)`.
            constraints: Their values, `(n, m)`.
            jacobian: Their gradients, `(n, m, d)`.
        """
        before = len(self.history)
        self.history = evaluations_of(
            self.history, self._equalities, X, y, grad, constraints, jacobian
        )
        for new in range(before, len(self.history)):
            asked, search = self._answered(self.history.X[new], self._box.width), self._search
            if search and asked and asked.centre is not None:
                free = self._free_history, self._box.without_fixed
                found = search.update(*free, asked.centre, new, asked.gain)
                self.history = replace(self.history, **found)
                self._last = (
                    "step" if search.descent.centre == new or search.is_measuring else "misstep"
                )
            elif self._is_new_centre(new):
                self._last = "find" if asked and new else "start"
            else:
                self._last = "miss"

    def result(self) -> Result:
        """The best point so far, as `minimize` gives it."""
        now = {self._search.descent.centre: self._search.ending} if self._search else {}
        return result_of(self.history, self._box, now | self._ends, self._tolerances.gtol)

    def save(self, path: str | os.PathLike) -> None:
        """Write the whole state, pending points included, to a file that holds no code."""
        write_optimizer(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """The optimizer that was saved. It proposes what that one would have."""
        optimizer = cls.__new__(cls)
        vars(optimizer).update(read_optimizer(path))
        return optimizer

    @property
    def _free_history(self) -> History:
        return self.history.inputs(self._box.free)

    @property
    def _has_ended(self) -> bool:
        return bool(self._search and self._search.outcome)

    @property
    def _credit(self) -> float:
        """In what the descent promises. On ripples, it would go on promising much for ever."""
        since = max(self.history.best or 0, len(self._box.free) + 2)  # the first runs are no misses
        return FADING ** max(len(self.history) - since - 2, 0)

    def _move_last(self, x: NDArray) -> None:
        """For a caller that could not run the last point that it asked for, but one near it."""
        if self._pending[-1].point == self._x0:
            self._x0 = x.tolist()
        self._pending[-1].point = x.tolist()

    def _is_new_centre(self, new: int) -> bool:
        """Moves the descent to a better point. Within its region, it keeps what it has learnt."""
        history, search = self._free_history, self._search
        if search and not search.outcome and search.descent.holds(history, new):
            return not search.is_measuring and search.descent.takes(history, new)
        if promising := is_promising(history, new):
            self._start_at(new)
        return promising

    def _start_at(self, centre: int) -> None:
        self._queue = []
        box = self._box.without_fixed
        self._search = Search(Descent.starting(self._free_history, box, centre, not self._explores))
        self._pending = [Pending(each.point) for each in self._pending]

    def _proposal(self) -> Pending | None:
        box, taken = self._box, np.vstack([self.history.X, self.pending])
        if self._x0 and not (taken == self._x0).all(-1).any():
            return Pending(self._x0)
        if not len(taken):
            return Pending(box.middle.tolist())
        rng, step = np.random.default_rng([self._seed, len(taken)]), self._step()
        if self._explores and self._has_turn_to_explore(self.history, step):
            point, promise = self._explored(box.scaled(self.history), box.unit(taken), rng)
            if step is None or promise > EXPLORING_LEAD * self._credit * step.gain:
                return Pending(box.point(point).tolist())
        if step and self._search:
            return Pending(box.filled(step.point).tolist(), self._search.descent.centre, step.gain)
        if self._has_ended or not box.free.any():
            return None
        return Pending(box.filled(self._probe(taken[:, box.free], rng)).tolist())

    def _step(self) -> Step | None:
        """The descent's next step, unless it has ended or is waiting for its last."""
        search, box, history = self._search, self._box, self.history
        if not search or search.outcome or any(each.centre is not None for each in self._pending):
            return None
        if step := search.step(self._free_history, box.without_fixed, self._tolerances):
            return step
        self._ends[search.descent.centre] = search.outcome
        best = history.best
        if best is None or best in self._retried or not history.feasible[best]:
            return None
        if any(is_as_good_as_any(history, box, run) for run in self._ends):
            return None
        self._retried.append(best)
        self._start_at(best)  # it ended above a point that it had left behind
        return self._step()

    def _has_turn_to_explore(self, history: History, step: Step | None) -> bool:
        """Each search goes on while it pays. The last evaluations are the descent's."""
        if step is None:
            return True
        left = (self._budget or np.inf) - len(history) - len(self._pending)
        if step.gain == np.inf:  # it is measuring the noise
            return False
        if left <= self._box.free.sum() + 2 or not history.feasible[history.best]:
            return False
        better_half = np.sort(history.y[history.usable])[: len(history) // 2 + 1]
        if step.gain < SETTLED * np.ptp(better_half):
            return self._last != "miss"
        return self._last in ("find", "misstep")

    def _explored(
        self, history: History, taken: NDArray, rng: np.random.Generator
    ) -> tuple[NDArray, float]:
        """A point, and its expected improvement."""
        if len(thinned(history)) < min(history.X.shape[1] + 2, FIRST_DESIGN):
            return furthest(taken, rng), np.inf
        if self._exhausted:  # one more point is unlikely to change the model's mind
            self._exhausted = False
            return furthest(taken, rng), 0
        while self._queue:
            point, promise = self._queue.pop(0)
            if not is_beside(point, taken):
                return point, promise
        if self._model is None or self._modelled < len(history):
            self._model, self._modelled = global_model(history, self._model), len(history)
        pending = self._box.unit(self.pending)
        (point, promise), *self._queue = most_promising(self._model, history, pending, rng)
        known = np.vstack([history.X[history.best], pending, history.X[history.failed]])
        self._exhausted = is_beside(point, known)
        return (furthest(taken, rng), 0) if self._exhausted else (point, promise)

    def _probe(self, taken: NDArray, rng: np.random.Generator) -> NDArray:
        """For a batch: a step's length in a random direction, which tells the curvature there."""
        box = self._box.without_fixed
        centre, scale, length = taken[0], box.width, FIRST_STEP
        if descent := self._search and self._search.descent:
            centre, scale = taken[descent.centre], descent.scale
            last = descent.distance(taken[-1], centre)
            length = min(descent.radius, last or np.inf)
        direction = rng.normal(size=len(centre))
        step = length * scale * direction / np.linalg.norm(direction)
        return centre + np.where(box.clipped(centre + step) == centre + step, step, -step)

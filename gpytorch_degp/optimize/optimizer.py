"""The search as `ask` and `tell`."""

import os
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..arguments.arrays import ArrayLike
from ..models import MultiOutputGP
from .arguments import as_array, evaluations_of
from .box import box_of
from .exploring import FIRST_DESIGN, furthest, global_model, is_beside, most_promising, thinned
from .files import read_optimizer, write_optimizer
from .history import History
from .local import FIRST_RADIUS, Descent, Pending, Step, is_promising
from .result import Result, result_of

# Of the spread of the better half of the values. With less to gain, a descent knows its depth.
SETTLED = 1e-3
EXPLORING_LEAD = 2.0  # over a step's gain, since further steps would follow that one
MATCHING = 1e-3  # of the range; a pending point that was rounded for a simulator is still that one


class Optimizer:
    """Minimises a function that runs elsewhere: `ask` for points, and `tell` their results.

    A descent in a trust region leads to the nearest minimum. A global search also explores, by
    expected improvement on a `DerivativeGP`, and descends from any better point that it finds.

    Args:
        bounds: SciPy's `Bounds`, or a (lower, upper) pair for each input; `None` is no limit.
        x0: Where to start, `(d,)`. By default, the best earlier data, or else the box's middle.
        search: `"local"` only descends, as does any search without finite bounds on all inputs.
        equalities: The numbers of the constraints that are c = 0. The others are c ≥ 0.
        max_evaluations: If it is known, a global search gives the last ones to the descent.
        seed: For the random choices. The global random state is neither used nor changed.

    Attributes:
        history: Every evaluation that was told.
    """

    def __init__(
        self,
        bounds: Any = None,
        x0: ArrayLike = None,
        *,
        search: Literal["global", "local"] = "global",
        equalities: ArrayLike = (),
        max_evaluations: int | None = None,
        seed: int = 0,
    ) -> None:
        if search not in ("global", "local"):
            raise ValueError(f'search is {search!r}; expected "global" or "local".')
        self._box = box_of(bounds, x0)
        self._x0 = None if x0 is None else self._box.clipped(as_array(x0, "x0").ravel()).tolist()
        self._explores = search == "global" and self._box.is_finite
        self._equalities = np.ravel(equalities).astype(int).tolist()
        self._budget, self._seed = max_evaluations and int(max_evaluations), int(seed)
        self.history = History.empty(self._box.ranges)
        self._pending: list[Pending] = []
        self._descent: Descent | None = None
        self._finished = False  # whether the descent has converged
        self._ended: list[int] = []  # the points at which descents have ended
        self._last = "start"  # the kind of the last result
        self._model: MultiOutputGP | None = None
        self._exhausted = False  # whether the model last saw no promise in any new place
        self._modelled = 0  # how many evaluations there were when the model was fitted

    @property
    def pending(self) -> NDArray:
        """The points that were asked for and not yet told, `(p, d)`."""
        return np.array([p.point for p in self._pending]).reshape(-1, len(self._box.lower))

    @property
    def converged(self) -> bool:
        """Whether a local search has nothing left to gain. A global one can always go on."""
        return self._finished and not self._explores

    def ask(self, q: int = 1) -> NDArray:
        """q points to evaluate, `(q, d)`, which are pending until they are told.

        If a local search finds that it has `converged`, there are none.
        """
        if not isinstance(q, int | np.integer) or q < 1:
            raise ValueError(f"q is {q!r}; expected 1 or more.")
        before = len(self._pending)
        while len(self._pending) < before + q and (proposal := self._proposal()):
            self._pending.append(proposal)
        return self.pending[before:]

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
        scaled = self._box.scaled(self.history)
        for new in range(before, len(scaled)):
            asked = self._answered(self.history.X[new])
            if self._descent and asked and asked.centre is not None:
                self._descent.update(scaled, asked.centre, new, asked.gain)
                self._last = "step" if self._descent.centre == new else "misstep"
            elif self._is_new_centre(scaled, new):
                self._finished, self._last = False, "find" if asked and new else "start"
            else:
                self._last = "miss"

    def result(self) -> Result:
        """The best point so far, as `minimize` gives it."""
        return result_of(self.history, self._box, self.converged, self._explores)

    def save(self, path: str | os.PathLike) -> None:
        """Write the whole state, pending points included, to a file that holds no code."""
        write_optimizer(self, path)

    @classmethod
    def load(cls, path: str | os.PathLike) -> Self:
        """The optimizer that was saved. It proposes what that one would have."""
        optimizer = cls.__new__(cls)
        vars(optimizer).update(read_optimizer(path))
        return optimizer

    def _answered(self, x: NDArray) -> Pending | None:
        gaps = (np.abs(self.pending - x) / self._box.width).max(-1)
        return self._pending.pop(int(gaps.argmin())) if (gaps < MATCHING).any() else None

    def _is_new_centre(self, history: History, new: int) -> bool:
        """Moves the descent to a better point. Within its region, it keeps what it has learnt."""
        if self._descent and not self._finished and self._descent.holds(history, new):
            return self._descent.takes(history, new)
        if promising := is_promising(history, new):
            self._start_at(history, new)
        return promising

    def _start_at(self, history: History, centre: int) -> None:
        self._descent, self._finished = Descent.starting(history, centre), False
        self._pending = [Pending(each.point) for each in self._pending]

    def _proposal(self) -> Pending | None:
        box, history = self._box, self._box.scaled(self.history)
        taken = np.vstack([self.history.X, self.pending])
        if self._x0 and not (taken == self._x0).all(-1).any():
            return Pending(self._x0)
        if not len(taken):
            return Pending(box.middle.tolist())
        rng, taken = np.random.default_rng([self._seed, len(taken)]), box.unit(taken)
        step = self._step(history, taken)
        if self._explores and self._has_turn_to_explore(history, step):
            point, promise = self._explored(history, taken, rng)
            if step is None or promise > EXPLORING_LEAD * step.gain:
                return Pending(box.point(point).tolist())
        if step and self._descent:
            return Pending(box.point(step.point).tolist(), self._descent.centre, step.gain)
        return None if self._finished else Pending(box.point(self._probe(taken, rng)).tolist())

    def _step(self, history: History, taken: NDArray) -> Step | None:
        """The descent's next step, unless it has converged or is waiting for its last."""
        waiting = any(each.centre is not None for each in self._pending)
        if self._finished or waiting or not self._descent:
            return None
        step, box = self._descent.step(history, *self._box.limits), self._box
        self._finished = not step or (taken == box.unit(box.point(step.point))).all(-1).any()
        if step and self._explores:  # where f is 0, rounding alone would never end it
            self._finished |= step.gain < np.finfo(float).eps * np.ptp(history.y[~history.failed])
        if self._finished and (best := history.best) is not None and best not in self._ended:
            self._ended += [self._descent.centre, best]
            if np.linalg.norm(history.X[best] - history.X[self._descent.centre]) > MATCHING:
                self._start_at(history, best)
                return self._step(history, taken)  # it ended above a point that it had left behind
        return None if self._finished else step

    def _has_turn_to_explore(self, history: History, step: Step | None) -> bool:
        """Each search goes on while it pays. The last evaluations are the descent's."""
        if step is None:
            return True
        left = (self._budget or np.inf) - len(history) - len(self._pending)
        if left <= history.X.shape[1] + 2 or not history.feasible[history.best]:
            return False
        better_half = np.sort(history.y[~history.failed])[: len(history) // 2 + 1]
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
        if self._model is None or self._modelled < len(history):
            self._model, self._modelled = global_model(history, self._model), len(history)
        pending = self._box.unit(self.pending)
        point, promise = most_promising(self._model, history, pending, rng)
        known = np.vstack([history.X[history.best], pending, history.X[history.failed]])
        self._exhausted = is_beside(point, known)
        return (furthest(taken, rng), 0) if self._exhausted else (point, promise)

    def _probe(self, taken: NDArray, rng: np.random.Generator) -> NDArray:
        """For a batch: a step's length in a random direction, which tells the curvature there."""
        centre, length = taken[0], FIRST_RADIUS
        if self._descent:
            centre = taken[self._descent.centre]
            length = min(self._descent.radius, float(np.linalg.norm(taken[-1] - centre)) or np.inf)
        direction, (lower, upper) = rng.normal(size=len(centre)), self._box.limits
        step = length * direction / np.linalg.norm(direction)
        outside = (centre + step < lower) | (centre + step > upper)
        return centre + np.where(outside, -step, step)

"""Every evaluation so far."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ..runs.evaluations import Evaluations

# A constraint may be missed by this much in its own units, as under SLSQP. That is kept within
# these shares of its change over the inputs' ranges: less is rounding, and more is a real miss.
FEASIBLE, FEASIBLE_SHARES = 1e-6, (1e-12, 1e-6)
CLEAR = 4.0  # standard deviations; a difference within them may be noise
EPSILON = np.finfo(float).eps


@dataclass(frozen=True, eq=False, repr=False)
class History(Evaluations):
    """n evaluations of the objective and m constraints, in the order they were made.

    Attributes:
        X: The points, `(n, d)`.
        values: The objective and then the constraints, `(n, 1 + m)`. A failed run has NaN.
        slopes: Their gradients, `(n, 1 + m, d)`.
        equal: Whether each constraint is c = 0, and not c ≥ 0, `(m,)`.
        width: The scale of each input, `(d,)`.
        doubted: The numbers of the runs that runs right beside them contradict.
        noise: The standard deviation of `values`, `(1 + m,)`, or 0 until it has been measured.
        slope_noise: The same of the gradients' length, in units of `width`, as last measured.
        constraint_tol: By how much a constraint may be missed, if that was given.
    """

    equal: NDArray
    width: NDArray
    doubted: tuple[int, ...] = ()
    noise: NDArray | float = 0.0
    slope_noise: NDArray | float = 0.0
    constraint_tol: float | None = None

    @staticmethod
    def empty(width: NDArray, constraint_tol: float | None) -> History:
        X, equal = np.empty((0, len(width))), np.empty(0, bool)
        return History(X, np.empty((0, 1)), X[:, None], equal, width, constraint_tol=constraint_tol)

    @cached_property
    def failed(self) -> NDArray:
        """Whether each run gave a NaN or an infinity, `(n,)`."""
        return ~(np.isfinite(self.values).all(-1) & np.isfinite(self.slopes).all((-2, -1)))

    @cached_property
    def usable(self) -> NDArray:
        """Whether each has neither failed nor been doubted, `(n,)`."""
        return ~self.failed & ~np.isin(np.arange(len(self)), self.doubted)

    @cached_property
    def on_the_way(self) -> NDArray:
        """Whether each is usable and no higher than the first, `(n,)`.

        Only those say how steep f is, as an overshoot can be absurdly steep.
        """
        return self.usable & (self.y <= self.y[self.usable.argmax()])

    @property
    def is_noisy(self) -> bool:
        """Whether noise has been measured on any gradient."""
        return bool(np.any(self.slope_noise))

    @property
    def violation(self) -> NDArray:
        """The most by which each point misses a constraint, `(n,)`."""
        return self.shortfalls(self.values[:, 1:]).max(-1, initial=0)

    @cached_property
    def feasible(self) -> NDArray:
        """Whether each point meets all the constraints within their `tolerances`, `(n,)`."""
        return np.all(self.shortfalls(self.values[:, 1:]) <= self.tolerances, axis=-1)

    @cached_property
    def tolerances(self) -> NDArray:
        """For each constraint at each point, `(n, m)`. They are never under its noise."""
        changes = np.abs(self.slopes[:, 1:] * self.width).max(-1, initial=0)
        usual = np.clip(FEASIBLE, *(share * changes for share in FEASIBLE_SHARES))
        wanted = usual if self.constraint_tol is None else self.constraint_tol
        return np.maximum(wanted, CLEAR * self.errors[:, 1:])

    @cached_property
    def errors(self) -> NDArray:
        """`noise` and the rounding of `values`, `(n, 1 + m)`."""
        moved = (np.abs(self.slopes) * np.abs(EPSILON * self.X[:, None])).sum(-1)
        return self.noise + EPSILON * np.abs(self.values) + moved

    @cached_property
    def best(self) -> int | None:
        """The number of the lowest feasible point, or else of the least infeasible one."""
        if not self.usable.any():
            return None
        excess = np.where(self.feasible, 0, self.violation)
        return int(np.lexsort([self.y, excess, ~self.usable])[0])

    def shortfalls(self, constraints: NDArray) -> NDArray:
        """By how much each of `constraints`, `(..., m)`, is missed."""
        return np.where(self.equal, np.abs(constraints), np.maximum(-constraints, 0))

    def rows(self, index: NDArray) -> History:
        """Just those, which must be `usable`."""
        parts = {name: getattr(self, name)[index] for name in ("X", "values", "slopes")}
        return replace(self, doubted=(), **parts)

    def inputs(self, mask: NDArray) -> History:
        """As if there were no other inputs."""
        parts = {name: getattr(self, name)[..., mask] for name in ("X", "slopes", "width")}
        return replace(self, **parts)

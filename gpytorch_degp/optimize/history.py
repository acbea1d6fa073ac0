"""Every evaluation so far."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

# A constraint may be missed by this much in its own units, as under SLSQP. That is kept within
# these shares of its change over the inputs' ranges: less is rounding, and more is a real miss.
FEASIBLE, FEASIBLE_SHARES = 1e-6, (1e-12, 1e-6)


@dataclass(frozen=True, eq=False)
class History:
    """n evaluations of the objective and m constraints, in the order they were made.

    Attributes:
        X: The points, `(n, d)`.
        values: The objective and then the constraints, `(n, 1 + m)`. A failed run has NaN.
        slopes: Their gradients, `(n, 1 + m, d)`.
        equal: Whether each constraint is c = 0, and not c ≥ 0, `(m,)`.
        width: The range of each input, `(d,)`.
    """

    X: NDArray
    values: NDArray
    slopes: NDArray
    equal: NDArray
    width: NDArray

    @staticmethod
    def empty(width: NDArray) -> "History":
        X = np.empty((0, len(width)))
        return History(X, np.empty((0, 1)), X[:, None], np.empty(0, bool), width)

    def __len__(self) -> int:
        return len(self.X)

    def __repr__(self) -> str:
        return f"History({len(self)} evaluations, {self.failed.sum()} failed)"

    @property
    def y(self) -> NDArray:
        """The objective, `(n,)`."""
        return self.values[:, 0]

    @property
    def grad(self) -> NDArray:
        """Its gradient, `(n, d)`."""
        return self.slopes[:, 0]

    @property
    def failed(self) -> NDArray:
        """Whether each run gave a NaN or an infinity, `(n,)`."""
        return ~(np.isfinite(self.values).all(-1) & np.isfinite(self.slopes).all((-2, -1)))

    @property
    def violation(self) -> NDArray:
        """The most by which each point misses a constraint, `(n,)`."""
        return self.shortfalls(self.values[:, 1:]).max(-1, initial=0)

    @property
    def feasible(self) -> NDArray:
        """Whether each point meets all the constraints within their tolerance, `(n,)`."""
        changes = np.linalg.norm(self.slopes[:, 1:] * self.width, axis=-1)
        tolerance = np.clip(FEASIBLE, *(share * changes for share in FEASIBLE_SHARES))
        return (self.shortfalls(self.values[:, 1:]) <= tolerance).all(-1)

    @property
    def best(self) -> int | None:
        """The number of the lowest feasible point, or else of the least infeasible one."""
        if self.failed.all():
            return None
        excess = np.where(self.feasible, 0, self.violation)
        return int(np.lexsort([self.y, excess, self.failed])[0])

    def shortfalls(self, constraints: NDArray) -> NDArray:
        """By how much each of `constraints`, `(..., m)`, is missed."""
        return np.where(self.equal, np.abs(constraints), np.maximum(-constraints, 0))

    def rows(self, index: NDArray) -> "History":
        return replace(self, X=self.X[index], values=self.values[index], slopes=self.slopes[index])

"""Every evaluation so far."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

FEASIBLE = 1e-6  # the violation that is tolerated, in a constraint's own units, as SLSQP's default


@dataclass(frozen=True, eq=False)
class History:
    """n evaluations of the objective and m constraints, in the order they were made.

    Attributes:
        X: The points, `(n, d)`.
        values: The objective and then the constraints, `(n, 1 + m)`. A failed run has NaN.
        slopes: Their gradients, `(n, 1 + m, d)`.
        equal: Whether each constraint is c = 0, and not c ≥ 0, `(m,)`.
    """

    X: NDArray
    values: NDArray
    slopes: NDArray
    equal: NDArray

    @staticmethod
    def empty(d: int) -> "History":
        return History(np.empty((0, d)), np.empty((0, 1)), np.empty((0, 1, d)), np.empty(0, bool))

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
    def best(self) -> int | None:
        """The number of the lowest feasible point, or else of the least infeasible one."""
        if self.failed.all():
            return None
        excess = np.where(self.violation > FEASIBLE, self.violation, 0)
        return int(np.lexsort([self.y, excess, self.failed])[0])

    def shortfalls(self, constraints: NDArray) -> NDArray:
        """By how much each of `constraints`, `(..., m)`, is missed."""
        return np.where(self.equal, np.abs(constraints), np.maximum(-constraints, 0))

    def rows(self, index: NDArray) -> "History":
        return History(self.X[index], self.values[index], self.slopes[index], self.equal)

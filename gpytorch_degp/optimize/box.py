"""The bounds, and the scaled coordinates that the search works in."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds

from ..arguments.arrays import ArrayLike
from .arguments import as_array
from .history import History


@dataclass(frozen=True, eq=False)
class Box:
    """Scaled coordinates are (x − origin)/width, for the inputs that are not fixed. All `(d,)`."""

    lower: NDArray
    upper: NDArray
    origin: NDArray
    width: NDArray

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite([self.lower, self.upper]).all())

    @property
    def ranges(self) -> NDArray:
        """`width`, with zero for the fixed inputs."""
        return self.width * self._free

    @property
    def middle(self) -> NDArray:
        return self.clipped(self.origin + self.width / 2)

    @property
    def limits(self) -> tuple[NDArray, NDArray]:
        """The bounds in scaled coordinates."""
        return self.unit(self.lower), self.unit(self.upper)

    def clipped(self, x: NDArray) -> NDArray:
        return np.clip(x, self.lower, self.upper)

    def unit(self, X: NDArray) -> NDArray:
        """Points in scaled coordinates."""
        return ((X - self.origin) / self.width)[..., self._free]

    def point(self, unit: NDArray) -> NDArray:
        """The inverse of `unit`, for one point."""
        x = self.origin.copy()
        x[self._free] += self.width[self._free] * unit
        return self.clipped(x)

    def scaled(self, history: History) -> History:
        slopes = (history.slopes * self.width)[..., self._free]
        return replace(
            history, X=self.unit(history.X), slopes=slopes, width=np.ones(self._free.sum())
        )

    @property
    def _free(self) -> NDArray:
        return self.lower < self.upper


def box_of(bounds: Any, x0: ArrayLike) -> Box:
    """From SciPy's `Bounds` or pairs. With no range, a first step is as long as x0, or 1."""
    start = None if x0 is None else as_array(x0, "x0").ravel()
    if start is not None and not np.isfinite(start).all():
        raise ValueError("x0 holds NaN or infinity; expected a finite point.")
    if bounds is None and start is None:
        raise ValueError("Expected bounds or x0, to give the number of inputs.")
    limits = np.array([[np.nan, np.nan]]) if bounds is None else _pairs(bounds)
    d = len(limits) if start is None else len(start)
    if limits.shape not in ((d, 2), (1, 2)):
        raise ValueError(f"bounds has shape {limits.shape}; expected {d} pairs (lower, upper).")
    limits = np.where(np.isnan(limits), [-np.inf, np.inf], limits)
    lower, upper = np.broadcast_to(limits, (d, 2)).T.copy()
    if (lower > upper).any() or (lower == upper).all():
        raise ValueError("bounds must have lower ≤ upper, and leave some input free.")
    centre = np.clip(np.zeros(d) if start is None else start, lower, upper)
    ranged = np.isfinite(upper - lower) & (lower < upper)
    width = np.where(ranged, upper - lower, 4 * max(1, np.sqrt(np.mean(centre**2))))
    return Box(lower, upper, np.where(np.isfinite(upper - lower), lower, centre - width / 2), width)


def _pairs(bounds: Any) -> NDArray:
    if isinstance(bounds, Bounds):
        return np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub)).astype(float)
    return as_array(bounds, "bounds")

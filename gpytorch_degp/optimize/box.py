"""The bounds, and the first guess at each input's scale."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import Bounds

from ..arguments.arrays import ArrayLike
from ..runs.evaluations import as_array
from .history import EPSILON, History

FIRST_STEP = 0.25  # of an input's width
# Programs write 1e20 or the like for no limit, or else a bound `FAR` times beyond the start.
NO_LIMIT, FAR = 1e19, 1e4
TOUCHING = 1e-9  # the share of a step by which it may stop short of a bound that it aimed at


@dataclass(frozen=True, eq=False)
class Box:
    """The bounds, and the `width` of each input: its range, if that tells its scale. All `(d,)`."""

    lower: NDArray
    upper: NDArray
    width: NDArray

    @property
    def free(self) -> NDArray:
        return self.lower < self.upper

    @property
    def middle(self) -> NDArray:
        """Or else the nearest point to zero."""
        finite = np.isfinite(self.upper - self.lower)
        return self.clipped(
            np.where(finite, self.lower, 0) / 2 + np.where(finite, self.upper, 0) / 2
        )

    @property
    def without_fixed(self) -> Box:
        return Box(self.lower[self.free], self.upper[self.free], self.width[self.free])

    def room(self, x: NDArray) -> NDArray:
        """The distances to the upper bounds, and then to the lower ones, `(2, d)`."""
        return np.array([self.upper - x, x - self.lower])

    def clipped(self, x: NDArray) -> NDArray:
        return np.clip(x, self.lower, self.upper)

    def reached(self, x: NDArray, step: NDArray) -> NDArray:
        """`x` + `step`, exactly on any bound that it passes or almost touches."""
        margin = TOUCHING * np.abs(step / self.width).max() * self.width + EPSILON * np.abs(x)
        point = np.where(x + step < self.lower + margin, self.lower, x + step)
        return np.where(point > self.upper - margin, self.upper, point)

    def filled(self, free_inputs: NDArray) -> NDArray:
        """The whole point."""
        x = self.lower.copy()
        x[self.free] = free_inputs
        return self.clipped(x)

    def unit(self, X: NDArray) -> NDArray:
        """The free inputs, from 0 to 1 over their ranges, which must be finite."""
        return (X - self.lower)[..., self.free] / self._ranges

    def point(self, unit: NDArray) -> NDArray:
        """The inverse of `unit`, for one point."""
        return self.filled(self.lower[self.free] + self._ranges * unit)

    def scaled(self, history: History) -> History:
        """In the coordinates of `unit`."""
        slopes, width = history.slopes[..., self.free], history.width[self.free] / self._ranges
        return replace(history, X=self.unit(history.X), slopes=slopes * self._ranges, width=width)

    @property
    def _ranges(self) -> NDArray:
        return (self.upper - self.lower)[self.free]


def box_of(bounds: Any, x0: ArrayLike, x_scale: ArrayLike) -> tuple[Box, bool]:
    """From SciPy's `Bounds` or pairs; and whether it is small enough to explore."""
    start = None if x0 is None else as_array(x0, "x0").ravel()
    if start is not None and not np.isfinite(start).all():
        raise ValueError("x0 holds NaN or infinity; expected a finite point.")
    if bounds is None and start is None:
        raise ValueError("Expected bounds or x0, to give the number of inputs.")
    limits = np.array([[np.nan, np.nan]]) if bounds is None else _pairs(bounds)
    d = len(limits) if start is None else len(start)
    if limits.shape not in ((d, 2), (1, 2)):
        raise ValueError(f"bounds has shape {limits.shape}; expected {d} pairs (lower, upper).")
    limits = np.where(np.isnan(limits) | (limits * [-1, 1] >= NO_LIMIT), [-np.inf, np.inf], limits)
    lower, upper = np.broadcast_to(limits, (d, 2)).T.copy()
    if (lower > upper).any():
        raise ValueError("bounds must have lower ≤ upper.")
    scale = np.ones(d) if x_scale is None else _scales(x_scale, d)
    is_far = np.isinf([lower, upper])
    if start is not None:
        start = start.clip(lower, upper)
        is_far = np.abs([lower, upper] - start) > FAR * np.maximum(np.abs(start), scale)
    ranged = ~is_far.any(0) & (lower < upper) & (x_scale is None)
    explorable = np.isfinite(upper - lower).all() and (lower < upper).any()
    box = Box(lower, upper, np.where(ranged, upper - lower, scale / FIRST_STEP))
    return box, bool(explorable and not is_far.all(0).any())


def _scales(x_scale: ArrayLike, d: int) -> NDArray:
    scale = as_array(x_scale, "x_scale").ravel()
    if len(scale) not in (1, d) or not ((scale > 0) & np.isfinite(scale)).all():
        raise ValueError(f"x_scale is {scale}; expected one positive number, or {d} of them.")
    return np.broadcast_to(scale, d)


def _pairs(bounds: Any) -> NDArray:
    if isinstance(bounds, Bounds):
        return np.column_stack(np.broadcast_arrays(bounds.lb, bounds.ub)).astype(float)
    return as_array(bounds, "bounds")

"""Moves a point to within the constraints that the objective may never be run outside."""

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .constraints import Evaluated, Limited, evaluated
from .history import EPSILON
from .programs import minimum

MARGIN = 1e-11  # of the inputs' widths, by which a point that is moved ends up inside
ROUNDING = 1e3 * EPSILON
HALVINGS = 40


class Keeper:
    """For the linear constraints, and any with `keep_feasible`. Those are taken to be cheap."""

    def __init__(self, constraints: list[Limited], box: Box) -> None:
        self.constraints, self.box = [each for each in constraints if np.any(each.kept)], box
        self.is_linear = all(each.is_linear for each in self.constraints)
        self.inside: NDArray | None = None  # the last point that met them

    def nearest(self, x: NDArray) -> NDArray:
        """The nearest point that meets them; or `x`, if the linear ones alone cannot be met."""
        if self._meets(found := x) or self._meets(found := self._projected(x)):
            self.inside = found
            return found
        if self.inside is None:
            if self.is_linear:
                return x
            raise ValueError("No point near x0 meets the constraints that have keep_feasible.")
        towards = (self.inside + (x - self.inside) / 2**k for k in range(1, HALVINGS))
        return next(filter(self._meets, towards), self.inside)

    def _at(self, x: NDArray) -> Evaluated:
        found = evaluated(self.constraints, x)
        return Evaluated(*(part[found.kept] for part in found))

    def _meets(self, x: NDArray) -> bool:
        values, slopes, equal, *_ = self._at(x)
        rounding = ROUNDING * np.abs(slopes) @ (np.abs(x) + self.box.width)
        least = -rounding if self.is_linear else 0
        return bool(np.where(equal, np.abs(values) <= rounding, values >= least).all())

    def _projected(self, x: NDArray) -> NDArray:
        box, first, identity = self.box, self._at(x), np.eye(len(x))
        norms = np.linalg.norm(first.slopes * box.width, axis=-1).clip(EPSILON**2)
        margins = MARGIN * ~first.equal * (not self.is_linear)
        missed = np.where(first.equal, np.abs(first.values), -first.values) / norms
        length = float(np.fmax(missed.max(), MARGIN))
        bounded = np.isfinite([*box.lower, *box.upper])

        def functions(u: NDArray) -> tuple[NDArray, NDArray]:
            at = self._at(point := x + length * box.width * u)
            room = np.ravel(box.room(point)[::-1] / box.width)[bounded]
            values = np.concatenate([at.values / norms - margins, room]) / length
            walls = np.vstack([identity, -identity])[bounded]
            slopes = np.vstack([u, at.slopes * box.width / norms[:, None], walls])
            return np.append(u @ u / 2, values), slopes

        u = minimum(functions, np.pad(first.equal, (0, bounded.sum())), np.zeros(len(x)), 1, 1e-13)
        return box.reached(x, length * box.width * u)

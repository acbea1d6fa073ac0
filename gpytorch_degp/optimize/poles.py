"""Bounds at which a function is singular, and coordinates that even it out."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .history import History

# Times the mean slope of a step that has reached a bound. At a pole the slope is far steeper still,
# where a polynomial's is only its degree times that.
SINGULAR = 10.0
BEYOND = 1e-3  # of the step that reached the bound; so far past it is the pole taken to be
RECEDING = 3.0  # a step may take an input up to e to this times as far from its pole


def poles_reached(history: History, box: Box, step: list[int]) -> NDArray:
    """Where each input has a pole that a `step` between two runs has shown, or infinity; `(d,)`."""
    (before, after), (start, end) = history.slopes[step], history.X[step]
    changes = np.abs(np.subtract(*history.values[step])) + np.abs(before) @ np.abs(end - start)
    is_steep = (np.abs(after * (end - start)) > SINGULAR * changes[:, None]).any(0)
    has_arrived = ((box.room(start) > 0) & (box.room(end) == 0)).any(0)
    return np.where(is_steep & has_arrived, end + BEYOND * (end - start), np.inf)


class Chart(NamedTuple):
    """z = c + (c − p) log((x − p)/(c − p)) for each input with a pole p, and else z = x.

    At the `centre` c, it has the value and the slope of x, so that lengths keep their meaning.
    """

    centre: NDArray
    poles: NDArray | float

    def forward(self, X: NDArray) -> NDArray:
        gap, is_bent = self._gap
        return np.where(is_bent, self.centre + gap * np.log(self.stretch(X)), X)

    def back(self, z: NDArray) -> NDArray:
        """The step from the centre that leads to `centre` + `z`."""
        gap, is_bent = self._gap
        return np.where(is_bent, gap * np.expm1((is_bent * z / gap).clip(None, RECEDING)), z)

    def stretch(self, X: NDArray) -> NDArray:
        """dx/dz."""
        gap, is_bent = self._gap
        return np.where(is_bent, 1 + (X - self.centre) / gap, 1)

    def history(self, history: History) -> History:
        slopes = history.slopes * self.stretch(history.X)[:, None]
        return replace(history, X=self.forward(history.X), slopes=slopes)

    def box(self, box: Box) -> Box:
        return replace(box, lower=self.forward(box.lower), upper=self.forward(box.upper))

    @property
    def _gap(self) -> tuple[NDArray, NDArray]:
        is_bent = np.isfinite(self.centre - self.poles)
        return np.where(is_bent, self.centre - self.poles, 1), is_bent

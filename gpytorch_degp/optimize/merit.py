"""How a lower objective is traded against constraints that are missed."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .history import CLEAR, History
from .noise import Segment

# Over the least penalty that favours a step. Far from a curved constraint, a step only gets a part
# of the way that it was promised.
MARGIN = 6.0


@dataclass
class Merit:
    """A point's value, plus `penalty` times its distance from the constraints.

    Attributes:
        norms: Of the constraints' gradients, which turn their values into distances, `(m,)`.
        multipliers: What each constraint's value is worth to the objective, `(m,)`.
    """

    penalty: float = 0.0
    norms: NDArray | float = 1.0
    multipliers: NDArray | float = 0.0

    def gain(self, history: History, start: int, end: int) -> float:
        """From one run to another."""
        change = Segment.between(history, start, end).likely_change
        return self._gain(history, constraints_at(history, start), change, history.errors[end])

    def expected(self, history: History, start: int, change: NDArray) -> float:
        """From a predicted `change` in all the functions, `(1 + m,)`.

        The penalty rises until it favours any approach (Nocedal and Wright 2006, section 18.3).
        """
        before = constraints_at(history, start)
        if (nearer := self._nearer(history, before, before + change[1:])) > 0:
            self.penalty = float(max(MARGIN * change[0] / nearer, self.penalty))
        return self._gain(history, before, change, history.errors[start])

    def _gain(self, history: History, before: NDArray, change: NDArray, errors: NDArray) -> float:
        after = _without_noise(before + change[1:], errors[1:])
        # To drift within a constraint's noise gains nothing.
        rise = change[0] - ((before + change[1:] - after) * self.multipliers).sum()
        return float(self.penalty * self._nearer(history, before, after) - rise)

    def _nearer(self, history: History, before: NDArray, after: NDArray) -> float:
        return float(((history.shortfalls(before) - history.shortfalls(after)) / self.norms).sum())


def constraints_at(history: History, run: int) -> NDArray:
    """Their values, `(m,)`, with zero for those that are only noise about it."""
    return _without_noise(history.values[run, 1:], history.errors[run, 1:])


def _without_noise(constraints: NDArray, errors: NDArray) -> NDArray:
    return constraints * (np.abs(constraints) > (CLEAR - 1) * errors)

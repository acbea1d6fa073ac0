"""Runs that tell noise from a mistake in the gradients, such as a wrong sign or order.

Near a minimum, the error from a mistake is small too. So each input's slope is compared with the
values where it was steepest.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .history import History
from .noise import Segment
from .optimality import NUDGE

NOISIEST = 0.1  # of the steepest slope; a greater error is a kink or a wrong gradient, and no noise
MOST_CHECKS = 8  # with more inputs, several share a run


class Check(NamedTuple):
    """A `point` that is a short way from an earlier `run`."""

    run: int
    point: NDArray

    def fails(self, history: History, new: int) -> bool:
        """Whether the run at its point shows a mistake."""
        step, way = Segment.between(history, self.run, new), history.X[new] - history.X[self.run]
        steepest = np.abs(history.slopes[history.on_the_way]).max(0)
        leeway = step.leeway + NOISIEST * np.linalg.norm(steepest * way, axis=-1)
        return bool(step._replace(leeway=leeway).unexplained.any())

    def again(self, history: History, box: Box) -> Check:
        """After its run has failed: half as far, on the other side."""
        x = history.X[self.run]
        return Check(self.run, box.clipped(x - (self.point - x) / 2))


def suspects(history: History, is_biased: bool = False) -> NDArray:
    """The inputs to check. What passed for noise may be a mistake, as may a slope left at zero."""
    is_noisy = is_biased or np.any(history.noise) or history.is_noisy
    return np.flatnonzero(is_noisy | ~history.slopes[history.usable].any((0, 1)))


def checks_of(history: History, box: Box, inputs: NDArray, scale: NDArray) -> list[Check]:
    """Together, they move each of those `inputs` once, by a small part of its `scale`."""
    runs = np.flatnonzero(history.on_the_way)
    sizes = np.abs(history.slopes[runs])
    steepness = (sizes / (sizes.max(0) + 1e-200)).sum(1)  # of all the functions, (runs, d)
    found = []
    for first in range(min(len(inputs), MOST_CHECKS)):
        group = inputs[first::MOST_CHECKS]  # a swap of neighbours would not show in one run
        x = history.X[run := int(runs[steepness[:, group].sum(-1).argmax()])]
        inwards = np.where(np.greater(*box.room(x)), 1, -1) * np.isin(range(len(x)), group)
        found.append(Check(run, box.clipped(x + NUDGE * scale * inwards)))
    return found

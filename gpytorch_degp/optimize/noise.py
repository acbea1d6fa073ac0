"""What values and gradients say about each other, and the noise that close runs reveal."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import CLEAR, History

APART = 100.0  # the factor by which two runs must agree better, for the third to be doubted
EVEN = 0.05  # over so short a way, smooth things change evenly to within this share


class Segment(NamedTuple):
    """Each function between two runs, `(1 + m,)`."""

    change: NDArray  # of the values
    integral: NDArray  # of the slopes, by the trapezoid rule
    bend: NDArray  # the change in the slope along the whole segment
    error: NDArray  # how much of `change` may be noise
    leeway: NDArray  # and how much of `integral`

    @staticmethod
    def between(history: History, start: int, end: int) -> Segment:
        step = history.X[end] - history.X[start]
        first, last = history.slopes[[start, end]] @ step
        change = history.values[end] - history.values[start]
        error = CLEAR * history.errors[[start, end]].sum(0)
        leeway = CLEAR * history.slope_noise * np.linalg.norm(step / history.width)
        return Segment(change, (first + last) / 2, last - first, error, leeway)

    @property
    def likely_change(self) -> NDArray:
        """The slopes' account of it, wherever the values are too noisy to say otherwise."""
        is_hidden = (np.abs(self.discrepancy) <= self.error) & (self.leeway <= self.error)
        return np.where(is_hidden, self.integral, self.change)

    @property
    def discrepancy(self) -> NDArray:
        return self.change - self.integral

    @property
    def is_quadratic(self) -> NDArray:
        """Whether it nearly is."""
        return np.abs(self.discrepancy) <= np.abs(self.bend) / 10 + self.error

    @property
    def unexplained(self) -> NDArray:
        """Whether no function that bends one way could have the `discrepancy`."""
        return np.abs(self.discrepancy) > np.abs(self.bend) + self.error + self.leeway


class Measured(NamedTuple):
    """What close runs at even steps along a line show of each function, `(1 + m,)`.

    Attributes:
        doubts_first: Whether the others agree with each other, and not with the first.
        values: The noise on the values.
        scatter: That on the gradient, as a length in units of the inputs' widths.
        bias: By how much the values keep to another slope than the gradient's, in those units.
    """

    doubts_first: bool
    values: NDArray
    scatter: NDArray
    bias: NDArray

    @staticmethod
    def along(history: History, runs: list[int]) -> Measured | None:
        """`None` if it needs another run. A fourth tells noise from a bias or a sharp bend."""
        if len(runs) < 3:
            return None
        slopes = history.slopes[runs] * history.width
        differences = [np.diff(slopes, order, axis=0)[:1].sum(0) for order in (1, 2, 3)]
        first, second, third = np.linalg.norm(differences, axis=-1)
        # The differences of a smooth gradient fall with their order, and those of noise grow.
        is_rough = second > EVEN * first
        scatter = third / 20**0.5 * (is_rough & (third > second / 2))
        history = replace(history, slope_noise=scatter)
        steps = [Segment.between(history, *pair) for pair in pairwise(runs)]
        misses = np.array([each.discrepancy for each in steps])
        is_off = np.any([each.unexplained for each in steps], axis=0)
        usual = np.maximum(APART * np.abs(misses[1]), CLEAR * np.abs(steps[0].integral))
        if (steps[0].unexplained & (np.abs(misses[0]) > usual)).any():
            return Measured(True, *np.zeros((3, len(scatter))))
        if len(runs) == 3 and (is_rough | (is_off & (misses[0] * misses[1] > 0))).any():
            return None
        size = np.sqrt((misses**2).mean(0) / 2) * is_off
        is_biased = (np.abs(np.diff(misses, 2, axis=0)) < EVEN * np.abs(misses.mean(0))).any(0)
        length = np.linalg.norm((history.X[runs[1]] - history.X[runs[0]]) / history.width)
        return Measured(False, size, scatter, is_biased * 2**0.5 * size / length)

"""What values and gradients say about each other, and the noise that close runs reveal."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import CLEAR, History

APART = 100.0  # the factor by which two runs must agree better, for the third to be doubted
SAME = 0.05  # two discrepancies that differ by less than this share come from a wrong slope


class Segment(NamedTuple):
    """Each function between two runs, `(1 + m,)`."""

    change: NDArray  # of the values
    integral: NDArray  # of the slopes, by the trapezoid rule
    bend: NDArray  # the change in the slope along the whole segment
    error: NDArray  # how much of `change` may be noise
    leeway: NDArray  # and how much of `integral`

    @staticmethod
    def between(history: History, start: int, end: int) -> "Segment":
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
    """What three close runs at even steps along a line show of each function, `(1 + m,)`.

    Attributes:
        doubts_first: Whether the other two agree with each other, and not with the first.
        values: The noise on the values.
        scatter: That on the gradient, as a length in units of the inputs' widths.
        bias: By how much the values keep to another slope than the gradient's, in those units.
    """

    doubts_first: bool
    values: NDArray
    scatter: NDArray
    bias: NDArray

    @staticmethod
    def along(history: History, runs: list[int]) -> "Measured":
        slopes = history.slopes[runs] * history.width
        scatter = np.linalg.norm(np.diff(slopes, 2, axis=0)[0], axis=-1) / 6**0.5
        # A smooth gradient changes almost evenly over so short a way.
        scatter *= scatter > SAME * np.linalg.norm(slopes[2] - slopes[0], axis=-1)
        history = replace(history, slope_noise=scatter)
        near, far = (Segment.between(history, *pair) for pair in (runs[:2], runs[1:]))
        first, second = np.abs(near.discrepancy), np.abs(far.discrepancy)
        is_biased = near.unexplained & (np.abs(near.discrepancy - far.discrepancy) < SAME * first)
        length = np.linalg.norm((history.X[runs[1]] - history.X[runs[0]]) / history.width)
        return Measured(
            bool((near.unexplained & (first > APART * second)).any()),
            (near.unexplained | far.unexplained) * np.hypot(first, second) / 2,
            scatter,
            is_biased * first / length,
        )

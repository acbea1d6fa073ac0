"""The planes that a step may not cross: the bounds, and those halfway to runs that failed."""

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .history import History

SINGULAR = 10.0  # times the last gradient; so steep a slope at a bound suggests a pole there
APPROACH = 0.75  # so far towards such a bound may a step go


def walls(
    history: History, box: Box, x: NDArray, scale: NDArray, poles: list[int]
) -> tuple[NDArray, NDArray]:
    """Their normals and distances from `x`, in units of `scale`. `poles` numbers some bounds.

    Only recent failures count, since a run may fail by chance.
    """
    recent, identity = slice(-len(x) - 3, None), np.eye(len(x))
    away = (history.X[recent][np.isnan(history.values[recent]).any(-1)] - x) / scale
    lengths, distances = np.linalg.norm(away, axis=-1), (box.room(x) / scale).ravel()
    distances[poles] *= APPROACH
    normals = np.vstack([identity, -identity, away[lengths > 0] / lengths[lengths > 0, None]])
    return normals, np.concatenate([distances, lengths[lengths > 0] / 2])


def poles_reached(history: History, box: Box, step: list[int], scale: NDArray) -> list[int]:
    """The bounds that a `step` between two runs has reached, if a function is singular there."""
    before, after = history.slopes[step] * scale
    is_steep = (np.abs(after) > SINGULAR * np.linalg.norm(before, axis=-1)[:, None]).any(0)
    start, end = (box.room(x) for x in history.X[step])
    return np.flatnonzero(is_steep & (start > 0) & (end == 0)).tolist()


def approached(history: History, box: Box, step: list[int]) -> list[int]:
    """The bounds towards which it went as far as it may towards a pole."""
    start, end = (box.room(x) for x in history.X[step])
    return np.flatnonzero(end < 1.01 * (1 - APPROACH) * start).tolist()

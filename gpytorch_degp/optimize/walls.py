"""The planes that a step may not cross: the bounds, and those halfway to runs that failed."""

import numpy as np
from numpy.typing import NDArray

from .box import Box
from .history import History


def walls(history: History, box: Box, x: NDArray, scale: NDArray) -> tuple[NDArray, NDArray]:
    """Their normals and distances from `x`, in units of `scale`.

    Only recent failures count, since a run may fail by chance.
    """
    recent, identity = slice(-len(x) - 3, None), np.eye(len(x))
    away = (history.X[recent][np.isnan(history.values[recent]).any(-1)] - x) / scale
    lengths, distances = np.linalg.norm(away, axis=-1), (box.room(x) / scale).ravel()
    normals = np.vstack([identity, -identity, away[lengths > 0] / lengths[lengths > 0, None]])
    return normals, np.concatenate([distances, lengths[lengths > 0] / 2])

"""The first-order conditions of a minimum, and how nearly a run meets them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import null_space
from scipy.optimize import nnls

from .box import Box
from .history import CLEAR, History
from .noise import Segment

# By default, each slope of the Lagrangian must be under this in its own units, as for SciPy's
# methods, and also under this share of that input's steepest. Either alone is easily fooled.
GTOL = 1e-5
ACTIVE = 1e-3  # of the inputs' widths
NUDGE = 3e-3  # the same; enough for a curvature to outweigh what is left of the slope
VANISHED, ALIVE = 1e-8, 1e-4  # of an input's steepest slope
FLATTEST = 1e-6  # of the steepest input; a flatter one may have nothing but rounding for a slope


@dataclass(frozen=True)
class Conditions:
    """∇f = Σ λ∇c, where an inequality or a bound has λ ≥ 0, and λ = 0 unless it is active.

    Attributes:
        multipliers: The λ that come nearest to that, `(m,)`.
        pushes: The part of each slope that a bound holds back, `(d,)`.
        residual: What they leave of each slope, `(d,)`.
        steepest: The size that each slope has had on the way, `(d,)`.
    """

    multipliers: NDArray
    pushes: NDArray
    residual: NDArray
    steepest: NDArray

    @staticmethod
    def at(history: History, run: int, box: Box, reach: NDArray | None = None) -> Conditions:
        """A constraint is active to the degree that it is nearer than `reach`, `(d,)`."""
        x, equal = history.X[run], history.equal
        width = ACTIVE * history.width if reach is None else reach
        slopes, identity, m = history.slopes[run] * width, np.eye(len(x)), len(equal)
        normals = np.vstack([slopes[1:], -slopes[1:][equal], identity, -identity])
        slack = (np.abs(history.values[run, 1:]) - CLEAR * history.errors[run, 1:]).clip(0)
        room = box.room(x)[::-1] / width
        slack = np.concatenate([slack, slack[equal], *room])
        is_active = np.concatenate([equal | (history.values[run, 1:] <= 0), equal[equal]])
        is_active = np.pad(is_active, (0, room.size))
        norms = np.linalg.norm(normals, axis=-1)
        near = np.flatnonzero((norms > 0) & (is_active | (slack < norms)))
        # λ times the slack counts as a miss too, so that no threshold decides what is active.
        rows = np.vstack([normals[near].T, np.diag((slack * ~is_active)[near])]) / norms[near]
        weights, target = np.zeros(len(normals)), np.pad(slopes[0], (0, len(near)))
        if len(near) and (size := np.abs(target).max()):
            weights[near] = (
                nnls(rows, target / size, maxiter=50 * len(near))[0] * size / norms[near]
            )
        multipliers = weights[:m].copy()
        multipliers[equal] -= weights[m : m + equal.sum()]
        slack[is_active] *= ACTIVE  # those have a tolerance of their own
        idle = (weights[near] * slack[near]) @ np.abs(normals[near] / norms[near, None])
        pushes = np.subtract(*weights[m + equal.sum() :].reshape(2, -1)) / width
        left = slopes[0] - weights @ normals
        residual = (left + np.copysign(idle, left)) / width
        return Conditions(multipliers, pushes, residual, _steepest(history, multipliers))

    @property
    def optimality(self) -> float:
        return float(np.abs(self.residual).max(initial=0))

    def excess(self, gtol: float | None) -> float:
        """The residual over its tolerance."""
        allowed = GTOL * np.minimum(self.steepest, 1) if gtol is None else gtol
        return float((np.abs(self.residual) / (allowed + 1e-200)).max(initial=0))


def _steepest(history: History, multipliers: NDArray) -> NDArray:
    """Of runs above the first, only the median counts, as one overshoot can be absurdly steep."""
    low, slopes = history.on_the_way[history.usable], history.slopes[history.usable]
    sizes = np.append(1, np.abs(multipliers)) @ np.abs(slopes) * history.width
    largest = np.maximum(sizes[low].max(0), np.quantile(sizes, 0.5, axis=0, method="lower"))
    return largest.clip(FLATTEST * largest.max(initial=0)) / history.width


def off_plateau(history: History, run: int) -> NDArray | None:
    """A point to try, if the slopes at `run` may only be zero because f has levelled out.

    An input's slope then vanishes before the others do, or in one step that was far from
    quadratic. It goes back to where it last had an effect.
    """
    runs = np.flatnonzero(history.usable[: run + 1])
    sizes, x = np.abs(history.slopes[runs]).sum(1), history.X[run]
    steepest = sizes[history.on_the_way[runs]].max(0)
    if len(runs) < 2:
        return None
    last = Segment.between(history, int(runs[-2]), run)
    span = 1 if abs(last.discrepancy[0]) > abs(last.bend[0]) / 4 + last.error[0] else 3
    flat = (sizes[-span:] < VANISHED * steepest).all(0)
    before = runs[len(runs) - 1 - (sizes >= ALIVE * steepest)[::-1].argmax(0)]
    point = np.where(flat, history.X[before, np.arange(len(x))], x)
    if (point == x).all():
        return None
    return (point + x) / 2 if flat.all() else point


def off_symmetry(history: History, box: Box, run: int) -> NDArray | None:
    """A point to try, if no run has left some subspace through `run`.

    From a symmetric start, the steps keep that symmetry, and so can end at a saddle.
    """
    x, width = history.X[run], history.width
    offsets = (history.X[history.usable] - x) / width
    is_active = history.equal | (history.values[run, 1:] <= history.tolerances[run])
    walls = np.eye(len(x))[(box.room(x) == 0).any(0)]
    known = np.vstack([offsets, history.slopes[run, 1:][is_active] * width, walls])
    norms = np.linalg.norm(known, axis=-1)
    unseen = null_space(known[norms > 0] / norms[norms > 0, None], FLATTEST)
    direction = unseen @ (np.sqrt(np.arange(len(x)) + 2) @ unseen)  # it has no symmetry itself
    if not direction.any():
        return None
    return box.clipped(x + NUDGE * width * direction / np.linalg.norm(direction))

"""Descent in a trust region, on models of the points nearest the best one."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .history import History
from .steps import StepProblem
from .taylor import Neighbours, Settings, TaylorModel, fitted

# Lengths are shares of the bounds' range.
FIRST_RADIUS, SHORTEST_STEP = 0.25, 1e-13
MAX_ROWS = 700  # of a model, which bounds the cost of a step
MAX_PAIRS = 40  # of steps that the guess at the Hessian remembers
GOOD = 0.25  # the share of its predicted gain with which a step widens the region
# Noise levels by which a gradient must change to tell a curvature. Of many short steps, some reach
# a few by chance, and those would all overstate it.
CLEAR_CHANGE = 12.0


class Step(NamedTuple):
    """A proposal, and the gain in merit that the models expect of it."""

    point: NDArray
    gain: float


@dataclass
class Pending:
    """A point that was asked for. If it is a step of the descent, it has that `centre`."""

    point: list[float]
    centre: int | None = None
    gain: float = 0.0


@dataclass
class Descent:
    """One local search. Points are numbers in the history, which has scaled coordinates.

    The merit of a point is its value, plus `penalty` times its distance from the constraints.

    Attributes:
        centre: The point of least merit.
        length: That of the last step.
        pairs: The points at the two ends of each step.
        settings: For the model of the objective, and of each constraint.
        norms: Of the constraints' gradients, which turn their values into distances.
        noise_level: That of the objective's gradient, as last estimated.
    """

    centre: int
    radius: float
    length: float
    penalty: float = 0.0
    noise_level: float = 0.0
    pairs: list[tuple[int, int]] = field(default_factory=list)
    settings: list[Settings] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)

    @staticmethod
    def starting(history: History, centre: int) -> "Descent":
        """Constraints give even the first, linear models a minimum, and so allow a longer step."""
        radius = FIRST_RADIUS * (history.X.shape[1] ** 0.5 if len(history.equal) else 1)
        return Descent(centre, radius, radius)

    def step(self, history: History, lower: NDArray, upper: NDArray) -> Step | None:
        """The next point within the bounds; `None` once nothing but rounding is left to gain."""
        x, (value, *at_centre) = history.X[self.centre], history.values[self.centre]
        curvatures, axes = self._hessian(history)
        models = self._models(history, curvatures, axes)
        normals, distances = _walls(history, x, lower, upper, self.radius)
        newton = float(np.linalg.norm(models[0].slope / curvatures)) if curvatures.all() else np.inf
        length = min(self.radius, 4 * self.length, np.inf if at_centre else newton)
        if length < SHORTEST_STEP:
            return None
        problem = StepProblem(
            models,
            np.array(at_centre),
            history.equal,
            normals @ axes,
            distances,
            self.radius,
            length,
        )
        point = np.clip(x + axes @ problem.solved(), lower, upper)
        gain = self._gain(problem, (point - x) @ axes)
        resolution = np.finfo(float).eps * abs(value) * history.feasible[self.centre]
        if np.linalg.norm(point - x) < SHORTEST_STEP or abs(gain) <= resolution:
            return None
        if gain < 0:  # SLSQP has lost its way on models that are wild so far out
            self.radius = float(np.linalg.norm(point - x)) / 4
            return self.step(history, lower, upper)
        return Step(point, gain)

    def update(self, history: History, origin: int, new: int, expected: float) -> None:
        """Take in the point `new`, which was a step from `origin` with an `expected` gain."""
        self.length = float(np.linalg.norm(history.X[new] - history.X[origin]))
        if history.failed[new]:
            self.radius = 0.7 * self.length  # its wall does the rest
            return
        self.pairs.append((origin, new))
        before, after = self._merits(history, [origin, new])
        self.takes(history, new)
        if after < before:
            good = before - after > GOOD * expected
            self.radius = max(self.radius, 2 * self.length) if good else self.length
        elif self.noise_level:  # then a miss is mostly chance, and no fault of the radius
            self.radius = max(0.9 * self.length, self.radius / 2)
        else:
            self.radius = self.length / 2

    def holds(self, history: History, new: int) -> bool:
        """Whether a point is near enough for the merit to judge it."""
        near = np.linalg.norm(history.X[new] - history.X[self.centre]) <= 2 * self.radius
        return bool(near and self.settings)

    def takes(self, history: History, new: int) -> bool:
        """Makes a point the centre if it has less merit, and says so."""
        own, other = self._merits(history, [self.centre, new])
        if better := bool(other < own and not history.failed[new]):
            self.centre = new
        return better

    def _merits(self, history: History, points: list[int]) -> NDArray:
        distances = history.shortfalls(history.values[points, 1:]) / self.norms
        return history.y[points] + self.penalty * distances.sum(-1)

    def _gain(self, problem: StepProblem, u: NDArray) -> float:
        """Raises the penalty until it favours `u` (Nocedal and Wright 2006, section 18.3)."""
        rise, self.norms = problem.models[0](u)[0], problem.norms[1:].tolist()
        nearer = float(
            np.abs(problem.shortfalls(0 * u)).sum() - np.abs(problem.shortfalls(u)).sum()
        )
        needed = 2 * rise / nearer if nearer > 0 else 0
        self.penalty = float(max(needed, problem.norms[0], self.penalty / 2))
        return float(self.penalty * nearer - rise)

    def _hessian(self, history: History) -> tuple[NDArray, NDArray]:
        """The eigenvalues and axes of BFGS's estimate, from the curvature of the last step."""
        d = history.X.shape[1]
        starts, ends = np.array(self.pairs, int).reshape(-1, 2).T
        steps, changes = (part[ends] - part[starts] for part in (history.X, history.grad))
        least = CLEAR_CHANGE * self.noise_level * np.linalg.norm(steps, axis=-1)
        least += 1e-10 * np.abs(steps * changes).sum(-1)  # rounding
        telling = np.abs((steps * changes).sum(-1)) > least
        steps, changes = steps[telling][-MAX_PAIRS:], changes[telling][-MAX_PAIRS:]
        if not len(steps):
            return np.zeros(d), np.eye(d)
        B = np.eye(d) * abs(steps[-1] @ changes[-1]) / (steps[-1] @ steps[-1])
        for s, y in zip(steps, changes, strict=True):
            Bs = B @ s
            if s @ y < 0:  # Powell's damping
                y = Bs + 0.8 * (s @ Bs) / (s @ Bs - s @ y) * (y - Bs)
            B = B - np.outer(Bs, Bs) / (s @ Bs) + np.outer(y, y) / (s @ y)
        curvatures, axes = np.linalg.eigh(B)
        return np.maximum(np.abs(curvatures), 1e-12 * curvatures.max()), axes

    def _models(self, history: History, curvatures: NDArray, axes: NDArray) -> list[TaylorModel]:
        d, centre = len(axes), self.centre
        offsets = (history.X - history.X[centre]) @ axes
        distances = offsets**2 @ (np.sqrt(curvatures) if curvatures.all() else np.ones(d))
        usable = np.flatnonzero(~history.failed & (np.abs(offsets).max(-1) > SHORTEST_STEP / 10))
        count = min(2 * d + 4, max(MAX_ROWS // (d + 1), 2))  # d fix a quadratic
        near = usable[np.argsort(distances[usable], kind="stable")[:count]]
        models = []
        for i, settings in enumerate(self.settings or [Settings()] * history.values.shape[1]):
            values, slopes = history.values[:, i], history.slopes[:, i]
            own = values[near] - values[centre], slopes[near] @ axes, slopes[centre] @ axes
            models.append(fitted(Neighbours(offsets[near], *own, curvatures * (i == 0)), settings))
        self.settings, self.noise_level = [m.settings for m in models], models[0].noise_level
        return models


def is_promising(history: History, new: int) -> bool:
    """Whether a point is the best, or would be once it had been moved onto the constraints."""
    if history.failed[new] or new == history.best:
        return new == history.best
    slopes = np.linalg.norm(history.slopes[new], axis=-1)
    distance = (history.shortfalls(history.values[new, 1:]) / (slopes[1:] + 1e-300)).sum()
    near = 0 < distance < FIRST_RADIUS and history.feasible[history.best]
    return bool(near and history.y[new] + slopes[0] * distance < history.y[history.best])


def _walls(
    history: History, x: NDArray, lower: NDArray, upper: NDArray, radius: float
) -> tuple[NDArray, NDArray]:
    """The normals and distances of the bounds, and of planes halfway to the failed runs."""
    away = history.X[history.failed] - x
    lengths, identity = np.linalg.norm(away, axis=-1), np.eye(len(x))
    normals = np.vstack([identity, -identity, away[lengths > 0] / lengths[lengths > 0, None]])
    distances = np.concatenate([upper - x, x - lower, lengths[lengths > 0] / 2])
    return normals[distances < radius], distances[distances < radius]

"""Descent in a trust region, on models of the points nearest the best one."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .box import FIRST_STEP, NO_LIMIT, Box
from .curvature import hessian, principal, stretches
from .history import History
from .merit import Merit, constraints_at
from .noise import Segment
from .optimality import Conditions
from .poles import Chart, poles_reached
from .steps import StepProblem
from .taylor import Neighbours, Settings, TaylorModels
from .walls import walls

MAX_NEIGHBOURS = 24  # bounds the cost of a step
GOOD = 0.25  # the share of its predicted gain with which a step doubles the region
EXACT = 0.1  # a step that misses that gain by less than this share doubles it twice
FAILED_SHRINK = 0.7  # for each failed run in a row; its wall does the rest
WILD = 100.0  # an overshoot that loses so many times the gain that it aimed at is not modelled
WILD_SHRINK = 0.2  # for each such overshoot among the last three steps
ATTEMPTS = 6  # to find a step that gains


class Step(NamedTuple):
    """A proposal, the gain in merit that the models expect of it, and the most that is left."""

    point: NDArray
    gain: float
    remaining: float = np.inf


@dataclass
class Descent:
    """The trust region and its models. Runs are numbers in the history.

    Attributes:
        centre: The run of least `merit`.
        scale: Of each input, `(d,)`. All lengths are in these units.
        length: That of the last step.
        pairs: The runs at the two ends of each step.
        wild: Runs that overshot so far that they say nothing about the centre.
        poles: Where each input seems to have one, just past a bound; or infinity.
        settings: For the model of the objective, and of each constraint.
        noise_level: That of the objective's gradient, as its model last had it.
    """

    centre: int
    scale: NDArray
    radius: float
    length: float
    merit: Merit = field(default_factory=Merit)
    pairs: list[tuple[int, int]] = field(default_factory=list)
    wild: list[int] = field(default_factory=list)
    poles: NDArray | float = np.inf
    settings: list[Settings] = field(default_factory=list)
    noise_level: float = 0.0

    @staticmethod
    def starting(history: History, box: Box, centre: int, is_only: bool = True) -> Descent:
        """With constraints, even linear models have a minimum, so it goes further.

        So it does with bounds, if it `is_only` descending, and no exploration does that.
        """
        is_bounded = (box.room(history.X[centre]) <= box.width).any()
        is_limited = len(history.equal) or (is_bounded and is_only)
        radius = FIRST_STEP * (len(box.width) ** 0.5 if is_limited else 1)
        return Descent(centre, box.width, radius, radius)

    def afresh(self, history: History, centre: int) -> Descent:
        """With no guess at the Hessian and no settings, in case those have misled it."""
        steps = [self.distance(*history.X[list(pair)]) for pair in self.pairs]
        radius = float(np.median(steps)) if steps else FIRST_STEP
        return Descent(centre, self.scale, radius, radius, wild=self.wild, poles=self.poles)

    def step(self, history: History, box: Box, max_step: float) -> Step | None:
        """The next point within the bounds; `None` if the models see no gain."""
        chart, bounds = Chart(history.X[self.centre], self.poles), box
        history, box = chart.history(history), chart.box(box)
        found = Conditions.at(history, self.centre, box, self.scale * min(self.radius, self.length))
        curvatures, axes = principal(self._rescaled(history, found.multipliers))
        self.radius = min(self.radius, max_step / self.scale.min(), NO_LIMIT)
        problem, x = self._problem(history, box, found, curvatures, axes), history.X[self.centre]
        penalty = max(self.merit.penalty / 2, float(problem.norms[0]))
        self.merit = Merit(penalty, problem.norms[1:], found.multipliers)
        for _ in range(ATTEMPTS):
            step = chart.back(self.scale * (axes @ problem.solved()))
            point = bounds.reached(x, step / max(1, float(np.linalg.norm(step)) / max_step))
            change = problem.change((chart.forward(point) - x) / self.scale @ axes)
            if (gain := self.merit.expected(history, self.centre, change)) > 0:
                return Step(point, gain, max(gain, problem.most_to_gain))
            # SLSQP has lost its way on models that are wild so far out.
            self.radius = min(self.distance(point, x) or problem.length, self.radius) / 4
            problem = replace(problem, radius=self.radius)
        return None

    def update(self, history: History, box: Box, origin: int, new: int, expected: float) -> float:
        """Take in the run `new`, a step from `origin` with an `expected` gain. Gives its gain."""
        end = Chart(history.X[origin], self.poles).forward(history.X[new])
        self.length = self.distance(end, history.X[origin]) or self.length / 4
        if history.failed[new]:
            self.radius = FAILED_SHRINK ** history.failed[new::-1].argmin() * self.length
            return 0.0
        gain = self.merit.gain(history, origin, new)
        if not Segment.between(history, origin, new).is_quadratic.all():
            poles = poles_reached(history, box, [origin, new])
            if (is_singular := np.isfinite(poles).any()) or not gain > -WILD * expected:
                self.wild.append(new)
                self.poles = np.where(np.isfinite(poles), poles, self.poles)
                shrink = WILD_SHRINK ** sum(run > new - 3 for run in self.wild)
                self.radius = self.length * (1 if is_singular else shrink)
                return 0.0
        self.pairs.append((origin, new))
        self.takes(history, new)
        if gain > 0:
            wider = max(self.radius, self.length * (4 if abs(gain / expected - 1) < EXACT else 2))
            self.radius = wider if gain > GOOD * expected else self.length
        elif self.noise_level:  # then a miss is mostly chance, and no fault of the radius
            self.radius = max(0.9 * self.length, self.radius / 2)
        else:
            self.radius = self.length / 2
        return max(gain, 0.0)

    def holds(self, history: History, new: int) -> bool:
        """Whether a run is near enough for the merit to judge it."""
        near = self.distance(history.X[new], history.X[self.centre]) <= 2 * self.radius
        return bool(near and self.settings)

    def takes(self, history: History, new: int) -> bool:
        """Makes a run the centre if it has less merit, and says so."""
        if better := bool(history.usable[new] and self.merit.gain(history, self.centre, new) > 0):
            stretch = Chart(history.X[self.centre], self.poles).stretch(history.X[new])
            self.centre, self.scale = new, self.scale * stretch
        return better

    def distance(self, a: NDArray | float, b: NDArray | float = 0.0) -> float:
        return float(np.linalg.norm((a - b) / self.scale))

    def _rescaled(self, history: History, multipliers: NDArray) -> NDArray:
        """Fits the scales to the Lagrangian's Hessian, and gives that in the new units."""
        starts, ends = np.array(self.pairs, int).reshape(-1, 2).T
        steps = history.X[ends] - history.X[starts]
        changes = np.append(1, -multipliers) @ (history.slopes[ends] - history.slopes[starts])
        B = hessian(steps / self.scale, changes * self.scale, self.noise_level)
        if ((factors := stretches(B)) == 1).all() or steps[-1] @ changes[-1] <= 0:
            return B
        # The last step keeps its length, so that the radius keeps its meaning.
        factors *= self.distance(steps[-1] / factors) / self.distance(steps[-1])
        self.scale = self.scale * factors
        return hessian(steps / self.scale, changes * self.scale, self.noise_level)

    def _problem(
        self, history: History, box: Box, found: Conditions, curvatures: NDArray, axes: NDArray
    ) -> StepProblem:
        data, x = self._neighbours(history, curvatures, axes), history.X[self.centre]
        settings = self.settings or [Settings()] * len(data.slope)
        objective = TaylorModels(data.of(slice(1)), settings[:1])
        limits = TaylorModels(data.of(slice(1, None)), settings[1:])
        self.settings, self.noise_level = (
            objective.settings + limits.settings,
            objective.noise_level,
        )
        normals, distances = walls(history, box, x, self.scale)
        return StepProblem(
            objective,
            limits,
            constraints_at(history, self.centre),
            history.equal,
            found.multipliers,
            found.residual * self.scale @ axes,
            (found.pushes * self.scale, (box.room(x) / self.scale).min(0), axes),
            (normals[distances < self.radius] @ axes, distances[distances < self.radius]),
            self.radius,
            self.length,
        )

    def _neighbours(self, history: History, curvatures: NDArray, axes: NDArray) -> Neighbours:
        """Only the objective's mean is curved, as the Lagrangian is, wherever no run has been."""
        d, centre = len(axes), self.centre
        offsets = (history.X - history.X[centre]) / self.scale @ axes
        distances = offsets**2 @ (np.sqrt(curvatures) if curvatures.all() else np.ones(d))
        usable = np.setdiff1d(np.flatnonzero(history.usable & (distances > 0)), self.wild)
        count = min(2 * d + 4, MAX_NEIGHBOURS)  # d fix a quadratic
        near = usable[np.argsort(distances[usable], kind="stable")[:count]]
        rises = (history.values[near] - history.values[centre]).T
        slopes = (history.slopes[[*near, centre]] * self.scale).transpose(1, 0, 2) @ axes
        bends, errors = np.outer(np.arange(len(rises)) == 0, curvatures), history.errors[centre]
        return Neighbours(
            offsets[near], rises, slopes[:, :-1], slopes[:, -1], curvatures, bends, errors
        )


def is_promising(history: History, new: int) -> bool:
    """Whether a run is the best, or would be once it had been moved onto the constraints."""
    if history.failed[new] or new == history.best:
        return new == history.best
    slopes = np.linalg.norm(history.slopes[new] * history.width, axis=-1)
    distance = (history.shortfalls(history.values[new, 1:]) / (slopes[1:] + 1e-300)).sum()
    near = 0 < distance < FIRST_STEP and history.feasible[history.best]
    return bool(near and history.y[new] + slopes[0] * distance < history.y[history.best])

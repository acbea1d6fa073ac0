"""The best step on local models, within a trust region and the constraints."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .programs import Smooth, minimum
from .taylor import TaylorModels

# Standard deviations by which the objective is taken to be worse than its mean. Polynomials have
# spurious minima wherever they are unsure.
CAUTION = 0.5
ACCURACY = 1e-9  # of the gain that a step of the usual length would have
MET = 1e-6  # the share of a step by which SLSQP may miss a constraint that it has met
# SLSQP would lose a faint slope along a wall beside a strong one across it. So the objective only
# presses on each wall with up to so many times that slope, which has the same minimum.
FIRM = 30.0


@dataclass
class StepProblem:
    """Everything is about the offset u from the centre, in the axes of the models.

    Attributes:
        objective, limits: The models of the objective, and of the constraints.
        at_centre, equal, multipliers: The constraints' values, kinds and λ; each `(m,)`.
        pull: The Lagrangian's gradient, `(d,)`.
        bounds: For each input, the slope that a bound holds back, the distance to that bound, and
            its direction.
        walls: Their normals and distances: normals·u ≤ distances.
        last_length: That of the last step.
    """

    objective: TaylorModels
    limits: TaylorModels
    at_centre: NDArray
    equal: NDArray
    multipliers: NDArray
    pull: NDArray
    bounds: tuple[NDArray, NDArray, NDArray]
    walls: tuple[NDArray, NDArray]
    radius: float
    last_length: float

    def __post_init__(self) -> None:
        """SLSQP needs a guess at the step's `length`, and at the slope that it can follow."""
        (pushes, room, _), curvatures = self.bounds, self.objective.data.curvatures
        norms = np.linalg.norm([*self.objective.data.slope, *self.limits.data.slope], axis=-1)
        self.norms = np.where(norms, norms, 1)  # they turn values into distances
        binds = self.equal | (self.multipliers != 0) | (self.at_centre < 0)
        gaps = np.linalg.norm([*(self.at_centre / self.norms[1:])[binds], *room[pushes != 0]])
        newton = np.linalg.norm(self.pull / curvatures) if curvatures.all() else np.inf
        self.length = min(self.radius, 4 * self.last_length, float(newton + gaps) or np.inf)
        across = self.norms[0] * np.clip(gaps / self.length, 1e-12, 1)
        self._slope = np.linalg.norm(self.pull) + across

    @property
    def most_to_gain(self) -> float:
        """If the Lagrangian were as flat along its gradient as it is in any direction."""
        flattest = self.objective.data.curvatures.min()
        return float(self.pull @ self.pull / flattest / 2) if flattest else np.inf

    def change(self, u: NDArray) -> NDArray:
        """In the objective and in each constraint, `(1 + m,)`."""
        return np.concatenate([self.objective(u)[0], self.limits(u)[0]])

    def solved(self) -> NDArray:
        """The lowest point that meets the constraints, or else comes as near to them as any."""
        zero, none = np.zeros_like(self.pull), np.zeros(len(self.equal))
        if self._meets(step := self._lowest(zero, none), none):
            return step
        missed = self._shortfalls(nearest := self._least_infeasible(zero))
        return step if self._meets(step := self._lowest(nearest, missed), missed) else nearest

    def _constraints(self, u: NDArray) -> tuple[NDArray, NDArray]:
        """Their values and gradients, scaled so that a value is about a distance."""
        values, slopes = self.limits(u)
        return (self.at_centre + values) / self.norms[1:], slopes / self.norms[1:, None]

    def _shortfalls(self, u: NDArray) -> NDArray:
        """The signed amounts by which the scaled constraints are missed."""
        return self._missed(self._constraints(u)[0])

    def _missed(self, values: NDArray) -> NDArray:
        return np.where(self.equal, values, np.minimum(values, 0))

    def _meets(self, u: NDArray, allowed: NDArray) -> bool:
        excess = np.abs(self._shortfalls(u)) - np.abs(allowed)
        return bool(excess.max(initial=0) <= MET * self.length)

    def _lowest(self, start: NDArray, allowed: NDArray) -> NDArray:
        def functions(u: NDArray) -> tuple[NDArray, NDArray]:
            (value, slope), (values, slopes) = self.objective(u, CAUTION), self._constraints(u)
            value = (value - relief @ u - reliefs @ values) / self._slope
            slope = (slope - relief - reliefs @ slopes) / self._slope
            return np.concatenate([value, values - allowed]), np.concatenate([slope, slopes])

        (pushes, _, directions), firm = self.bounds, FIRM * self._slope
        relief = _beyond(pushes, firm) @ directions
        reliefs = _beyond(self.multipliers * self.norms[1:], firm)
        bending = self.objective.data.curvatures * self.length / self._slope
        return self._within_walls(functions, self.equal, start, bending)

    def _least_infeasible(self, start: NDArray) -> NDArray:
        """Linear constraints that are met stay so."""

        def functions(u: NDArray) -> tuple[NDArray, NDArray]:
            values, slopes = self._constraints(u)
            missed = self._missed(values)
            value, slope = missed @ missed / size, 2 * missed @ slopes / size
            return np.append(value, values[kept]), np.vstack([slope, slopes[kept]])

        at_start = np.abs(self._shortfalls(start))
        kept = self.limits.is_linear & (at_start <= MET * self.length)
        size = np.linalg.norm(at_start) or self.length
        return self._within_walls(functions, self.equal[kept], start, 0)

    def _within_walls(
        self, functions: Smooth, equal: NDArray, start: NDArray, bending: NDArray | float
    ) -> NDArray:
        def walled(u: NDArray) -> tuple[NDArray, NDArray]:
            values, slopes = functions(u)
            room = distances - normals @ u, [(self.radius - u @ u / self.radius) / 2]
            slopes = np.concatenate([slopes, -normals, -u[None] / self.radius])
            return np.concatenate([values, *room]) / self.length, slopes / self.length

        normals, distances = self.walls
        scale = self.length / np.sqrt(bending + self.length / self.radius)
        step = minimum(walled, np.pad(equal, (0, len(distances) + 1)), start, scale, ACCURACY)
        return step * self.radius / max(self.radius, float(np.linalg.norm(step)))


def _beyond(x: NDArray, limit: float) -> NDArray:
    return x - np.clip(x, -limit, limit)

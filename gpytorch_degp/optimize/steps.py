"""The best step on local models, within a trust region and the constraints."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from .taylor import TaylorModel

# Standard deviations by which the objective and the inequalities are taken to be worse than their
# means. Polynomials have spurious minima wherever they are unsure.
CAUTION = 0.5
MET = 1e-6  # the share of a step by which SLSQP may miss a constraint that it has met

Smooth = Callable[[NDArray], tuple[NDArray, NDArray]]
"""Gives values, and their gradients."""


@dataclass
class StepProblem:
    """Everything is about the offset u from the centre, in the axes of the models.

    Attributes:
        models: Of the objective, and then of the constraints.
        at_centre: The constraints' values, `(m,)`.
        equal: Which of them are equalities, `(m,)`.
        normals, distances: Walls, normals·u ≤ distances, from bounds and failed runs.
        length: A guess at the step's length, to scale by.
    """

    models: list[TaylorModel]
    at_centre: NDArray
    equal: NDArray
    normals: NDArray
    distances: NDArray
    radius: float
    length: float

    def __post_init__(self) -> None:
        self.norms = np.array([np.linalg.norm(model.slope) or 1.0 for model in self.models])

    def constraints(self, u: NDArray) -> tuple[NDArray, NDArray]:
        """Their values and gradients, scaled so that a value is about a distance."""
        found = [
            m(u, 0 if equal else -CAUTION)
            for m, equal in zip(self.models[1:], self.equal, strict=True)
        ]
        values = self.at_centre + np.array([value for value, _ in found])
        slopes = np.array([slope for _, slope in found]).reshape(len(found), len(u))
        return values / self.norms[1:], slopes / self.norms[1:, None]

    def shortfalls(self, u: NDArray) -> NDArray:
        """The signed amounts by which the scaled `constraints` are missed."""
        values = self.constraints(u)[0]
        return np.where(self.equal, values, np.minimum(values, 0))

    def solved(self) -> NDArray:
        """The lowest point that meets the constraints, or else the one that comes nearest."""
        zero = np.zeros_like(self.models[0].slope)
        if self._is_met(step := self._descent(self._objective, zero, constrained=True)):
            return step
        nearest = self._descent(self._infeasibility, zero, constrained=False)
        if not self._is_met(nearest):
            return nearest
        step = self._descent(self._objective, nearest, constrained=True)
        return step if self._is_met(step) else nearest

    def _is_met(self, u: NDArray) -> bool:
        return bool(np.abs(self.shortfalls(u)).max(initial=0) <= MET * self.length)

    def _objective(self, u: NDArray) -> tuple[NDArray, NDArray]:
        value, slope = self.models[0](u, CAUTION)
        return value / self.norms[0], slope / self.norms[0]

    def _infeasibility(self, u: NDArray) -> tuple[NDArray, NDArray]:
        missed = self.shortfalls(u)
        size = np.linalg.norm(self.shortfalls(0 * u)) or self.length
        return missed @ missed / size, 2 * missed @ self.constraints(u)[1] / size

    def _some_constraints(self, rows: NDArray, u: NDArray) -> tuple[NDArray, NDArray]:
        values, slopes = self.constraints(u)
        return values[rows], slopes[rows]

    def _walls(self, u: NDArray) -> tuple[NDArray, NDArray]:
        values = np.append(
            self.distances - self.normals @ u, (self.radius - u @ u / self.radius) / 2
        )
        return values, -np.vstack([self.normals, u / self.radius])

    def _descent(self, objective: Smooth, start: NDArray, constrained: bool) -> NDArray:
        # SLSQP starts from the identity as its Hessian, so that is what the scaling aims at.
        bending = self.models[0].data.curvatures * self.length / self.norms[0]
        scale = self.length / np.sqrt(bending * constrained + self.length / self.radius)

        def scaled(function: Smooth) -> tuple[Callable, Callable]:
            @lru_cache(1)
            def both(key: bytes) -> tuple[NDArray, NDArray]:
                values, slopes = function(np.frombuffer(key) * scale)
                return values / self.length, slopes * scale / self.length

            return lambda y: both(y.tobytes())[0], lambda y: both(y.tobytes())[1]

        kinds: list[tuple[str, Smooth]] = [("ineq", self._walls)]
        for kind, rows in (("ineq", ~self.equal), ("eq", self.equal)) if constrained else ():
            if rows.any():
                kinds.append((kind, partial(self._some_constraints, rows)))
        keys = "type", "fun", "jac"
        constraints = [dict(zip(keys, (kind, *scaled(f)), strict=True)) for kind, f in kinds]
        fun, jac = scaled(objective)
        options = {"ftol": 1e-12, "maxiter": 100}
        with np.errstate(all="ignore"):  # its line search may go where the polynomials overflow
            result = minimize(
                fun, start / scale, (), "SLSQP", jac, constraints=constraints, options=options
            )
        step = np.nan_to_num(result.x * scale, posinf=0, neginf=0)
        return step * self.radius / max(self.radius, float(np.linalg.norm(step)))

"""Preconditioned conjugate gradients, for more rows than a dense matrix can hold."""

import warnings
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from .cholesky import NUGGET, factorise, padding, whiten
from .memory import require_memory
from .products import Linear, multiplier, symmetric
from .solver import Evidence, Factors, Solver, System
from .span import exact_solver

NUGGET_PER_POINT = 2e-14  # rounding error in the products grows with the points
# Relative residuals. The prior's scale can dwarf the data's, so iterations aim low. Once they have
# finished, what is left is the rounding error of the products, which no solver avoids.
TARGET, TOLERANCE, ROUNDING_TOLERANCE = 1e-9, 1e-6, 1e-4
MAX_ITERATIONS = 1000
RANK = 2000
SUBSET_ROWS = 3200  # up to here, exact training takes no longer than a minute or two
PIVOTS_PER_ROUND = 100


class ConvergenceWarning(UserWarning):
    """Conjugate gradients stopped before the residual reached its tolerance."""


class ConjugateGradients(Solver):
    """O(n²d) time per iteration for first derivatives, and O(n² + N × rank) memory.

    Attributes:
        residual: The largest relative residual of any solve so far, with K scaled to unit diagonal.
    """

    residual: float

    def __init__(self, system: System) -> None:
        super().__init__(system)
        data = system.data
        pairs = 3 * len(data.points) ** 2 * (data.max_order == 1)  # the tables of the products
        require_memory(pairs + RANK * len(data), data, 'solver="vecchia"')
        self.residual = 0.0
        self._prior = system.covariance.variances(system.data.blocks)
        nugget = max(NUGGET, NUGGET_PER_POINT * len(system.data.points))
        self._padding = padding(system.noise, self._prior, nugget)
        self._scale = (self._prior + self._padding).rsqrt()
        self._product = multiplier(system)

    def evidence(self, B: Tensor) -> Evidence:
        raise NotImplementedError("Iterations give no determinant; models use a subset's.")

    def solve(self, B: Tensor) -> Tensor:
        return symmetric(self._solve, B)

    def explained(self, B: Tensor) -> Factors:
        """The true error covariance of the weights that were found, so never too sure."""
        weights = self.solve(B)
        return [(weights, B), (B - symmetric(self._multiply, weights), weights)]

    def improves_on_subset(self, residual: Tensor, weights: Tensor) -> bool:
        """Whether `weights` clearly match the rows better than the exact solution on a subset.

        Rounding, a nugget or too few iterations can all prevent that. Any values are the judge.
        """
        if len(data := self.system.data) <= SUBSET_ROWS:
            return True
        both = torch.stack([weights, self._start(residual[None])[0]])
        errors = (residual - self._product(both) - self.system.noise * both) * self._scale
        own, subset = (errors[:, data.orders == 0] if data.valued_points else errors).norm(dim=-1)
        return bool(own < subset / 2 or own < TARGET * (residual * self._scale).norm())

    def _multiply(self, V: Tensor) -> Tensor:
        return self._product(V) + self._padding * V

    def _solve(self, B: Tensor) -> Tensor:
        def multiply(V: Tensor) -> Tensor:
            return self._multiply(V * self._scale) * self._scale

        problem = B * self._scale, self._start(B) / self._scale
        solution, residual, finished = _conjugate_gradients(
            multiply, self._preconditioner, *problem
        )
        self.residual = max(self.residual, residual)
        if not residual <= (tolerance := ROUNDING_TOLERANCE if finished else TOLERANCE):
            warnings.warn(
                f"The iterative solver has not converged: the relative residual is "
                f"{residual:.1e}, above {tolerance:.0e}. Predictions are less accurate than the "
                "exact model's, and variances are larger.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return solution * self._scale

    def _start(self, B: Tensor) -> Tensor:
        """The exact solution on a subset. Under the prior, iterations only improve on it."""
        start = torch.zeros_like(B)
        if len(self.system.data) > SUBSET_ROWS:
            rows, solver = self._subset
            start[:, rows] = solver.solve(B[:, rows])
        return start

    @cached_property
    def _subset(self) -> tuple[Tensor, Solver]:
        system, mask = self.system, self.system.data.sample(SUBSET_ROWS)
        rows = system.data.selection(mask)
        part = replace(system, data=system.data.select(mask), noise=self._padding[rows])
        return rows, exact_solver(part)

    @cached_property
    def _preconditioner(self) -> "_LowRankInverse":
        """From a randomly pivoted partial Cholesky factor (Chen, Epperly, Tropp, Webber 2023)."""
        data, covariance, scale = self.system.data, self.system.covariance, self._scale
        generator = torch.Generator(scale.device).manual_seed(0)
        F = scale.new_zeros(min(RANK, len(data)), len(data))
        left, floor = self._prior * scale**2, self._padding * scale**2
        unused = torch.ones_like(left)
        for start in range(0, len(F), PIVOTS_PER_ROUND):
            count = min(PIVOTS_PER_ROUND, len(F) - start)
            pivots = torch.multinomial((left + floor) * unused, count, generator=generator)
            rows = data.rows(pivots[:, None])
            part = torch.cat([covariance.cross(p, data.blocks) for p in rows.split(10)])
            part = part * scale * scale[pivots, None] - F[:start, pivots].mT @ F[:start]
            L, _ = factorise(part[:, pivots], floor[pivots], torch.ones_like(floor[pivots]), 1e-15)
            F[start : start + count] = new = whiten(part.mT, L).mT
            left = (left - new.square().sum(0)).clamp_min(0)
            unused[pivots] = 0
        return _LowRankInverse(F, floor + left.mean())


class _LowRankInverse:
    """V → V(FᵀF + diag(rest))⁻¹, by Woodbury's identity. It overwrites F."""

    def __init__(self, F: Tensor, rest: Tensor) -> None:
        self.scale = rest.rsqrt()
        self.F = F.mul_(self.scale)
        beside = torch.ones_like(F[:, 0]).diag()
        for _pass in range(2):  # after one pass, rounding can leave the inverse indefinite
            gram = F @ F.mT + beside @ beside.mT
            L, _ = factorise(gram, torch.zeros_like(gram[0]), gram.diagonal().clone(), 1e-14)
            for part in (*F.split(4096, -1), beside):
                part.copy_(whiten(part.mT, L).mT)

    def __call__(self, V: Tensor) -> Tensor:
        V = V * self.scale
        return (V - V @ self.F.mT @ self.F) * self.scale


def _conjugate_gradients(
    multiply: Linear, precondition: Linear, B: Tensor, start: Tensor
) -> tuple[Tensor, float, bool]:
    """The solution for each row of B, the largest relative residual, and whether all finished."""
    tiny = torch.finfo(B.dtype).tiny
    size = B.abs().amax(-1, keepdim=True).clamp_min(tiny)
    B = B / size
    norm = B.norm(dim=-1).clamp_min(1)
    x = start / size
    r = B - multiply(x)
    direction = precondition(r)
    energy = (r * direction).sum(-1, keepdim=True)
    for _ in range(MAX_ITERATIONS):
        active = (r.norm(dim=-1) > TARGET * norm).nonzero()[:, 0]
        if not len(active):
            break
        p = direction[active]
        Kp = multiply(p)
        step = energy[active] / (p * Kp).sum(-1, keepdim=True)
        x[active] += step * p
        r[active] = rest = r[active] - step * Kp
        z = precondition(rest)
        new_energy = (rest * z).sum(-1, keepdim=True)
        direction[active] = z + new_energy / energy[active] * p
        energy[active] = new_energy
    residual = max(((B - multiply(x)).norm(dim=-1) / norm).tolist(), default=0.0)
    return x * size, residual, not len(active)

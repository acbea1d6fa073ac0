"""Preconditioned conjugate gradients, for more rows than a dense matrix can hold."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .batches import batch_length, batch_of, cells_at
from .cholesky import NUGGET, padding
from .memory import require_memory
from .preconditioner import RANK, Preconditioner
from .products import Linear, multiplier, symmetric
from .solver import Evidence, Factors, Solver, System
from .span import exact_solver

NUGGET_PER_POINT = 2e-14  # rounding error in the products grows with the points
# Relative residuals. The prior's scale can dwarf the data's, so iterations aim low. Once they have
# finished, what is left is the rounding error of the products, which no solver avoids.
TARGET, TOLERANCE, ROUNDING_TOLERANCE = 1e-9, 1e-6, 1e-4
MAX_ITERATIONS = 1000
SUBSET_ROWS = 3200  # up to here, exact training takes no longer than a minute or two
EXCESS = 0.05  # of a variance, by which it may err on the wide side
NEIGHBOUR_ROWS = 400  # from which the iterations for a variance may start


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
        require_memory(pairs + 2 * RANK * len(data), data, 'solver="vecchia"')
        self.residual = 0.0
        prior = self.prior_variances()
        nugget = max(NUGGET, NUGGET_PER_POINT * len(system.data.points))
        self._padding = padding(system.noise, prior, nugget)
        self._scale = (prior + self._padding).rsqrt()
        self._product = multiplier(system)

    def evidence(self, B: Tensor) -> Evidence:
        raise NotImplementedError("Iterations give no determinant; models use a subset's.")

    def solve(self, B: Tensor) -> Tensor:
        return symmetric(self._solve, B)

    def explained(self, B: Tensor, prior: Callable[[], Tensor] | None = None) -> Factors:
        """The true error covariance of the weights that were found, so never too sure."""
        if prior and len(B) and len(self.system.data) > SUBSET_ROWS and not B.requires_grad:
            weights, residual = self._nearly(B, prior())
            return [(weights, B), (residual, weights)]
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

    def _scaled_product(self, V: Tensor) -> Tensor:
        return self._multiply(V * self._scale) * self._scale

    def _solve(self, B: Tensor) -> Tensor:
        def is_unfinished(progress: _Progress) -> Tensor:
            return progress.residual.norm(dim=-1) > TARGET * norm

        size = (B * self._scale).abs().amax(-1, keepdim=True).clamp_min(torch.finfo(B.dtype).tiny)
        B, start = B * self._scale / size, self._start(B) / self._scale / size
        norm, multiply = B.norm(dim=-1).clamp_min(1), self._scaled_product
        found = _conjugate_gradients(multiply, self._preconditioner, B, start, is_unfinished)
        residual = max(((B - multiply(found.x)).norm(dim=-1) / norm).tolist(), default=0.0)
        finished = not is_unfinished(found).any()
        self.residual = max(self.residual, residual)
        if not residual <= (tolerance := ROUNDING_TOLERANCE if finished else TOLERANCE):
            warnings.warn(
                f"The iterative solver has not converged: the relative residual is "
                f"{residual:.1e}, above {tolerance:.0e}. Predictions are less accurate than the "
                "exact model's, and variances are larger.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return found.x * size * self._scale

    @torch.no_grad()
    def _nearly(self, B: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
        """Weights whose error variance is about `EXCESS` above the least, and their residual."""

        def is_unfinished(progress: _Progress) -> Tensor:
            variance = prior - torch.linalg.vecdot(progress.x, scaled + progress.residual)
            return progress.energy > EXCESS * variance.maximum(NUGGET * prior)

        near, spread, scaled = self._from_neighbours(B), self._start(B), B * self._scale
        start = near.where(torch.linalg.vecdot(near - spread, B)[:, None] > 0, spread) / self._scale
        operators = self._scaled_product, self._preconditioner
        found = _conjugate_gradients(*operators, scaled, start, is_unfinished)
        return found.x * self._scale, found.residual / self._scale

    def _from_neighbours(self, B: Tensor) -> Tensor:
        """For each line of covariances, the solution on the points that it has most with."""
        data, weights = self.system.data, torch.zeros_like(B)
        shares = B.new_zeros(len(B), len(data.points))
        shares.index_add_(1, data.point, (B * self._scale) ** 2)
        count = max(NEIGHBOUR_ROWS * len(data.points) // len(data), 1)
        cells = cells_at(data, shares.topk(count).indices)
        system = replace(self.system, noise=self._padding)
        for lines in torch.arange(len(B), device=B.device).split(batch_length(system, cells)):
            batch = batch_of(system, cells[lines])
            solved = batch.solve(B[lines].gather(1, batch.index)[:, None])[:, 0]
            weights[lines] = weights[lines].scatter_add(1, batch.index, solved)
        return weights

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
    def _preconditioner(self) -> Preconditioner:
        return Preconditioner(self.system, self._scale, self._padding * self._scale**2)


class _Progress(NamedTuple):
    """Of conjugate gradients on xK = b. Each has a line for each b."""

    x: Tensor
    residual: Tensor  # b − xK
    energy: Tensor  # the residual's squared norm under the preconditioner, (c,)


def _conjugate_gradients(
    multiply: Linear,
    precondition: Linear,
    B: Tensor,
    x: Tensor,
    is_unfinished: Callable[[_Progress], Tensor],
) -> _Progress:
    """From the start `x`, which it overwrites."""
    r = B - multiply(x)
    direction = precondition(r)
    progress = _Progress(x, r, energy := torch.linalg.vecdot(r, direction))
    for _ in range(MAX_ITERATIONS):
        if not len(active := is_unfinished(progress).nonzero()[:, 0]):
            break
        p = direction[active]
        Kp = multiply(p)
        step = (energy[active] / torch.linalg.vecdot(p, Kp))[:, None]
        x[active] += step * p
        r[active] = rest = r[active] - step * Kp
        z = precondition(rest)
        new_energy = torch.linalg.vecdot(rest, z)
        direction[active] = z + (new_energy / energy[active])[:, None] * p
        energy[active] = new_energy
    return progress

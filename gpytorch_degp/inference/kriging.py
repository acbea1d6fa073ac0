"""The posterior of the kernel's own function, straight from a solver."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial, reduce
from itertools import starmap

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.spacing import folds_of
from ..kernels.covariance import Covariance, Pairing
from ..kernels.features import random_features
from ..operators.calculus import Function, applied_flat
from ..operators.rows import Rows, piece_size
from ..operators.sums import Parts
from ..prior.prior import Prior
from ..solvers.cholesky import gram_factor, solve_with, whiten
from ..solvers.solver import Factors, Solver
from .gaussian import Joint
from .process import HeldOutValues, Paths, Process, weighted_sums
from .smoothing import FLOOR, HARMLESS, SAMPLED_FLOOR, levelled
from .written_out import PointMean, WrittenOut, is_written_out

MAX_UPDATES = 50  # past this, a chain of updates costs more than a new factor
# Entries of a covariance, and steps of a solve. Past these, the time is no longer mostly Python's.
FEW_ENTRIES, FEW_STEPS = 2**18, 2**26
FEATURES = 4096  # random ones, in each pathwise sample


class FittedTrend:
    """The prior mean, with any `Trend` fitted by generalised least squares."""

    def __init__(self, prior: Prior, solver: Solver) -> None:
        vectors = prior.vectors(solver.system.data)
        solved = solver.solve(vectors)
        self.prior, self.size = prior, len(vectors) - 1
        self.basis, self.solved_basis = vectors[1:], solved[1:]
        self.factor = gram_factor(self.basis @ self.solved_basis.mT)
        projection = vectors[:1] @ self.solved_basis.mT
        self.coefficients = solve_with(projection, self.factor)[0]
        self.residual = vectors[0] - self.coefficients @ self.basis
        self.solved_residual = solved[0] - self.coefficients @ self.solved_basis

    def mean(self, rows: Rows) -> Tensor:
        return self.prior.mean(rows) + self.prior.basis(rows) @ self.coefficients


class Solved(Process):
    """The mean is linear in the data of `solver`. Subclasses say how."""

    def __init__(
        self,
        prior: Prior,
        solver: Solver,
        unexplained: Covariance | None = None,
        kernel: Covariance | None = None,
    ) -> None:
        kernel = kernel or solver.system.covariance
        super().__init__(prior, kernel, unexplained or kernel)
        self.solver, self.data, self.trend = solver, solver.system.data, FittedTrend(prior, solver)

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        return self.prior.noise.of_new(rows, self.solver.system, stated_too)

    def held_out(self) -> HeldOutValues:
        folds = folds_of(self.data, self.prior.scaling.span)
        found = self.solver.held_out(self.prior.vectors(self.data), folds)
        return self._held_out(self.data, found.errors, found.variances)

    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        return piece_size((len(self.data) + features) * rows.batch_shape.numel(), rows.X.device)

    def _held_out(self, data: Dataset, errors: Tensor, variances: Tensor) -> HeldOutValues:
        rows = (data.orders == 0).nonzero()[:, 0]
        parts = data.values, self.prior.output.forward(data)[0] - errors, variances
        return HeldOutValues(data.points[data.point[rows]], *(part[rows] for part in parts))

    def _prior_paths(self, shape: torch.Size) -> tuple[Function, Tensor, Tensor]:
        """Random features; each path's amplitudes for them; and its noisy results at the data."""
        noise = self.solver.system.noise
        features = random_features(self.solver.system.covariance, self.data.points, FEATURES)
        amplitudes = noise.new_empty(shape.numel(), FEATURES).normal_()
        pieces = (piece for block in self.data.blocks for piece in block.split(512))
        data = torch.cat(
            [applied_flat(lambda X: features(X) @ amplitudes.mT, p) for p in pieces]
        ).mT
        return features, amplitudes, data + noise.sqrt() * torch.randn_like(data)

    def _matheron(self, table: Callable[[Rows], list[Tensor]], weights: Tensor) -> Paths:
        """The mean, plus the error that it would make on a prior sample: `table` by `weights`."""
        return lambda rows: self.mean(rows) + weighted_sums(torch.cat(table(rows), -1), weights)

    def _rounding(self, weights: Tensor) -> float:
        """Of a sum of covariances with the data times `weights`, `(..., N)`; 0 if harmless."""
        if not len(self.data):
            return 0.0
        sizes = self.solver.prior_variances().sqrt()
        value = self.kernel.diagonal(Rows(self.data.points)).max().sqrt()
        error = torch.finfo(sizes.dtype).eps * value * (weights.abs() @ sizes).max()
        spread = self.prior.noise.size[0] / self.prior.scaling.y_std
        return float(error.where(error > HARMLESS * spread, 0))


class Kriging(Solved):
    """μ = m + hᵀβ + k*ᵀK⁻¹(y − m − Hβ)."""

    def __init__(self, prior: Prior, solver: Solver) -> None:
        data, general = solver.system.data, solver.system.covariance
        quick = WrittenOut(prior, data) if is_written_out(prior, data) else None
        super().__init__(prior, solver, kernel=_Quick(general, quick) if quick else general)
        weights, self._explained = self.trend.solved_residual, solver.explained
        self.updates_left = MAX_UPDATES if solver.keeps_factor else 0
        self.rounding = self._rounding(weights)
        self._weighted_blocks = cache(partial(_combined_blocks, data, weights))
        self._sampled_floor = SAMPLED_FLOOR * float(prior.noise.size[0] / prior.scaling.y_std) ** 2
        self._written_out = quick and quick.weighted(weights, self.rounding)

    def mean(self, rows: Rows) -> Tensor:
        if _is_for_botorch(rows) and (quick := self._written_out_for(rows)):
            return self._mean_from(quick, rows.X, quick.cross(rows.X))
        total = self.trend.mean(rows)
        for block, weights in self._weighted_blocks():
            total = total + self.kernel.matrix(rows, block) @ weights
        return total

    def mean_of_values(self, rows: Rows) -> Tensor:
        quick = None if _is_for_botorch(rows) or rows.width > 1 else self._written_out
        # Without terms in single inputs, the general way is a few matrix products.
        return quick.values(rows.X) if quick and quick.has_single_inputs else self.mean(rows)

    def explained(self, rows: Rows) -> Factors:
        quick = self._written_out_for(rows) if _is_for_botorch(rows) else None
        return (self._quickly(quick, rows.X) if quick else self._crossed(rows))[1]

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        if quick := self._written_out_for(rows):
            mean, factors = self._quickly(quick, rows.X)
            left = quick.variance - reduce(torch.add, starmap(torch.linalg.vecdot, factors))
            if left.requires_grad:
                if self.rounding and self.solver.keeps_factor:
                    steady = quick.steady_variance(rows.X.detach(), self.solver.solve)
                    left = left + (steady - left.detach())
                return mean, levelled(left[..., None, None], FLOOR * quick.variance)[..., 0, 0]
            return mean, torch.clamp_min(left, torch.finfo(mean.dtype).eps * quick.variance)
        cross, factors = self._crossed(rows)
        shift = (cross @ self.trend.solved_residual).view(*rows.batch_shape, rows.size)
        return self.trend.mean(rows) + shift, self._variance(rows, factors)

    def variance(self, rows: Rows) -> Tensor:
        return self.moments(rows)[1] if self._written_out_for(rows) else super().variance(rows)

    def joint(self, rows: Rows) -> Joint:
        if not (quick := self._written_out_for(rows, others=rows.size)):
            return super().joint(rows)
        mean, factors = self._quickly(quick, rows.X)
        prior = quick.among(rows.X) if rows.size > 1 else quick.variance
        covariance = prior - reduce(torch.add, (left @ right.mT for left, right in factors))
        if covariance.requires_grad:
            covariance = levelled(covariance, max(FLOOR * quick.variance, self._sampled_floor))
        return Joint(mean, covariance, torch.full_like(mean, quick.variance))

    def is_quick(self, rows: Rows) -> bool:
        steps = rows.X.shape[:-1].numel() * len(self.data) ** 2
        return self.solver.keeps_factor and steps < FEW_STEPS and bool(self._written_out_for(rows))

    def _with_slopes(self, X: Tensor) -> tuple[Tensor, Tensor]:
        if not (quick := self._written_out_for(Rows(X))):
            return super()._with_slopes(X)
        return quick.plain_mean(X)

    def _written_out_for(self, rows: Rows, others: int = 0) -> WrittenOut | None:
        """If it is quicker to pair these rows with the data's points and so many `others`."""
        if not (self._written_out and rows.are_values and rows.width == 1):
            return None
        most = FEW_ENTRIES * (4 if others else 1)  # the general way is slow for batches of pairs
        if not others:  # with most of the slopes, the data has as many rows as the tables
            most = max(most, 2 * rows.X.shape[:-1].numel() * len(self.data))
        is_few = 0 < rows.X.numel() * (len(self.data.points) + others) <= most
        return self._written_out if is_few else None

    def _quickly(self, quick: WrittenOut, X: Tensor) -> tuple[Tensor, Factors]:
        """The mean, and what is `explained`."""
        flat = (cross := quick.cross(X)).flatten(0, -2)
        factors = [
            (a.reshape(*X.shape[:-1], -1), b.reshape(*X.shape[:-1], -1))
            for a, b in self._explained(flat, lambda: flat.new_full((len(flat),), quick.variance))
        ]
        return self._mean_from(quick, X, cross), factors

    def _mean_from(self, quick: WrittenOut, X: Tensor, cross: Tensor) -> Tensor:
        plain = quick.mean(X) + cross @ self.trend.solved_residual
        if not (self.rounding and plain.requires_grad):  # no optimiser is at work
            return plain
        return plain + (quick.steady_mean(X.detach())[0] - plain.detach())

    def _crossed(self, rows: Rows) -> tuple[Tensor, Factors]:
        """The covariances of the `unbatched` rows with the data, and what that explains."""
        flat = rows.unbatched()
        cross = self.kernel.cross(flat, self.data.blocks)
        factors = self._explained(cross, lambda: self.kernel.diagonal(flat))
        if self.trend.size:
            gap = self.prior.basis(flat) - cross @ self.trend.solved_basis.mT
            white = whiten(gap, self.trend.factor)
            factors.append((-white, white))
        shape = (*rows.batch_shape, rows.size)
        return cross, [(a.unflatten(0, shape), b.unflatten(0, shape)) for a, b in factors]

    def sample_paths(self, shape: torch.Size) -> Paths:
        def table(rows: Rows) -> list[Tensor]:
            cross = self.kernel.cross(rows, self.data.blocks)
            return [applied_flat(features, rows), cross, self.prior.basis(rows)]

        (features, amplitudes, data), trend = self._prior_paths(shape), self.trend
        shift = solve_with(data @ trend.solved_basis.mT, trend.factor)
        weights = [amplitudes, -self.solver.solve(data - shift @ trend.basis), -shift]
        return self._matheron(table, torch.cat(weights, -1).view(*shape, -1))

    def traceable(self) -> Process:
        self._weighted_blocks()  # a trace must find them made
        kernel = self.solver.system.covariance
        return self._with(_written_out=None, kernel=kernel, unexplained=kernel)

    @cached_property
    @torch.no_grad()
    def point_mean(self) -> PointMean | None:  # type: ignore[override]
        return self._written_out.point_mean() if self._written_out else None


@torch.inference_mode(False)
@torch.no_grad()
def _combined_blocks(data: Dataset, weights: Tensor) -> list[tuple[Rows, Tensor]]:
    """A point's first-order rows add up to one operator, which saves a factor of d."""
    parts = weights.split([block.size for block in data.blocks])
    return [
        (block.combined(block.unflatten(w)[:, None]), w.new_ones(block.shape[0]))
        if len(block.slots) == 1
        else (block, w)
        for block, w in zip(data.blocks, parts, strict=True)
    ]


@dataclass
class _Quick(Covariance):
    """`general`, but written out for the small blocks of first order that BoTorch asks for."""

    general: Covariance
    written_out: WrittenOut

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        if self._is_quicker(a, b, pairing):
            return factor * self.written_out.block(a, b, pairing)
        return self.general.block(a, b, pairing, factor)

    def summed(self, a: Parts, b: Parts, pairing: Pairing, factor: Tensor | float) -> Tensor:
        if all(self._is_quicker(left.rows, right.rows, pairing) for left in a for right in b):
            return super().summed(a, b, pairing, factor)
        return self.general.summed(a, b, pairing, factor)

    def _is_quicker(self, a: Rows, b: Rows, pairing: Pairing) -> bool:
        if max(len(a.slots), len(b.slots)) > 1 or not (_is_for_botorch(a) or _is_for_botorch(b)):
            return False
        batch = max(a.X.shape[:-2].numel(), b.X.shape[:-2].numel())
        others = math.prod(b.shape) if pairing is Pairing.ALL else 1
        return 0 < batch * math.prod(a.shape) * others * a.X.shape[-1] <= FEW_ENTRIES


def _is_for_botorch(rows: Rows) -> bool:
    """Other calls may be steps towards a derivative, which must round as the rest of them do."""
    return rows.X.requires_grad or rows.X.ndim > 2

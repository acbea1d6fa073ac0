"""The posterior process, in the prior's units, for hyperparameters that no longer change."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ..rows import Rows, piece_size
from ..solvers.cholesky import cholesky, gram_factor, unwhiten, whiten
from ..solvers.dense import Dense
from ..solvers.solver import Factors, Solver
from .prior import Prior

MAX_UPDATES = 50  # past this, a chain of updates costs more than a new factor


class Predictor(ABC):
    """Subclasses give the mean, and the part of the prior covariance that the data explains.

    That part is taken from `unexplained`, which is the prior's `kernel` unless a subclass has
    already allowed for some data in it. In the user's units, a value is `offset` + `unit` ×
    its own.
    """

    batch_shape = torch.Size()
    requires_grad = False
    updates_left = 0
    rounding = 0.0  # the typical rounding error of a value's mean
    factorises_per_point = False  # then a variance adds little to the work for a mean

    def __init__(self, prior: Prior, solver: Solver) -> None:
        self.prior, self.solver, self.data = prior, solver, solver.system.data
        self.kernel = self.unexplained = solver.system.covariance
        self.offset, self.unit = prior.scaling.y_mean, prior.scaling.y_std

    @property
    def latent(self) -> "Predictor":
        """The posterior of the kernel's own function, before any output warp is undone."""
        return self

    @property
    def root(self) -> "Predictor":
        """The `latent` posterior from the model's own solver, before any update."""
        return self if self.latent is self else self.latent.root

    @abstractmethod
    def mean(self, rows: Rows) -> Tensor:
        """`(..., size)`."""

    @abstractmethod
    def explained(self, rows: Rows) -> Factors:
        """Prior minus posterior covariance: the left factors of one set by the right of another."""

    def variance(self, rows: Rows) -> Tensor:
        """`(..., size)`; no smaller than the rounding error of the difference."""
        prior = self.kernel.diagonal(rows)
        left = prior if self.unexplained is self.kernel else self.unexplained.diagonal(rows)
        explained = sum(torch.linalg.vecdot(*pair) for pair in self.explained(rows))
        return torch.maximum(left - explained, torch.finfo(prior.dtype).eps * prior.detach())

    def covariance(self, a: Rows, b: Rows, of_a: Factors, of_b: Factors) -> Tensor:
        """`(..., a.size, b.size)`, given what `explained` returns for each."""
        matrix = self.unexplained.matrix(a, b)
        for (left, _), (_, right) in zip(of_a, of_b, strict=True):
            matrix = matrix - torch.einsum("...ir,...jr->...ij", left, right)
        return matrix

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        """The variance of new measurements, `(..., size)`: as learned, or as like data has."""
        return self.prior.noise.of_new(rows, self.solver.system, stated_too)

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor) -> Tensor:
        """The quantile that a normal would have at `mean` + `reach`, in the user's units."""
        return mean + reach

    def _rounding(self, weights: Tensor) -> float:
        """Of a sum of covariances with the data times `weights`, `(..., N)`."""
        if not len(self.data):
            return 0.0
        sizes = self.kernel.variances(self.data.blocks).sqrt()
        value = self.kernel.diagonal(Rows(self.data.points)).max().sqrt()
        return float(torch.finfo(sizes.dtype).eps * value * (weights.abs() @ sizes).max())

    def piece_rows(self, rows: Rows) -> int:
        """How many of `rows` to work on at once."""
        return piece_size(len(self.data) * rows.batch_shape.numel(), rows.X.device)

    def in_pieces(self, fn: Callable[[Rows], Tensor], rows: Rows) -> Tensor:
        """`fn`, which gives `(..., size)`, with bounded working memory."""
        whole = rows if self.batch_shape else rows.unbatched()
        result, start = rows.X.new_empty(0), 0
        for piece in whole.split(self.root.piece_rows(whole)):
            part = fn(piece)
            # One array, filled in place: small results between freed pieces fragment the heap.
            result = result if start else part.new_empty(*part.shape[:-1], whole.size)
            result[..., start : start + piece.size] = part
            start += piece.size
        return result if self.batch_shape else result.unflatten(-1, (*rows.batch_shape, rows.size))


class Exact(Predictor):
    """Kriging: μ = m + hᵀβ + k*ᵀK⁻¹(y − m − Hβ)."""

    def __init__(self, prior: Prior, solver: Solver) -> None:
        super().__init__(prior, solver)
        self.updates_left = MAX_UPDATES if isinstance(solver, Dense) else 0
        self.trend = FittedTrend(prior, solver)
        self.rounding = self._rounding(self.trend.solved_residual)
        self._weighted_blocks = self._combined_blocks()

    def mean(self, rows: Rows) -> Tensor:
        total = self.trend.mean(rows)
        for block, weights in self._weighted_blocks:
            total = total + self.kernel.matrix(rows, block) @ weights
        return total

    def explained(self, rows: Rows) -> Factors:
        flat = rows.unbatched()
        cross = self.kernel.cross(flat, self.data.blocks)
        factors = self.solver.explained(cross)
        if self.trend.size:
            gap = self.prior.basis(flat) - cross @ self.trend.solved_basis.mT
            white = whiten(gap, self.trend.factor)
            factors.append((-white, white))
        shape = (*rows.batch_shape, rows.size)
        return [(left.unflatten(0, shape), right.unflatten(0, shape)) for left, right in factors]

    def _combined_blocks(self) -> list[tuple[Rows, Tensor]]:
        """A point's first-order rows add up to one operator, which saves a factor of d."""
        blocks = self.data.blocks
        weights = self.trend.solved_residual.split([block.size for block in blocks])
        return [
            (block.combined(block.unflatten(w)[:, None]), w.new_ones(block.shape[0]))
            if len(block.slots) == 1
            else (block, w)
            for block, w in zip(blocks, weights, strict=True)
        ]


class FittedTrend:
    """The prior mean, with any `Trend` fitted by generalised least squares."""

    def __init__(self, prior: Prior, solver: Solver) -> None:
        vectors = prior.vectors(solver.system.data)
        solved = solver.solve(vectors)
        self.prior, self.size = prior, len(vectors) - 1
        self.basis, self.solved_basis = vectors[1:], solved[1:]
        self.factor = gram_factor(self.basis @ self.solved_basis.mT)
        projection = vectors[:1] @ self.solved_basis.mT
        self.coefficients = unwhiten(whiten(projection, self.factor), self.factor)[0]
        self.residual = vectors[0] - self.coefficients @ self.basis
        self.solved_residual = solved[0] - self.coefficients @ self.solved_basis

    def mean(self, rows: Rows) -> Tensor:
        return self.prior.mean(rows) + self.prior.basis(rows) @ self.coefficients


class Conditioned(Predictor):
    """`base` given more data. Its factor stays, and gains a small Schur complement.

    Args:
        values: `(..., rows.size)`, in the prior's units; NaN if not observed.
        noise: Their variances.
    """

    def __init__(self, base: Predictor, rows: Rows, values: Tensor, noise: Tensor) -> None:
        super().__init__(base.prior, base.solver)
        self.base, self.rows, self.updates_left = base, rows, base.updates_left - 1
        self.kernel, self.offset, self.unit = base.kernel, base.offset, base.unit
        self.unexplained, self.rounding, self.variances = base.unexplained, base.rounding, noise
        self.batch_shape = torch.broadcast_shapes(
            base.batch_shape, rows.batch_shape, values.shape[:-1]
        )
        self.requires_grad = any(thing.requires_grad for thing in (base, rows, values, noise))
        seen = ~values.isnan()
        self.seen = values.new_ones(1) if seen.all() else seen.to(values)
        with torch.set_grad_enabled(self.requires_grad and torch.is_grad_enabled()):
            self.of_rows = base.explained(rows)
            matrix = base.covariance(rows, rows, self.of_rows, self.of_rows)
            matrix = matrix * self.seen[..., None] * self.seen[..., None, :]
            noise, prior = noise * self.seen, self.kernel.diagonal(rows) * self.seen
            matrix = matrix + torch.zeros_like(noise)[..., None]  # the noise may add a batch
            self.factor = cholesky(matrix, noise, prior)
            surprise = (values.nan_to_num() - base.mean(rows)) * self.seen
            self.surprise = whiten(surprise[..., None, :], self.factor)[..., 0, :]

    @property
    def root(self) -> Predictor:
        return self.base.root

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        return self.base.noise(rows, stated_too)

    def mean(self, rows: Rows) -> Tensor:
        gain = self.explained(rows)[-1][0]
        return self.base.mean(rows) + torch.einsum("...ir,...r->...i", gain, self.surprise)

    def explained(self, rows: Rows) -> Factors:
        factors = self.base.explained(rows)
        cross = self.base.covariance(rows, self.rows, factors, self.of_rows)
        gain = whiten(cross * self.seen[..., None, :], self.factor)
        return [*factors, (gain, gain)]


def conditioned(predictor: Predictor, rows: Rows, values: Tensor, variances: Tensor) -> Predictor:
    """`predictor` given `values` in the user's units, `(..., size)`, and NaN where unstated."""
    stated = variances * predictor.prior.noise.stated_inflation / predictor.unit**2
    noise = torch.where(stated.isnan(), predictor.noise(rows, stated_too=False), stated)
    values = (values - predictor.offset * rows.flatten(rows.value_part())) / predictor.unit
    return Conditioned(predictor, rows, values, noise)

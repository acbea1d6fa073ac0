"""Many small systems, each on a few of the data's points, factorised together."""

from functools import cached_property

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..operators.rows import piece_size
from .cholesky import NUGGET, factorise, gaussian_terms, solve_with, whiten
from .memory import require_memory
from .solver import HeldOut, System, by_folds
from .span import Reduced, is_reducible

COPIES = 8  # of a matrix, while it is put together


class Batch:
    """b systems of R rows each. Padding has no variance, and so takes no part.

    Args:
        cells: Their row numbers, `(b, points, operators)`, padded with −1.
    """

    def __init__(self, system: System, cells: Tensor) -> None:
        self.system, self.rows = system, system.data.rows(cells)
        self.index, self.real = cells.flatten(1).clamp_min(0), cells.flatten(1) >= 0

    def gather(self, B: Tensor) -> Tensor:
        """Each system's entries of B, `(c, N)` → `(b, c, R)`."""
        return (B[:, self.index] * self.real).transpose(0, 1)

    def terms(self, noise: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        """log|K|, `(b,)`, and BK⁻¹Bᵀ for B `(b, c, R)`; differentiable in everything."""
        return gaussian_terms(*self._parts(noise), B)

    def solve(self, B: Tensor) -> Tensor:
        """BK⁻¹ for B `(b, c, R)`; differentiable in B."""
        B = B * self.real[:, None]
        return solve_with(B, self._factor)

    def held_out(self, residual: Tensor, folds: Tensor) -> HeldOut:
        """As `Solver.held_out`, within each system. Everything is `(b, R)`."""
        return _held_out(self._factor, residual, folds.where(self.real, -1))

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _factor(self) -> Tensor:
        return factorise(*self._parts(self.system.noise), NUGGET)[0]

    def _parts(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count, size = self.index.shape
        require_memory(COPIES * count * size**2, self.system.data, "fewer neighbours")
        K = self.system.covariance.matrix(self.rows, self.rows)
        if not self.real.all():
            K = K * (self.real[:, None] & self.real[..., None])
        return K, noise[self.index] * self.real, K.diagonal(dim1=-2, dim2=-1).clone()


class SpanBatch(Batch):
    """For full gradients at fewer points than inputs, which are `Reduced` to the points' span."""

    def terms(self, noise: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
        return Reduced.of(self.system, self.rows.X, noise[self.index]).terms(B)

    def solve(self, B: Tensor) -> Tensor:
        return self._reduced.solve(B, self._factor)

    def held_out(self, residual: Tensor, folds: Tensor) -> HeldOut:
        """The values alone. Slopes outside the span say nothing about them."""
        n, width = self.rows.shape
        inside = self._reduced.split(residual[:, None])[0][:, 0]
        found = _held_out(self._factor, inside, folds[:, ::width].repeat_interleave(n + 1, -1))
        result = residual.new_full((3, *residual.shape), torch.nan)
        result[..., ::width] = torch.stack(found)[..., :: n + 1]
        return HeldOut(*result)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def _reduced(self) -> Reduced:
        return Reduced.of(self.system, self.rows.X, self.system.noise[self.index])

    def _parts(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self._reduced.inside


def batch_of(system: System, cells: Tensor) -> Batch:
    return (SpanBatch if is_reducible(system, cells) else Batch)(system, cells)


def batch_length(system: System, cells: Tensor) -> int:
    """How many systems like those of `cells` to work on at once."""
    _, n, width = cells.shape
    size = n * (n + 1 if is_reducible(system, cells) else width)
    return piece_size(2 * size * max(size, system.data.dim), cells.device)


def cells_at(data: Dataset, points: Tensor) -> Tensor:
    """The `cells` of a `Batch`, for each line of `points`, `(b, m)`, which is padded with −1."""
    cells = data.rows_by_point[points].where(points[..., None] >= 0, -1)
    real = cells >= 0
    cells = cells[:, : int(real.any(-1).sum(-1).max()), : int(real.sum(-1).max())]
    longest = int(real.sum((1, 2)).max())
    if cells[0].numel() <= 2 * longest:
        return cells
    # A few points have far more rows than the others, so each row gets a line to itself.
    return cells.flatten(1).sort(-1, descending=True).values[:, :longest, None]


def _held_out(L: Tensor, residual: Tensor, folds: Tensor) -> HeldOut:
    """With each system's folds numbered apart from those of the others."""
    white = whiten(torch.ones_like(residual).diag_embed(), L)
    weights = (white @ whiten(residual[:, None], L).mT).flatten()
    systems = torch.arange(len(folds), device=folds.device)[:, None]
    labels = (folds + systems * (folds.max() + 1)).where(folds >= 0, -1).flatten()

    def inverse_blocks(index: Tensor) -> Tensor:
        return (lines := white.flatten(0, 1)[index]) @ lines.mT

    found = by_folds(inverse_blocks, weights, labels, folds.shape[1])
    return HeldOut(*(part.view_as(residual) for part in found))

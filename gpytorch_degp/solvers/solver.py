"""The interface that every solver implements. Vectors lie along the last dimension."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset, pad_by
from ..kernels.covariance import Covariance
from ..operators.rows import piece_size
from .cholesky import gram_factor, solve_with, whiten

Factors = list[tuple[Tensor, Tensor]]
"""Pairs (left, right), each `(..., m, r)`, that stand for the matrix Σ left·rightᵀ."""


@dataclass(frozen=True)
class System:
    """K = cov(data, data) + diag(noise)."""

    covariance: Covariance
    data: Dataset
    noise: Tensor  # (N,), or (batch, N) for a batch of hyperparameters
    parameters: tuple[Tensor, ...]  # those of `covariance` that need gradients
    isotropic: bool  # whether a point's slopes all have the same ratio of noise to signal


class Evidence(NamedTuple):
    """The parts of a Gaussian log likelihood, for vectors B, `(c, N)`."""

    logdet: Tensor  # log|K|, (...)
    gram: Tensor  # BK⁻¹Bᵀ, (..., c, c)
    count: float  # type: ignore[assignment]  # N

    def least_squares(self) -> tuple[Tensor, Tensor]:
        """The first vector's fit by the others: rᵀK⁻¹r for what is left, and the coefficients."""
        gram = self.gram
        if gram.shape[-1] <= 2:  # no factor is needed, and a search's time is mostly overhead
            coefficients = gram[..., 0, 1:] / gram.diagonal(dim1=-2, dim2=-1)[..., 1:]
        else:
            factor = gram_factor(gram[..., 1:, 1:])
            coefficients = solve_with(gram[..., :1, 1:], factor)[..., 0, :]
        return gram[..., 0, 0] - (coefficients * gram[..., 0, 1:]).sum(-1), coefficients

    def loss(self, misfit: Tensor, variance: Tensor) -> Tensor:
        """Minus the log likelihood, less its constant, for rᵀK⁻¹r and with K times `variance`."""
        return (self.logdet + self.count * variance.log() + misfit / variance) / 2


class HeldOut(NamedTuple):
    """Each row, predicted without the rows of its fold. All are `(N,)`; NaN is not worked out."""

    errors: Tensor  # observed less predicted
    variances: Tensor  # of the errors, noise included
    misfits: Tensor  # their sum over a fold is the part of rᵀK⁻¹r that goes with it


class Solver(ABC):
    """Solves with one `System`. It factorises on first use."""

    keeps_factor = False  # if so, new rows can extend the factor for less than a new one costs
    residual: float | None = None  # the largest relative one so far, if it iterates

    def __init__(self, system: System) -> None:
        self.system = system

    @abstractmethod
    def evidence(self, B: Tensor) -> Evidence:
        """Differentiable in B, `(c, N)`, and in the system."""

    @abstractmethod
    def solve(self, B: Tensor) -> Tensor:
        """BK⁻¹ for B `(c, N)`; differentiable in B."""

    def explained(self, B: Tensor, prior: Callable[[], Tensor] | None = None) -> Factors:
        """BK⁻¹Bᵀ: the part of a prior covariance that the data accounts for.

        Args:
            prior: Gives that covariance's diagonal, `(c,)`, so that iterations know when to stop.
        """
        return [(B, self.solve(B))]

    def prior_variances(self) -> Tensor:
        """The diagonal of K without the noise, `(N,)`."""
        return self.system.covariance.variances(self.system.data.blocks)

    def misfit(self, vectors: Tensor) -> float:
        """rᵀK⁻¹r, for `vectors` as in `held_out`."""
        return float(self._projected(vectors).least_squares()[0])

    def held_out(self, vectors: Tensor, folds: Tensor) -> HeldOut:
        """For a fold b and Z = K⁻¹, the errors are Z_bb⁻¹(Zr)_b, with covariance Z_bb⁻¹.

        Args:
            vectors: r, and then the terms of a trend that each fold fits again, `(1 + p, N)`.
            folds: A label for each row, `(N,)`; −1 for rows that are never held out.
        """
        solved = self._solved_by_row(vectors)
        factor = gram_factor(vectors[1:] @ solved[1:].mT)
        trend = whiten(solved[1:].mT, factor)  # Z loses this times its transpose
        weights = solved[0] - trend @ (vectors[0] @ trend)

        def inverse_blocks(index: Tensor) -> Tensor:
            return self._inverse_blocks(index) - trend[index] @ trend[index].mT

        return by_folds(inverse_blocks, weights, folds, len(folds))

    def _detrended(self, vectors: Tensor) -> Tensor:
        """r, less the trend that all the data gives."""
        return vectors[0] - self._projected(vectors).least_squares()[1] @ vectors[1:]

    def _projected(self, vectors: Tensor) -> Evidence:
        """Without the determinant, and from the factor that solves share."""
        return Evidence(vectors.new_zeros(()), vectors @ self.solve(vectors).mT, 0)

    def _solved_by_row(self, B: Tensor) -> Tensor:
        """`solve`, with each entry from the model that predicts that row."""
        return self.solve(B)

    def _inverse_blocks(self, index: Tensor) -> Tensor:
        """K⁻¹ among the rows on each line of `index`, `(b, k)` → `(b, k, k)`."""
        unit = self.system.noise.new_zeros(index.numel(), len(self.system.data))
        factors = self.explained(unit.scatter_(1, index.reshape(-1, 1), 1))
        tables = [[side.unflatten(0, index.shape) for side in pair] for pair in factors]
        return torch.stack([left @ right.mT for left, right in tables]).sum(0)


def by_folds(
    inverse_blocks: Callable[[Tensor], Tensor], weights: Tensor, folds: Tensor, size: int
) -> HeldOut:
    """`Solver.held_out`, from Zr and from blocks of Z, for which each row takes `size` numbers."""
    result = torch.full_like(weights, torch.nan).repeat(3, 1)
    for cells in _fold_tables(folds, size):
        real, index = cells >= 0, cells.where(cells >= 0, cells[:, :1])
        block = inverse_blocks(index) * real[:, None] * real[..., None] + (~real).diag_embed()
        covariance = torch.linalg.inv_ex(block).inverse
        errors = (covariance @ (weights[index] * real)[..., None])[..., 0]
        variances = covariance.diagonal(dim1=-2, dim2=-1).abs()
        result[:, cells[real]] = torch.stack([errors, variances, errors * weights[index]])[:, real]
    return HeldOut(*result)


def _fold_tables(folds: Tensor, size: int) -> list[Tensor]:
    """Row numbers, one fold per line and padded with −1, in pieces of folds of a similar size."""
    rows = (folds >= 0).nonzero()[:, 0]
    rows = rows[folds[rows].argsort(stable=True)]
    counts = folds[rows].unique_consecutive(return_counts=True)[1]
    doublings = counts.repeat_interleave(counts).log2().long()
    tables = [
        pad_by(folds[part], part) for part in (rows[doublings == k] for k in doublings.unique())
    ]
    most = piece_size(size, folds.device)
    return [piece for table in tables for piece in table.split(max(1, most // table.shape[1]))]

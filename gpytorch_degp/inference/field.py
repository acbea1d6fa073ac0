"""One kernel for many outputs: a prediction is a weighted sum of the observed fields."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.spacing import folds_of
from ..operators.rows import Rows
from ..prior.prior import Prior
from ..solvers.cholesky import JITTER, NUGGET, factorise, unwhiten, whiten
from ..solvers.solver import Evidence, HeldOut
from .field_data import Fields
from .likelihood import Likelihood
from .written_out import crossing


@dataclass(frozen=True, eq=False)
class Pooled(Likelihood):
    """That of several `columns` of data, `(c, N)`, with one kernel and no mean.

    They count as one draw, whose misfit is their sum. The data's own values play no part.
    """

    columns: Tensor

    @property
    def pooled(self) -> Tensor:
        return self.columns

    def evidence(self, prior: Prior, vectors: Tensor) -> Evidence:
        logdet, gram, count = super().evidence(prior, self.columns)
        return Evidence(logdet, gram.diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None], count)

    @torch.no_grad()
    def held_out(self, prior: Prior, folds: Tensor) -> HeldOut:
        """Each error is the norm of the columns' errors."""
        errors, variances = _held_out(_factor(prior, self.data), folds)
        norms = (errors @ self.columns.mT).norm(dim=-1)
        return HeldOut(norms, variances, norms * torch.nan)

    def on(self, data: Dataset, rows: Tensor) -> Self:
        rows = self.data.selection(rows) if rows.dtype == torch.bool else rows
        return replace(self, data=data, columns=self.columns[:, rows])


class Weights(NamedTuple):
    """Of the N observed fields, in the predictions of some rows. Each may have a batch in front."""

    mean: Tensor  # (size, N)
    gaps: Tensor  # (members, size, N): how each member differs, times the root of its weight
    spread: Tensor  # the members' own variances, (size,), or covariance; for an output of scale 1

    def variances(self, matrix: Tensor, scales: Tensor) -> Tensor:
        """Of each row and output, `(..., size, m)`, with the members' disagreement."""
        found = self.spread[..., None] * scales
        for gap in self.gaps.unbind(-3):
            found = found + (gap @ matrix).square()
        return found


class FieldProcess:
    """The posterior of all the outputs, averaged over members that have no mean or output warp.

    With λ = K⁻¹k*, a member predicts λᵀD for the data D, `(N, m)`. Its errors have the covariance
    (k** − k*ᵀK⁻¹k*) B, where B = DᵀK⁻¹D/N is between the outputs. That is only used by its root.

    Args:
        members: Each one's weight, prior and calibration; the heaviest first.
        data: The rows of `fields`, in their canonical form.
        origins: As `Dataset.origins` gives them.
    """

    def __init__(
        self,
        members: Sequence[tuple[float, Prior, Tensor]],
        data: Dataset,
        origins: tuple[Tensor, Tensor],
        fields: Fields,
    ) -> None:
        self.members, self.data, self.origins, self.fields = members, data, origins, fields
        self.prior = members[0][1]
        self.factors = [_factor(prior, data) for _, prior, _ in members]
        self.kernels = [prior.covariance for _, prior, _ in members]
        self.crosses = [crossing(prior, data) for _, prior, _ in members]
        identity = torch.eye(len(data), dtype=data.values.dtype, device=data.values.device)
        # This times the fields' matrix is the root of B.
        self.root = self._listed(unwhiten(identity, self.factors[0])) / len(data) ** 0.5

    @cached_property
    def scales(self) -> Tensor:
        """The diagonal of B, `(m,)`."""
        return torch.cat([(self.root @ piece).square().sum(0) for piece in self.fields.pieces()])

    def mean_weights(self, rows: Rows) -> Tensor:
        """`Weights.mean` alone."""
        return self._mixed([unwhiten(white, L) for white, L in self._whitened(rows)], rows)[0]

    def weights(self, rows: Rows, joint: bool = False, noisy: bool = False) -> Weights:
        """With the whole covariance if `joint`, and with a new measurement's noise if `noisy`."""
        whitened, spreads = self._whitened(rows), []
        for (weight, prior, scale), kernel, (white, _) in zip(
            self.members, self.kernels, whitened, strict=True
        ):
            white, first = white.unflatten(0, (*rows.batch_shape, -1)), kernel.diagonal(rows)
            least = torch.finfo(first.dtype).eps * first.detach()
            if joint:
                own = kernel.matrix(rows, rows) - white @ white.mT
                own, first = (own + own.mT) / 2, first.detach()
                own = own + (2 * factorise(own, 0 * first, first, JITTER)[1] * first).diag_embed()
            else:
                own = torch.maximum(first - white.square().sum(-1), least)
            if noisy:
                noise = prior.noise.of_new(rows, prior.system(self.data), stated_too=False)
                own = own + (noise.diag_embed() if joint else noise)
            spreads.append(weight * scale * own)
        mean, gaps = self._mixed([unwhiten(white, L) for white, L in whitened], rows)
        return Weights(mean, gaps, torch.stack(spreads).sum(0))

    def held_out(self) -> tuple[Tensor, Weights]:
        """The numbers of the rows that are values, and their predictions without their points."""
        folds = folds_of(self.data, self.prior.scaling.span)
        values = (self.data.orders == 0).nonzero()[:, 0]
        values = values[self.origins[0][values].argsort()]
        own = torch.nn.functional.one_hot(values, len(self.data)).to(self.root)
        found = [_held_out(L, folds) for L in self.factors]
        pairs = zip(self.members, found, strict=True)
        spread = torch.stack([w * scale * each[1][values] for (w, _, scale), each in pairs]).sum(0)
        mean, gaps = self._mixed([own - errors[values] for errors, _ in found])
        return self.origins[0][values], Weights(mean, gaps, spread)

    def traceable(self) -> FieldProcess:
        """The same process, whose predictions take the same steps for any points."""
        own = copy.copy(self)
        own.crosses = [crossing(prior, self.data, is_traced=True) for _, prior, _ in self.members]
        return own

    def _whitened(self, rows: Rows) -> list[tuple[Tensor, Tensor]]:
        flat, pairs = rows.unbatched(), zip(self.crosses, self.factors, strict=True)
        return [(whiten(cross(flat), L), L) for cross, L in pairs]

    def _mixed(self, own: list[Tensor], rows: Rows | None = None) -> tuple[Tensor, Tensor]:
        """The `mean` and the `gaps` of the members' weights on the canonical rows."""
        each = self._listed(torch.stack(own))
        each = each.unflatten(1, (*rows.batch_shape, -1)) if rows and rows.batch_shape else each
        shares = each.new_tensor([member[0] for member in self.members])
        shares = shares.view(-1, *[1] * (each.ndim - 1))
        mean = (shares * each).sum(0)
        return mean, (shares.sqrt() * (each - mean))[: len(own) * (len(own) > 1)].movedim(0, -3)

    def _listed(self, weights: Tensor) -> Tensor:
        """From weights on the canonical rows to those on the fields' own."""
        places, factors = self._canonical
        return weights.index_select(-1, places) * factors

    @cached_property
    def _canonical(self) -> tuple[Tensor, Tensor]:
        """For each of the fields' rows, the canonical one that it gives and the factor, or 0."""
        (numbers, factors), count = self.origins, len(self.fields.seen)
        places = torch.arange(len(numbers), device=numbers.device)
        return (
            places.new_zeros(count).index_copy(0, numbers, places),
            factors.new_zeros(count).index_copy(0, numbers, factors),
        )


def _factor(prior: Prior, data: Dataset) -> Tensor:
    system = prior.system(data)
    K = torch.cat([system.covariance.cross(block, data.blocks) for block in data.blocks])
    return factorise(K, system.noise, K.diagonal().clone(), NUGGET)[0]


def _held_out(L: Tensor, folds: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix that gives any data's errors when each fold is left out; and their variances."""
    Z = torch.cholesky_inverse(L)
    covariance = torch.linalg.inv_ex(Z * (folds[:, None] == folds)).inverse
    return covariance @ Z, covariance.diagonal().abs()

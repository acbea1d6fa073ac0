"""A batch of models that share all the values, and each hold one group's derivatives."""

from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset, pad_by
from ..operators.rows import Rows
from .cholesky import (
    NUGGET,
    cholesky,
    factorise,
    gaussian_terms,
    log_determinant,
    padding,
    solve_with,
    unwhiten,
    whiten,
)
from .memory import require_memory
from .ranks import failing_together, own_share, sum_over_ranks
from .solver import Evidence, HeldOut, Solver, System


class Partition:
    """Which rows each of `count` submodels holds. `labels`, `(P,)`, is each point's group."""

    def __init__(self, data: Dataset, labels: Tensor, count: int, distributed: bool) -> None:
        self.data, self.labels, self.count, self.distributed = data, labels, count, distributed
        self.values = (data.orders == 0).nonzero()[:, 0]
        self.value_rows = Rows(data.points[data.point[self.values]])
        self.derivative_count = len(data) - len(self.values)
        mine = (data.orders > 0) & own_share(labels, distributed)[data.point]
        subset = mine.nonzero()[:, 0]
        subset = subset[data.point[subset].argsort(stable=True)]
        self.cells = subset.new_empty(0, 0)  # (groups with derivatives, R), padded with −1
        self.rows = Rows(data.points.new_empty(0, 0, data.dim))
        if len(subset):
            lines = pad_by(data.point[subset], subset)
            group, order = labels[data.point[lines[:, 0]]].sort(stable=True)
            cells = pad_by(group, lines[order])
            self.cells, self.rows = cells.flatten(1), data.rows(cells)
        self.groups = labels[data.point[self.cells[:, :1].flatten()]]
        self.real = None if (self.cells >= 0).all() else (self.cells >= 0).to(data.values)

    def masked(self, table: Tensor, dim: int = -1) -> Tensor:
        """`table`, `(groups, ·, ·)`, with zero for padding along `dim`."""
        return table if self.real is None else table * self.real.unsqueeze(-3 - dim)

    def gather(self, B: Tensor) -> Tensor:
        """Each group's derivative entries of B, `(c, N)` → `(groups, c, R)`."""
        return self.masked(B[:, self.cells].transpose(0, 1))

    def scatter(self, at_values: Tensor, by_group: Tensor) -> Tensor:
        """`(c, N)` from its entries at the values and those that `gather` takes."""
        index = torch.cat([self.values, self.cells.flatten().clamp_min(0)])
        entries = torch.cat([at_values, self.masked(by_group).transpose(0, 1).flatten(1)], -1)
        return entries.new_zeros(entries.shape[0], len(self.data)).index_add(1, index, entries)


class _Complements(NamedTuple):
    coupling: Tensor  # (groups, R, values): cov(derivatives, values) L⁻ᵀ
    matrix: Tensor  # (groups, R, R): the covariance of the derivatives given the values
    noise: Tensor  # (groups, R)
    prior: Tensor  # (groups, R)


class Submodels(Solver):
    """Factorises the values once, and each submodel's Schur complement in one batch.

    Args:
        composite: Whether the evidence sums the groups given the values, which approximates the
            full model's. Otherwise it is the mean over the submodels.
    """

    def __init__(self, system: System, partition: Partition, composite: bool = False) -> None:
        super().__init__(system)
        self.partition = partition
        self.share = 1 if composite else 1 / partition.count
        (groups, rows), values = partition.cells.shape, len(partition.values)
        entries = 8 * (values**2 + groups * rows * (rows + values / 2))
        require_memory(entries, system.data, "more groups (across processes if need be)")

    def evidence(self, B: Tensor) -> Evidence:
        partition, system = self.partition, self.system
        arguments = (system.noise, B), system.parameters
        terms = sum_over_ranks(self._own_evidence, *arguments, partition.distributed)
        count = len(partition.values) + self.share * partition.derivative_count
        return Evidence(terms[0], terms[1:].view(len(B), len(B)), count)

    def solve(self, B: Tensor) -> Tensor:
        """The mean over the submodels."""
        return self.blend(B, B.new_full((len(B), self.partition.count), 1 / self.partition.count))

    def blend(self, B: Tensor, weights: Tensor) -> Tensor:
        """Σₖ wₖ BKₖ⁻¹ for B `(c, N)` and weights `(c, M)`; zero at rows that a submodel lacks."""
        own = partial(self._own_blend, *self._factors[:3])
        return sum_over_ranks(own, (B, weights), (), self.partition.distributed)

    def misfit(self, vectors: Tensor) -> float:
        """With every row at its full weight."""
        composite = Submodels(self.system, self.partition, composite=True)
        return float(composite.evidence(vectors).least_squares()[0])

    def held_out(self, vectors: Tensor, folds: Tensor) -> HeldOut:
        """Each row by its own point's submodel, with the trend that all the data gives."""
        residual = self._detrended(vectors)
        within_groups = folds * self.partition.count + self._row_groups
        return super().held_out(residual[None], torch.where(folds < 0, -1, within_groups))

    def _solved_by_row(self, B: Tensor) -> Tensor:
        identity = torch.eye(self.partition.count, dtype=B.dtype, device=B.device)
        each = [self.blend(b.expand(len(identity), -1), identity) for b in B]
        return torch.cat([solved.gather(0, self._row_groups[None]) for solved in each])

    def _inverse_blocks(self, index: Tensor) -> Tensor:
        own = partial(self._own_inverse_blocks, index)
        return sum_over_ranks(own, (), (), self.partition.distributed)

    def _own_inverse_blocks(self, index: Tensor) -> Tensor:
        partition, (L, coupling, S, _) = self.partition, self._factors
        groups = self._row_groups[index[:, 0]]
        white = whiten((index.flatten()[:, None] == partition.values).to(L), L)
        white = white.unflatten(0, index.shape)
        blocks = white @ white.mT * self._owned[groups, None, None]
        for k in torch.isin(partition.groups, groups).nonzero()[:, 0].tolist():
            mine = groups == partition.groups[k]
            rest = (index[mine, :, None] == partition.cells[k]).to(L) - white[mine] @ coupling[k].mT
            rest = whiten(rest.flatten(0, 1), S[k]).reshape(rest.shape)
            blocks[mine] += rest @ rest.mT
        return blocks

    @property
    def _row_groups(self) -> Tensor:
        return self.partition.labels[self.system.data.point]

    @property
    def padding(self) -> Tensor:
        """The noise and nugget on each row, `(N,)`."""
        return self._factors[3]

    def _own_evidence(self, noise: Tensor, B: Tensor) -> Tensor:
        partition = self.partition
        K = self._value_covariance()
        with failing_together(K.device, partition.distributed):
            L = cholesky(K, noise[partition.values], K.diagonal().clone())
            coupling, matrix, own_noise, prior = self._complements(L, noise)
            white = whiten(B[:, partition.values], L)
            rest = partition.gather(B) - white @ coupling.mT
            logdet, gram = gaussian_terms(matrix, own_noise, prior, rest)
        shared = torch.cat([log_determinant(L)[None], (white @ white.mT).flatten()])
        own = torch.cat([logdet.sum()[None], gram.sum(0).flatten()])
        return self._owned.double().mean() * shared + self.share * own

    def _own_blend(self, L: Tensor, coupling: Tensor, S: Tensor, B: Tensor, w: Tensor) -> Tensor:
        partition = self.partition
        white = whiten(B[:, partition.values], L)
        rest = (partition.gather(B) - white @ coupling.mT) * w[:, partition.groups].mT[..., None]
        by_group = solve_with(rest, S)
        white = (w * self._owned).sum(-1, keepdim=True) * white
        white = white - by_group.transpose(0, 1).flatten(1) @ coupling.flatten(0, 1)
        return partition.scatter(unwhiten(white, L), by_group)

    @cached_property
    @torch.no_grad()
    def _factors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        partition, K = self.partition, self._value_covariance()
        noise, prior = self.system.noise[partition.values], K.diagonal().clone()
        with failing_together(K.device, partition.distributed):
            L, nugget = factorise(K, noise, prior, NUGGET)
            at_values = self._owned.double().mean() * padding(noise, prior, nugget)
            coupling, matrix, noise, prior = self._complements(L, self.system.noise)
            S, nugget = factorise(matrix, noise, prior, NUGGET)
        parts = at_values[None], padding(noise, prior, nugget)[:, None]
        return (
            L,
            coupling,
            S,
            sum_over_ranks(partition.scatter, parts, (), partition.distributed)[0],
        )

    @cached_property
    def _owned(self) -> Tensor:
        groups = torch.arange(self.partition.count, device=self.system.noise.device)
        return own_share(groups, self.partition.distributed)

    def _value_covariance(self) -> Tensor:
        return self.system.covariance.matrix(self.partition.value_rows, self.partition.value_rows)

    def _complements(self, L: Tensor, noise: Tensor) -> _Complements:
        partition, covariance = self.partition, self.system.covariance
        cross = partition.masked(covariance.matrix(partition.rows, partition.value_rows), -2)
        coupling = whiten(cross.flatten(0, 1), L).reshape(cross.shape)
        K = covariance.matrix(partition.rows, partition.rows)
        K = partition.masked(partition.masked(K), -2)
        matrix = torch.baddbmm(K, coupling, coupling.mT, alpha=-1)
        prior = K.diagonal(dim1=-2, dim2=-1)
        return _Complements(coupling, matrix, partition.gather(noise[None])[:, 0], prior)

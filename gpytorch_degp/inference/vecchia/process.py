"""Each point predicted from its nearest neighbours, and the exact covariance of the errors."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from ...arguments.arrays import is_transformed
from ...data.dataset import Dataset
from ...data.spacing import folds_of
from ...kernels.covariance import Covariance, Pairing
from ...kernels.features import random_features
from ...operators.calculus import applied_flat
from ...operators.rows import Rows, Slot, piece_size
from ...prior.features import Conflicts, Feature
from ...prior.prior import Prior
from ...solvers.batches import COPIES, Batch, batch_length, batch_of, cells_at
from ...solvers.cholesky import NUGGET, whiten
from ...solvers.memory import require_memory
from ...solvers.neighbours import Neighbours, without
from ...solvers.ranks import failing_together, own_pieces, sum_over_ranks
from ...solvers.solver import Factors
from ..kriging import FEATURES, Solved
from ..likelihood import Likelihood
from ..process import HeldOutValues, Paths, weighted_sums

KEPT_BATCHES = 8  # of factors; a piece of that many has little overhead
CONFLICTS = Conflicts(
    'solver="vecchia"',
    {
        **dict.fromkeys(
            [Feature.BOUNDS, Feature.FIDELITY], "the effect reaches past any neighbours"
        ),
        Feature.ENSEMBLE: "an ensemble has a solver of its own",
        Feature.EXPORT: "the search for neighbours cannot be exported, so use save",
        Feature.TORCH_FUNC: "the search needs plain points, so use autograd or operators=",
    },
)


class VecchiaProcess(Solved):
    """Vecchia's approximation: μ = m + λᵀ(y − m), where λ = K⁻¹k* on a point's neighbours alone.

    Args:
        data: All of it.
        sample: The rows that give any `Trend`, and the noise of new measurements.
        count: How many neighbours each point has.
        distributed: Whether each process of `torch.distributed` solves only for its share of them.
    """

    factorises_per_point = True

    def __init__(
        self, prior: Prior, data: Dataset, sample: Likelihood, count: int, distributed: bool
    ) -> None:
        solver = sample.solver(prior.system(sample.data))
        super().__init__(prior, solver, _Errors(self))
        self.system = system = solver.system if data is sample.data else prior.system(data)
        self.count, self.distributed, self.is_local = count, distributed, sample.is_local
        self.neighbours = Neighbours(self.kernel, data.points)
        vectors = prior.vectors(data)
        self.basis = vectors[1:]
        self.residual = vectors[0] - self.trend.coefficients @ self.basis
        share = min(count / len(self.data.points), 1)  # of the sample, in one point's sum
        self.rounding = self._rounding(share * self.trend.solved_residual)
        typical = self.neighbours.nearest(self.data.points[:1], count)
        processes = torch.distributed.get_world_size() if distributed else 1
        self.piece_points = KEPT_BATCHES * processes * batch_length(system, cells_at(data, typical))
        self._last: deque[tuple[Tensor, _Around]] = deque(maxlen=1)

    def mean(self, rows: Rows) -> Tensor:
        def of_neighbours(piece: Rows) -> Tensor:
            around = self.around(piece.X)
            return (around.cross(piece) @ around.coefficients.mT).flatten()

        total = self.trend.mean(flat := rows.terms.unbatched())
        if flat.size:
            total = total + self.in_pieces(of_neighbours, flat)
        return rows.from_unbatched(total[:, None])[..., 0]

    def explained(self, rows: Rows) -> Factors:
        """Only the trend's uncertainty, since `unexplained` allows for the neighbours."""
        if not self.trend.size:
            return []
        gap = self.prior.basis(flat := rows.terms.unbatched())
        if flat.size:
            around = self.around(flat.X)
            local = around.solve(around.cross(flat)) @ around.gather(self.basis).mT
            gap = gap - local.flatten(0, 1)
        white = rows.from_unbatched(whiten(gap, self.trend.factor))
        return [(-white, white)]

    def estimate(self, rows: Rows) -> _Estimate:
        """The weights of the data in the prediction of plain `rows`."""
        system, flat = self.system, rows.unbatched()
        around, shape = self.around(flat.X), (*rows.batch_shape, rows.shape[0])
        weights, index = around.solve(around.cross(flat)), around.all.index
        noise = system.noise[index] + NUGGET * system.covariance.diagonal(around.rows)
        noise = (weights * noise[:, None].sqrt()).unflatten(0, shape)
        near = system.data.rows(around.cells.unflatten(0, shape).flatten(-3, -2))
        weights = weights.unflatten(0, shape)
        if len(near.slots) == 1:  # a neighbour's rows add up to one operator, which saves d²
            table = weights.unflatten(-1, around.rows.shape).transpose(-3, -2).flatten(-4, -3)
            identity = torch.ones_like(table.flatten(0, -3)[0, :, 0]).diag()
            near, weights = near.combined(table), identity.repeat(1, around.rows.shape[0])
            weights = weights.expand(*shape, -1, -1)
        return _Estimate(near, weights, index.unflatten(0, shape), noise)

    def sample_paths(self, shape: torch.Size) -> Paths:
        """The prior sample is only evaluated at each point's neighbours."""
        features, like = random_features(self.kernel, self.data.points, FEATURES), self.residual
        weights = like.new_empty(*shape, FEATURES + self.trend.size).normal_()
        draws = like.new_empty(shape.numel(), len(like)).normal_()
        numbers = torch.arange(len(draws), device=like.device).view(*shape, 1, 1)

        def paths(rows: Rows) -> Tensor:
            estimate = self.estimate(rows.terms)
            errors = applied_flat(features, rows.terms)
            errors = errors - estimate.applied(applied_flat(features, estimate.rows))
            table = torch.cat([rows.collect(errors), *(w for _, w in self.explained(rows))], -1)
            noise = rows.totals(
                (estimate.noise @ draws[numbers, estimate.numbers, None]).flatten(-3)
            )
            return self.mean(rows) + weighted_sums(table, weights) - noise

        return paths

    def traceable(self) -> NoReturn:
        raise ValueError(CONFLICTS.refusal({Feature.EXPORT}))

    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        batch = rows.batch_shape.numel()
        if features:
            return piece_size(features * self.count * batch, rows.X.device)
        return max(self.piece_points // max(batch, 1), 1) * rows.terms.width

    def around(self, X: Tensor) -> _Around:
        """The neighbourhoods of `X`, `(n, d)`. The last are kept, as several calls need them."""
        if is_transformed(X):
            raise NotImplementedError(CONFLICTS.refusal({Feature.TORCH_FUNC}))
        for points, found in list(self._last):
            if torch.equal(points, X):
                return found
        with torch.inference_mode(False), torch.no_grad():
            found = _Around(self, self.neighbours.nearest(X, self.count))
            self._last.append((X.detach().clone(), found))
        return found

    def held_out(self) -> HeldOutValues:
        """Each value, from its nearest neighbours that are no near repeats of its point."""
        data, noise = self.system.data, self.system.noise
        folds = folds_of(data, self.prior.scaling.span, self.is_local)
        labels = folds.new_zeros(len(data.points)).index_copy(0, data.point, folds)
        sizes, result = labels.bincount(), noise.new_full((2, len(data)), torch.nan)
        for index in (data.orders == 0).nonzero()[:, 0].split(self.piece_points):
            rows, own = Rows(data.points[data.point[index]]), folds[index, None]
            points = self.neighbours.nearest(rows.X, self.count + int(sizes[own].max()))
            around = _Around(self, without(points, labels[points] == own, self.count))
            weights = around.solve(cross := around.cross(rows))[:, 0]
            predicted = (weights * around.gather(self.residual[None])[:, 0]).sum(-1)
            prior = self.kernel.diagonal(rows)
            variance = (prior - (weights * cross[:, 0]).sum(-1)).maximum(NUGGET * prior)
            result[:, index] = torch.stack([self.residual[index] - predicted, variance])
        return self._held_out(data, result[0], result[1] + noise)


class _Around:
    """The R rows at the `points`, `(n, m)`, that are the neighbours of each of n others."""

    def __init__(self, process: VecchiaProcess, points: Tensor) -> None:
        self.process, self.cells = process, cells_at(process.system.data, points)
        self.all = Batch(process.system, self.cells)
        self.rows, self.gather = self.all.rows, self.all.gather
        length = batch_length(process.system, self.cells)
        self._pieces = own_pieces(points, length, process.distributed)
        self._kept = list(self._batches()) if len(self._pieces) <= KEPT_BATCHES else None

    def cross(self, flat: Rows) -> Tensor:
        """The covariances of each point's k operators with its own neighbours, `(n, k, R)`."""
        slots = tuple(
            Slot(ray[:, None], None if idle is None else idle[:, None]) for ray, idle in flat.slots
        )
        return self.process.kernel.matrix(Rows(flat.X[:, None], slots, flat.width), self.rows)

    def solve(self, B: Tensor) -> Tensor:
        """BK⁻¹ for B `(n, c, R)`."""
        return sum_over_ranks(self._own_solve, (B,), (), self.process.distributed)

    @cached_property
    @torch.inference_mode(False)
    @torch.no_grad()
    def coefficients(self) -> Tensor:
        """K⁻¹(y − m), `(n, 1, R)`."""
        return self.solve(self.gather(self.process.residual[None]))

    def _own_solve(self, B: Tensor) -> Tensor:
        solved = 0 * B
        with failing_together(B.device, self.process.distributed):
            for lines, batch in zip(self._pieces, self._kept or self._batches(), strict=True):
                solved[lines] = batch.solve(B[lines])
        return solved

    def _batches(self) -> Iterator[Batch]:
        return (batch_of(self.process.system, self.cells[lines]) for lines in self._pieces)


class _Estimate(NamedTuple):
    """λᵀy for k operators at n points, each of which has its own R rows of the data."""

    rows: Rows  # (..., n·m, w): operators at all the neighbours
    weights: Tensor  # (..., n, k, m·w): those operators' weights in the estimate
    numbers: Tensor  # (..., n, R): of the rows
    noise: Tensor  # (..., n, k, R): λ times the standard deviation of the rows' noise

    def applied(self, matrix: Tensor) -> Tensor:
        """From a line for each of `rows`, `(..., n·m·w, c)`, to the estimates, `(..., n·k, c)`."""
        return (self.weights @ matrix.unflatten(-2, (self.weights.shape[-3], -1))).flatten(-3, -2)


@dataclass
class _Errors(Covariance):
    """cov(f − λᵀy, f′ − λ′ᵀy) under the prior. That is valid whatever neighbours each point has."""

    process: VecchiaProcess

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        if not (a.X.numel() and b.X.numel()):
            explained = a.X.new_zeros(())
        elif pairing is Pairing.DIAGONAL:
            around = self.process.around((flat := a.unbatched()).X)
            weights = around.solve(cross := around.cross(flat))
            explained = (weights * (cross if b is a else around.cross(b.unbatched()))).sum(-1)
            explained = explained.view(*a.batch_shape, *a.shape, 1, 1)
        else:
            explained = self._explained(a, b).unflatten(-1, b.shape).unflatten(-3, a.shape)
        return factor * (self.process.kernel.block(a, b, pairing, 1.0) - explained)

    def _explained(self, a: Rows, b: Rows) -> Tensor:
        """λᵀk*′ + k*ᵀλ′ − λᵀKλ′, `(..., a.size, b.size)`."""
        data, kernel = self.process.system.data, self.process.kernel
        count, width = min(self.process.count, len(data.points)), len(data) / len(data.points)
        sizes = [count * (r.size if data.max_order == 1 else r.shape[0] * width) for r in (a, b)]
        batch = torch.broadcast_shapes(a.batch_shape, b.batch_shape).numel()
        require_memory(COPIES * batch * sizes[0] * sizes[1], data, "smaller batches of points")
        left = self.process.estimate(a)
        right = left if b is a else self.process.estimate(b)
        one = left.applied(kernel.matrix(left.rows, b))
        other = one if b is a else right.applied(kernel.matrix(right.rows, a))
        both = left.applied(right.applied(kernel.matrix(right.rows, left.rows)).mT)
        return one + other.mT - both - _shared_noise(left, right)


def _shared_noise(left: _Estimate, right: _Estimate) -> Tensor:
    """The covariance that two sets of estimates have from the noise on rows that both use."""
    batch = torch.broadcast_shapes(left.numbers.shape[:-2], right.numbers.shape[:-2])
    indices = [side.numbers.flatten(-2).expand(*batch, -1).contiguous() for side in (left, right)]
    used, tables = torch.cat(indices, -1).sort(-1).values, []
    for side, index in zip((left, right), indices, strict=True):
        noise = side.noise.expand(*batch, -1, -1, -1)
        columns = torch.searchsorted(used, index).view(*noise.shape[:-2], 1, -1)
        table = noise.new_zeros(*noise.shape[:-1], used.shape[-1])
        tables.append(table.scatter_add(-1, columns.expand_as(noise), noise).flatten(-3, -2))
    return tables[0] @ tables[1].mT

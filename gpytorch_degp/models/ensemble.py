"""The prediction Σ wₖ(x) μₖ(x) of a weighted ensemble, and its exact error covariance."""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from ..rows import Rows
from ..solvers.cholesky import unwhiten, whiten
from ..solvers.products import Linear, multiplier, symmetric
from ..solvers.solver import Factors
from ..solvers.submodels import Submodels
from .predictors import FittedTrend, Predictor
from .prior import Prior
from .weights import Weights


class Ensemble(Predictor):
    """The prediction is linear in the data, λᵀy, so its error is k − λᵀk* − k*ᵀλ + λᵀKλ."""

    solver: Submodels

    def __init__(self, prior: Prior, solver: Submodels) -> None:
        super().__init__(prior, solver)
        self.trend = FittedTrend(prior, solver)
        self.weights: Callable[[Rows], Tensor] = Weights(
            self.kernel, solver.partition, prior.scaling.span
        )
        residual, count = self.trend.residual, solver.partition.count
        self.identity = torch.eye(count, dtype=residual.dtype, device=residual.device)
        self.coefficients = solver.blend(residual.expand(count, -1), self.identity)
        self.rounding = self._rounding(self.coefficients)

    def member(self, k: int) -> "Ensemble":
        """Submodel k alone."""
        member = copy.copy(self)
        member.weights = lambda rows: rows.flatten(rows.value_part())[:, None] * self.identity[k]
        member._product = self._product
        return member

    def mean(self, rows: Rows) -> Tensor:
        flat = rows.terms.unbatched()
        total = self.trend.mean(flat)
        for cross, weights in self._product_rule(flat):
            total = total + (cross @ self.coefficients.mT * weights).sum(-1)
        return rows.totals(total.view(*rows.terms.batch_shape, rows.terms.size))

    def explained(self, rows: Rows) -> Factors:
        linear, cross = self.data_weights(rows.terms.unbatched())
        rest = cross - symmetric(self._product, linear) - self.solver.padding * linear
        shape = (*rows.terms.batch_shape, rows.terms.size)
        linear, cross, rest = (rows.collect(p.unflatten(0, shape)) for p in (linear, cross, rest))
        return [(linear, cross), (rest, linear)]

    def data_weights(self, flat: Rows) -> tuple[Tensor, Tensor]:
        """λ and k* for rows with no batch, each `(size, N)`."""
        trend = self.trend
        terms = self._product_rule(flat)
        cross, weights = next(terms)
        linear = self.solver.blend(cross, weights)
        for term in terms:
            linear = linear + self.solver.blend(*term)
        if trend.size:
            gap = self.prior.basis(flat) - linear @ trend.basis.mT
            linear = linear + unwhiten(whiten(gap, trend.factor), trend.factor) @ trend.solved_basis
        return linear, cross

    def _product_rule(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        """Covariances with the data, and the weights they go with; first `rows`' own."""
        shift = rows.flatten(rows.value_part())[:, None] / len(self.identity)
        for count, on_means, on_weights in rows.leibniz():
            weights = count * self.weights(on_weights)
            shift = shift - on_means.flatten(on_means.value_part())[:, None] * weights
            yield self.kernel.cross(on_means, self.data.blocks), weights
        if not len(self.solver.partition.values):
            # No values tie the submodels' levels together, so they are made equal at the centre.
            centre = self.kernel.cross(Rows(self.data.points.mean(0)[None]), self.data.blocks)
            yield centre.expand(rows.size, -1), shift

    @cached_property
    def _product(self) -> Linear:
        return multiplier(self.solver.system)

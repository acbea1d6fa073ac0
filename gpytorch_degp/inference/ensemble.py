"""The weighted ensemble: the prediction Σ wₖ(x) μₖ(x), and its exact error covariance."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..operators.calculus import applied_flat
from ..operators.rows import Rows
from ..prior.features import Conflicts, Feature
from ..prior.prior import Prior
from ..solvers.cholesky import solve_with
from ..solvers.memory import require_memory
from ..solvers.products import Linear, multiplier, symmetric
from ..solvers.solver import Factors, System
from ..solvers.submodels import Partition, Submodels
from .kriging import Solved
from .likelihood import Divided, Likelihood
from .method import Method
from .process import Paths, Process
from .weights import Weights
from .written_out import crossing

SUBMODEL_ROWS = 1400  # up to here, the ensemble's own variances are cheap


@dataclass(frozen=True, eq=False)
class Ensemble(Method):
    """`count` submodels. `labels`, `(P,)`, is the group of each of the data's points."""

    NAME = "ensemble"
    CONFLICTS = Conflicts(
        "MultiSubmodel", {Feature.OUTPUTS: "make an ensemble of each output's model"}
    )

    AVERAGES = False  # its weights and submodels are those of one kernel

    labels: Tensor
    count: int
    distributed: bool = False

    def likelihood(self, data: Dataset) -> Grouped:
        labels = self.labels.to(data.points.device)
        return Grouped(data, labels, self.count, distributed=self.distributed)

    def described(self) -> dict[str, str]:
        sizes = self.labels.bincount(minlength=self.count)
        return {"groups": f"{self.count}, of {sizes.min()} to {sizes.max()} points"}


@dataclass(frozen=True, eq=False)
class Grouped(Divided):
    """That of `count` submodels."""

    count: int
    most_points = 800  # every submodel has all the values, so a step's memory grows as their square

    @cached_property
    def partition(self) -> Partition:
        return Partition(self.data, self.labels, self.count, self.distributed)

    @property
    def for_many_variances(self) -> Likelihood:
        """One submodel, whose derivatives are at random points."""
        if (rows := max(len(self.data) // self.count, SUBMODEL_ROWS)) >= len(self.data):
            return self
        return self.joint.select((self.data.orders == 0) | self.data.sample(rows))

    def solver(self, system: System) -> Submodels:
        return Submodels(system, self.partition)

    def posterior(self, prior: Prior) -> EnsembleProcess:
        return EnsembleProcess(prior, self.solver(prior.system(self.data)))

    def check_fittable(self, prior: Prior) -> None:
        super().check_fittable(prior)
        groups = self.labels[self.data.point]
        used, anchored = len(groups.unique()), len(groups[self.data.orders == 0].unique())
        if 0 < anchored < used / 2:
            raise ValueError(
                f"Only {anchored} of the {used} groups hold a value, so the other submodels would "
                "guess their level. Use fewer groups, more values, or the DerivativeGP itself."
            )


class EnsembleProcess(Solved):
    """The prediction is linear in the data, λᵀy, so its error is k − λᵀk* − k*ᵀλ + λᵀKλ."""

    solver: Submodels

    def __init__(self, prior: Prior, solver: Submodels) -> None:
        super().__init__(prior, solver)
        self.weights: Callable[[Rows], Tensor] = Weights(
            self.kernel, solver.partition, prior.scaling.span
        )
        residual, count = self.trend.residual, solver.partition.count
        self.identity = torch.eye(count, dtype=residual.dtype, device=residual.device)
        self.coefficients = solver.blend(residual.expand(count, -1), self.identity)
        self.rounding = self._rounding(self.coefficients)
        self._cross = crossing(prior, self.data)
        # Only variances and paths need these two.
        self._blender: Callable[[], Submodels] = lambda: solver
        self._multiplier = cache(partial(multiplier, solver.system))

    def member(self, k: int) -> Process:
        """Submodel k alone."""
        own = self.identity[k]
        return self._with(weights=lambda rows: rows.flatten(rows.value_part())[:, None] * own)

    def mean(self, rows: Rows) -> Tensor:
        flat = rows.terms.unbatched()
        total = self.trend.mean(flat)
        for cross, weights in self._product_rule(flat):
            total = total + (cross @ self.coefficients.mT * weights).sum(-1)
        return rows.from_unbatched(total[:, None])[..., 0]

    def explained(self, rows: Rows) -> Factors:
        linear, cross = self._data_weights(rows.terms.unbatched())
        rest = cross - symmetric(self._multiplier(), linear) - self.solver.padding * linear
        linear, cross, rest = map(rows.from_unbatched, (linear, cross, rest))
        return [(linear, cross), (rest, linear)]

    def sample_paths(self, shape: torch.Size) -> Paths:
        def table(rows: Rows) -> list[Tensor]:
            linear = self._data_weights(rows.terms.unbatched())[0]
            return [applied_flat(features, rows), rows.from_unbatched(linear)]

        features, amplitudes, data = self._prior_paths(shape)
        return self._matheron(table, torch.cat([amplitudes, -data], -1).view(*shape, -1))

    def traceable(self) -> Process:
        """With the whole matrix, and with every submodel in this process."""

        def blender() -> Submodels:
            return Submodels(system, Partition(self.data, made.labels, made.count, False))

        def dense() -> Linear:
            require_memory(2 * len(self.data) ** 2, self.data, "the mean alone, without Bounded")
            K = system.covariance.among(self.data.blocks)
            return lambda V: V @ K

        system, made = self.solver.system, self.solver.partition
        cross = crossing(self.prior, self.data, is_traced=True)
        return self._with(_cross=cross, _blender=cache(blender), _multiplier=cache(dense))

    def _data_weights(self, flat: Rows) -> tuple[Tensor, Tensor]:
        """λ and k* for rows with no batch, each `(size, N)`."""
        trend, blend, terms = self.trend, self._blender().blend, self._product_rule(flat)
        cross, weights = next(terms)
        linear = blend(cross, weights)
        for term in terms:
            linear = linear + blend(*term)
        if trend.size:
            gap = self.prior.basis(flat) - linear @ trend.basis.mT
            linear = linear + solve_with(gap, trend.factor) @ trend.solved_basis
        return linear, cross

    def _product_rule(self, rows: Rows) -> Iterator[tuple[Tensor, Tensor]]:
        """Covariances with the data, and the weights they go with; first `rows`' own."""
        shift = rows.flatten(rows.value_part())[:, None] / len(self.identity)
        for count, on_means, on_weights in rows.leibniz():
            weights = count * self.weights(on_weights)
            shift = shift - on_means.flatten(on_means.value_part())[:, None] * weights
            yield self._cross(on_means), weights
        if not len(self.solver.partition.values):
            # No values tie the submodels' levels together, so they are made equal at the centre.
            centre = self._cross(Rows(self.data.points.mean(0)[None]))
            yield centre.expand(rows.size, -1), shift

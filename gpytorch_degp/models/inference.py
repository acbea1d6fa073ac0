"""Some data, and the way to solve with it."""

import warnings
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ..dataset import Dataset
from ..solvers.dense import largest_batched
from ..solvers.iterative import SUBSET_ROWS, ConvergenceWarning, Iterative
from ..solvers.solver import Evidence, HeldOut, Solver, System
from ..solvers.span import exact_solver, is_wide
from ..solvers.submodels import Partition, Submodels
from .ensemble import Ensemble
from .groups import balanced_clusters, twin_labels, twin_places
from .outputs import is_composable, logarithm_of
from .predictors import Exact, Predictor
from .prior import Prior
from .scaling import Scaling
from .trust import Trust

CHEAP_ROWS = 600  # up to here, a search can afford hundreds of exact losses
# A scout's loss costs about as much as an exact one on `CHEAP_ROWS`.
SCOUT_ROWS, SCOUT_POINTS, GROUP_ROWS = 3000, 300, 200
PROBES = 200  # enough to meet a region that is a hundredth of the whole


@dataclass(frozen=True, eq=False)
class Inference:
    """Exact inference. Each subclass supplies the same evidence, predictor and held-out errors."""

    data: Dataset

    def solver(self, system: System) -> Solver:
        return exact_solver(system)

    def predictor(self, prior: Prior) -> Predictor:
        return Exact(prior, self.solver(prior.system(self.data)))

    def from_values(self, prior: Prior) -> Predictor:
        """The exact posterior given the values alone."""
        values = self.select(self.data.orders == 0)
        return Exact(prior, values.solver(prior.system(values.data)))

    def evidence(self, prior: Prior, vectors: Tensor) -> Evidence:
        """The likelihood's parts, for `vectors` `(c, N)`."""
        return self.solver(prior.system(self.data)).evidence(vectors)

    @torch.no_grad()
    def held_out(self, prior: Prior, folds: Tensor) -> HeldOut:
        """Each row predicted without its fold, in the prior's units. `folds` labels the rows."""
        return self.solver(prior.system(self.data)).held_out(prior.vectors(self.data), folds)

    def misfit(self, prior: Prior) -> float:
        """rᵀK⁻¹r, with every row at its full weight."""
        return self.solver(prior.system(self.data)).misfit(prior.vectors(self.data))

    @torch.no_grad()
    def misfits(self, prior: Prior, folds: Tensor) -> tuple[HeldOut, float]:
        """`held_out` and `misfit`, from one factorisation."""
        solver, vectors = self.solver(prior.system(self.data)), prior.vectors(self.data)
        return solver.held_out(vectors, folds), solver.misfit(vectors)

    def negative_log_likelihood(self, prior: Prior) -> Tensor:
        """Of the values, and of derivatives along rays of unit length in the kernel's inputs."""
        evidence = self.evidence(prior, prior.vectors(self.data))
        lengths = self.data.ray_lengths(prior.scaling.width).log().sum()
        loss = evidence.negative_log_likelihood() - self.derivative_share(evidence) * lengths
        return loss - self.log_jacobian(evidence, prior.latent(self.data)[1])

    def log_jacobian(self, evidence: Evidence, slopes: Tensor) -> Tensor:
        """By how much the log density of the rows falls if each is stretched by its slope."""
        weights = torch.where(self.data.orders == 0, 1, self.derivative_share(evidence))
        return slopes.abs().log() @ weights

    def derivative_share(self, evidence: Evidence) -> Tensor:
        """The weight of a derivative in `evidence`: 1, except in the mean over an ensemble."""
        is_value = self.data.orders == 0
        return (evidence.count - is_value.sum().double()) / (~is_value).sum().clamp_min(1)

    @property
    def training(self) -> "Inference":
        """The part that gives the hyperparameters."""
        return self

    @property
    def validation(self) -> "Inference":
        """The part whose points can each be left out."""
        return self.training

    def folds(self, span: Tensor) -> Tensor:
        """A label for each row, shared by near repeats of a point, `(N,)`."""
        labels = twin_labels(twin_places(self.data, span).cpu().numpy())
        return self.data.point.new_tensor(labels)[self.data.point]

    @property
    def probes(self) -> Tensor:
        """Repeatable points at which predictions are typical."""
        return probes_among(self.data.points, PROBES)

    @property
    def informing(self) -> Dataset:
        """The rows whose density the evidence is."""
        return self.data

    @property
    def takes_batches(self) -> bool:
        """Whether it pays to compute the evidence for many hyperparameters in one pass."""
        return len(self.data) <= largest_batched(self.data.points.device)

    @property
    def is_wide(self) -> bool:
        """Whether it is only practical with gradients that are reduced to the points' span."""
        return is_wide(self.data)

    @property
    def takes_any_kernel(self) -> bool:
        """Whether it stays practical with a kernel that is not one function of a distance."""
        return not self.is_wide

    def scout(self, scaling: Scaling) -> "Inference":
        """A cheap stand-in: a subset's values, and small groups of derivatives given them."""
        if len(self.data) <= CHEAP_ROWS or self.is_wide:
            return self
        return _grouped_subset(self.data, scaling, distributed=False)

    def check_fittable(self, prior: Prior) -> None:
        """Refuse, before any work, what `fit` cannot do well."""
        if not len(self.data):
            raise ValueError("The model has no observations; expected some data that is not NaN.")
        self.solver(prior.system(self.data))  # checks the memory

    def select(self, mask: Tensor) -> Self:
        """The same on the rows in `mask`."""
        return self if mask.all() else self._on(self.data.select(mask), self.data.point[mask])

    def constrained(self, rows: Tensor, laws: Tensor) -> "Inference":
        """With the evidence of the `rows` given the `laws`; both are masks."""
        if not (laws.any() and rows.any()):
            return self.select(rows)
        return Constrained(self.data.select(rows | laws), laws[self.data.selection(rows | laws)])

    def with_numbers(self, data: Dataset) -> Self:
        """The same on `data`, which has these rows in other units or with other results."""
        return self._on(data, self.data.point)

    def prepared(self, trust: Trust, logarithmic: bool, warped: bool) -> Self:
        """The same on the data as `trust` has it, or on its logarithm.

        If the output is `logarithmic` or `warped`, only on the rows that the chain rule can take.
        """
        result = self
        if trust:
            result = self.with_numbers(trust.corrected(self.data)).select(trust.kept(self.data))
        if logarithmic or warped:
            result = result.select(is_composable(result.data))
        return result.with_numbers(logarithm_of(result.data)) if logarithmic else result

    def _on(self, data: Dataset, points: Tensor) -> Self:
        """The same on `data`, whose points are those numbered in `points`."""
        return replace(self, data=data)


@dataclass(frozen=True, eq=False)
class Constrained(Inference):
    """For training on data that obeys laws: its evidence is p(data, laws)/p(laws)."""

    laws: Tensor  # (N,): a mask

    def evidence(self, prior: Prior, vectors: Tensor) -> Evidence:
        whole = super().evidence(prior, vectors)
        given = self._laws.evidence(prior, vectors[..., self._law_rows])
        logdet, gram = whole.logdet - given.logdet, whole.gram - given.gram
        return Evidence(logdet, gram, whole.count - given.count)

    def derivative_share(self, evidence: Evidence) -> Tensor:
        return self.data.values.new_ones(())

    def scout(self, scaling: Scaling) -> Inference:
        if len(self.data) <= CHEAP_ROWS:
            return self
        # Each kind has its own share, or many laws would crowd out the few data.
        parts = [self.data.sample(CHEAP_ROWS // 2, among=kind) for kind in (~self.laws, self.laws)]
        return self.constrained(*parts)

    @cached_property
    def informing(self) -> Dataset:
        return self.data.select(~self.laws)

    @cached_property
    def _laws(self) -> Inference:
        return Inference(self.data.select(self.laws))

    @cached_property
    def _law_rows(self) -> Tensor:
        return self.data.selection(self.laws)


@dataclass(frozen=True, eq=False)
class Sampled(Inference):
    """For a solver that gives no likelihood of all the data, so that a `subset` is trained on."""

    subset: Inference

    @property
    def training(self) -> Inference:
        return self.subset

    def prepared(self, trust: Trust, logarithmic: bool, warped: bool) -> Self:
        how = trust, logarithmic, warped
        return replace(super().prepared(*how), subset=self.subset.prepared(*how))


@dataclass(frozen=True, eq=False)
class Iterated(Sampled):
    """Conjugate gradients."""

    @classmethod
    def on(cls, data: Dataset) -> Self:
        subset = data.subset(SUBSET_ROWS)
        return cls(data, Inference(data) if subset is data else _RadialOnly(subset))

    def solver(self, system: System) -> Iterative:
        return Iterative(system)

    def predictor(self, prior: Prior) -> Predictor:
        predictor = Exact(prior, solver := self.solver(prior.system(self.data)))
        if solver.improves_on_subset(predictor.trend.residual, predictor.trend.solved_residual):
            return predictor
        message = (
            f"The iterative solver does no better than the exact one on {len(self.subset.data):,} "
            f'of the {len(self.data):,} rows, which is used instead. Try solver="vecchia".'
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return self.subset.predictor(prior)


class _RadialOnly(Inference):
    """A subset that chooses the kernel for iterations, which are only quick with a radial one."""

    @property
    def takes_any_kernel(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Divided(Inference):
    """For a solver that divides the points into parts. `labels`, `(P,)`, is each point's part."""

    labels: Tensor

    @property
    def takes_batches(self) -> bool:
        return False  # the parts are the batch

    def _on(self, data: Dataset, points: Tensor) -> Self:
        return replace(self, data=data, labels=self.labels[points.unique()])


@dataclass(frozen=True, eq=False)
class Grouped(Divided):
    """An ensemble of `count` submodels; `Partition` and `Submodels` explain the other fields."""

    count: int
    distributed: bool
    composite: bool = False

    @cached_property
    def partition(self) -> Partition:
        return Partition(self.data, self.labels, self.count, self.distributed)

    def solver(self, system: System) -> Submodels:
        return Submodels(system, self.partition, self.composite)

    def predictor(self, prior: Prior) -> Ensemble:
        return Ensemble(prior, self.solver(prior.system(self.data)))

    def constrained(self, rows: Tensor, laws: Tensor) -> Inference:
        return self.select(rows)

    def scout(self, scaling: Scaling) -> Inference:
        if len(self.data) <= CHEAP_ROWS:
            return replace(self, composite=True)
        return _grouped_subset(self.data, scaling, self.distributed)

    def check_fittable(self, prior: Prior) -> None:
        super().check_fittable(prior)
        groups = self.labels[self.data.point]
        used, anchored = len(groups.unique()), len(groups[self.data.orders == 0].unique())
        if 0 < anchored < used / 2:
            raise ValueError(
                f"Only {anchored} of the {used} groups hold a value, so the other submodels would "
                "guess their level. Use fewer groups, more values, or the DerivativeGP itself."
            )


def _grouped_subset(data: Dataset, scaling: Scaling, distributed: bool) -> Grouped:
    data = data.subset(SCOUT_ROWS, SCOUT_POINTS)
    count = min(len(data.points), 1 + int((data.orders > 0).sum()) // GROUP_ROWS)
    labels = balanced_clusters(scaling.unit_points(data.points).cpu().numpy(), count)
    return Grouped(data, data.point.new_tensor(labels), count, distributed, composite=True)


def probes_among(points: Tensor, count: int) -> Tensor:
    """Repeatable points between `points`, whose inputs are each distributed as theirs are."""
    generator = torch.Generator().manual_seed(0)
    ranks = torch.rand(
        count, points.shape[-1], generator=generator, dtype=points.dtype, device="cpu"
    )
    ranks = ranks.to(points.device) * (len(points) - 1)
    ordered = points.sort(0).values
    below, above = (ordered.gather(0, index.long()) for index in (ranks.floor(), ranks.ceil()))
    return below.lerp(above, ranks.frac())

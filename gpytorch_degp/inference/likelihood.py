"""The rows that give a model its hyperparameters, and the way to solve with them."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..operators import SUMS
from ..prior.prior import Prior
from ..solvers.dense import largest_batched
from ..solvers.solver import Evidence, HeldOut, Solver, System
from ..solvers.span import exact_solver, is_wide
from .kriging import Kriging, Solved

PROBES = 200  # enough to meet a region that is a hundredth of the whole
GROUP_ROWS = 200  # a block of so many rows is cheap, and yet can show how smooth f is


@dataclass(frozen=True, eq=False)
class Likelihood:
    """The exact one. A method that approximates it has a subclass.

    Attributes:
        distributed: Whether the processes of `torch.distributed` share the work.
    """

    data: Dataset
    distributed: bool = field(default=False, kw_only=True)
    is_joint: ClassVar[bool] = True  # whether it is the plain density of all its rows together
    is_local: ClassVar[bool] = False  # whether its points are patches of far more
    most_points: ClassVar[int | None] = None  # that a fit trains on

    @property
    def pooled(self) -> Tensor | None:
        """Columns of data, `(c, N)`, if it is theirs and not that of the data's own values."""
        return None

    @property
    def joint(self) -> Likelihood:
        """The plain density of the same rows."""
        return self if self.is_joint else Likelihood(self.data)

    @property
    def for_many_variances(self) -> Likelihood:
        """One whose posterior is about as good, if this one's variances are too dear for a fit."""
        return self

    def solver(self, system: System) -> Solver:
        return exact_solver(system)

    def posterior(self, prior: Prior) -> Solved:
        """Given just these rows."""
        return Kriging(prior, self.solver(prior.system(self.data)))

    def evidence(self, prior: Prior, vectors: Tensor) -> Evidence:
        """The likelihood's parts, for `vectors` `(c, N)`."""
        return self.solver(prior.system(self.data)).evidence(vectors)

    def loss(self, prior: Prior) -> Tensor:
        """Minus its log, given any homogeneous equations, which alone would favour f = 0."""
        loss = self._joint_loss(prior)
        if self.is_joint and self.data.has_sums:
            equations = (self.data.orders == SUMS) & (self.data.values == 0)
            if equations.any() and not equations.all():
                return loss - self.select(equations)._joint_loss(prior)
        return loss

    def _joint_loss(self, prior: Prior) -> Tensor:
        """For derivatives along rays of unit length in the kernel's inputs.

        Sums that are not zero keep their own units, or larger coefficients would always gain.
        """
        evidence = self.evidence(prior, prior.vectors(self.data))
        is_scaled = (self.data.orders != SUMS) | (self.data.values == 0)
        lengths = (self.data.ray_lengths(prior.scaling.width).log() * is_scaled).sum()
        loss = evidence.loss(evidence.least_squares()[0], torch.ones_like(lengths))
        loss = loss + evidence.count * math.log(2 * math.pi) / 2
        loss = loss - self._derivative_share(evidence) * lengths
        return loss - self.log_jacobian(evidence, prior.output.forward(self.data)[1])

    def log_jacobian(self, evidence: Evidence, slopes: Tensor) -> Tensor:
        """By how much the log density of the rows falls if each is stretched by its slope."""
        weights = torch.where(self.data.orders == 0, 1, self._derivative_share(evidence))
        return slopes.abs().log() @ weights

    @torch.no_grad()
    def held_out(self, prior: Prior, folds: Tensor) -> HeldOut:
        """Each row predicted without its fold, in the prior's units. `folds` labels the rows."""
        return self.solver(prior.system(self.data)).held_out(prior.vectors(self.data), folds)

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
    def is_dense(self) -> bool:
        """Whether it is simply that of one matrix of all its rows."""
        return self.is_joint and not self.is_wide

    def cheaper(self, rows: int) -> Likelihood | None:
        """A stand-in that costs about as much as `rows` exact ones, if it has one of its own."""
        return self if self.is_wide else None

    def check_fittable(self, prior: Prior) -> None:
        """Refuse, before any work, what `fit` cannot do well."""
        if not len(self.data):
            raise ValueError("The model has no observations; expected some data that is not NaN.")
        self.solver(prior.system(self.data))  # checks the memory

    def select(self, mask: Tensor) -> Self:
        """The same on the rows in `mask`."""
        return self if mask.all() else self.on(self.data.select(mask), mask)

    def on(self, data: Dataset, rows: Tensor) -> Self:
        """The same on `data`, which has those of its `rows`, perhaps with other numbers."""
        return self if data is self.data else replace(self, data=data)

    def given(self, rows: Tensor, equations: Tensor) -> Likelihood:
        """That of the `rows` given the homogeneous `equations`; both are masks."""
        if not (equations.any() and rows.any()):
            return self.select(rows)
        both = rows | equations
        return GivenEquations(self.data.select(both), equations[self.data.selection(both)])

    def _derivative_share(self, evidence: Evidence) -> Tensor:
        """The weight of a derivative in `evidence`: 1, except in the mean over an ensemble."""
        is_value = self.data.orders == 0
        return (evidence.count - is_value.sum().double()) / (~is_value).sum().clamp_min(1)


@dataclass(frozen=True, eq=False)
class GivenEquations(Likelihood):
    """p(data, equations)/p(equations)."""

    equations: Tensor  # (N,): a mask
    is_joint = False

    def evidence(self, prior: Prior, vectors: Tensor) -> Evidence:
        whole, (alone, rows) = super().evidence(prior, vectors), self._equations
        given = alone.evidence(prior, vectors[..., rows])
        logdet, gram = whole.logdet - given.logdet, whole.gram - given.gram
        return Evidence(logdet, gram, whole.count - given.count)

    def cheaper(self, rows: int) -> Likelihood:
        if len(self.data) <= rows:
            return self
        # Each kind has its own share, or many equations would crowd out the few data.
        kinds = ~self.equations, self.equations
        return self.given(*(self.data.sample(rows // 2, among=kind) for kind in kinds))

    @cached_property
    def informing(self) -> Dataset:
        return self.data.select(~self.equations)

    def _derivative_share(self, evidence: Evidence) -> Tensor:
        return self.data.values.new_ones(())

    @cached_property
    def _equations(self) -> tuple[Likelihood, Tensor]:
        return Likelihood(self.data.select(self.equations)), self.data.selection(self.equations)


@dataclass(frozen=True, eq=False)
class Divided(Likelihood):
    """For a solver that divides the points into parts. `labels`, `(P,)`, is each point's part."""

    labels: Tensor
    is_joint = False

    @property
    def takes_batches(self) -> bool:
        return False  # the parts are the batch

    def on(self, data: Dataset, rows: Tensor) -> Self:
        if data is self.data:
            return self
        return replace(self, data=data, labels=self.labels[self.data.point[rows].unique()])

    def given(self, rows: Tensor, equations: Tensor) -> Likelihood:
        return self.select(rows)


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

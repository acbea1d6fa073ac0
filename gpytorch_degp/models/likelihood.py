"""The marginal likelihood of some data, under one model or under an ensemble."""

from dataclasses import dataclass, replace

from torch import Tensor

from ..dataset import Dataset
from ..solvers.solver import Evidence, Solver, System
from ..solvers.span import exact_solver
from ..solvers.submodels import Partition, Submodels
from .prior import Prior, negative_log_likelihood


@dataclass(frozen=True, eq=False)
class Likelihood:
    """With a `partition`, it is that of `Submodels`, which explains `composite`."""

    data: Dataset
    partition: Partition | None = None
    composite: bool = False

    def solver(self, system: System) -> Solver:
        if self.partition is None:
            return exact_solver(system)
        return Submodels(system, self.partition, self.composite)

    def of(self, data: Dataset, points: Tensor | slice = slice(None)) -> "Likelihood":
        """The same for other `data`, whose points stand for these `points`."""
        old = self.partition
        partition = old and Partition(data, old.labels[points], old.count, old.distributed)
        return replace(self, data=data, partition=partition)

    def evidence(self, prior: Prior, vectors: Tensor | None = None) -> Evidence:
        vectors = prior.vectors(self.data) if vectors is None else vectors
        return self.solver(prior.system(self.data)).evidence(vectors)

    def offset(self, prior: Prior, evidence: Evidence) -> Tensor:
        """What turns the density of the data into that of derivatives along scaled unit rays."""
        orders = self.data.orders
        values = (orders == 0).sum()
        share = (evidence.count - values) / (len(orders) - values).clamp_min(1).double()
        return -share * self.data.ray_lengths(prior.scaling.width).log().sum()

    def loss(self, prior: Prior) -> Tensor:
        evidence = self.evidence(prior)
        return negative_log_likelihood(evidence) + self.offset(prior, evidence) + prior.penalty()

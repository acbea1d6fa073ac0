"""Conjugate gradients on all the data, with hyperparameters from a subset."""

import warnings
from functools import cache, partial

from ..data.dataset import Dataset
from ..data.preparation import Prepared
from ..prior.features import Conflicts, Feature
from ..prior.prior import Prior
from ..solvers.iterative import SUBSET_ROWS, ConjugateGradients, ConvergenceWarning
from ..solvers.span import exact_solver
from .kriging import Kriging, Solved
from .likelihood import Likelihood
from .method import Method
from .process import HeldOutValues, Process


class Iterative(Method):
    """It never forms the matrix."""

    NAME = "iterative"
    CONFLICTS = Conflicts('solver="iterative"', {})

    def likelihood(self, data: Dataset) -> Likelihood:
        return Likelihood(data.subset(SUBSET_ROWS))

    def posterior(self, prior: Prior, data: Prepared, sample: Likelihood) -> Solved:
        solver = ConjugateGradients(prior.system(data.data))
        process = _Iterated(prior, solver, sample)
        if solver.improves_on_subset(process.trend.residual, process.trend.solved_residual):
            return process
        message = (
            f"The iterative solver does no better than the exact one on {len(sample.data):,} "
            f'of the {len(data.data):,} rows, which is used instead. Try solver="vecchia".'
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return sample.posterior(prior)

    def validated(self, prior: Prior, data: Prepared, sample: Likelihood) -> Solved:
        return sample.posterior(prior)

    def features(self, data: Dataset, sample: Likelihood) -> set[Feature]:
        found = super().features(data, Likelihood(data))
        return found if sample.data is data else found | {Feature.ITERATED}


class _Iterated(Kriging):
    """Kriging without a factor, which held-out values and a traced variance both need."""

    def __init__(self, prior: Prior, solver: ConjugateGradients, sample: Likelihood) -> None:
        super().__init__(prior, solver)
        self.sample = sample

    def held_out(self) -> HeldOutValues:
        """Those of the subset alone."""
        return self.sample.posterior(self.prior).held_out()

    def traceable(self) -> Process:
        direct = cache(partial(exact_solver, self.solver.system))  # a mean alone never needs it
        return super().traceable()._with(_explained=lambda B, _: direct().explained(B))

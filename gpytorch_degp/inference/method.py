"""The interface of a way to infer. Nothing outside a method asks which one runs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..data.dataset import Dataset
from ..data.preparation import Prepared
from ..prior.features import Conflicts, Feature
from ..prior.prior import Prior
from .kriging import Solved
from .likelihood import Likelihood


@dataclass(frozen=True, eq=False)
class Method(ABC):
    """Its fields are its options. It holds no data."""

    NAME: ClassVar[str]
    CONFLICTS: ClassVar[Conflicts]
    AVERAGES: ClassVar[bool] = True  # whether a model may be the average of several

    @abstractmethod
    def likelihood(self, data: Dataset) -> Likelihood:
        """That which gives the hyperparameters: of all the `data`, or of a repeatable sample."""

    def posterior(self, prior: Prior, data: Prepared, sample: Likelihood) -> Solved:
        """Of the kernel's function. `sample` is the `likelihood`, prepared as `data` was."""
        return sample.posterior(prior)

    def validated(self, prior: Prior, data: Prepared, sample: Likelihood) -> Solved:
        """The posterior whose held-out values stand for this method's."""
        return self.posterior(prior, data, sample)

    def features(self, data: Dataset, sample: Likelihood) -> set[Feature]:
        """What other features must go with, on `data` whose `likelihood` is `sample`."""
        return {Feature.WIDE} if sample.is_wide else set()

    def outliers(
        self, prior: Prior, data: Prepared, sample: Likelihood, suspects: Tensor
    ) -> Tensor | None:
        """The points of gross errors, if it can look for them beyond the `sample` that `fit` saw.

        Those are `(m, d)`, as are the `suspects` that the fit found.
        """
        return None

    def described(self) -> dict[str, str]:
        """Lines for a model's summary."""
        return {"solver": self.NAME}


class Exact(Method):
    """One factor of the whole matrix, or of its part in the span of the points."""

    NAME = "cholesky"
    CONFLICTS = Conflicts('solver="cholesky"', {})

    def likelihood(self, data: Dataset) -> Likelihood:
        return Likelihood(data)

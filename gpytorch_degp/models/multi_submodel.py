"""The weighted ensemble of derivative-enhanced Gaussian processes (WDEGP)."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from ..arguments.arrays import ArrayLike
from ..data.groups import label_points
from ..data.tables import Table
from ..inference.ensemble import Ensemble, EnsembleProcess
from ..inference.units import in_user_units
from ..kernels.radial import squared_distances
from ..migrations import upgraded_ensemble
from ..operators import Operators
from ..prior.features import Feature
from ..solvers.ranks import check_distributed
from .base import DerivativeModel
from .derivative_gp import DerivativeGP
from .multi_output import MultiOutputGP
from .posterior import Posterior
from .state import ModelState


class MultiSubmodel(DerivativeModel):
    """Predicts Σ wₖ(x) μₖ(x), where submodel k has all the values and its own group's derivatives.

    The weights sum to 1, and are 1 or 0 at the data (Han, Zhang, Song and Zhang 2017). The loss
    is the mean of the submodels' losses. The full matrix of large data is never formed.

    Args:
        model: Holds the data and the hyperparameters, which the two models share.
        groups: A count, for compact groups of equal size, or disjoint lists of row numbers of
            `train_X`. Other points join the nearest group. Points far closer together than the
            design's spacing share the first of their groups.
        distributed: Whether each process of `torch.distributed` holds only its share of the
            submodels. All of them must then make the same calls, with the same data.
    """

    method: Ensemble

    def __init__(
        self, model: DerivativeGP, groups: int | Iterable[ArrayLike], *, distributed: bool = False
    ) -> None:
        super().__init__()
        Ensemble.CONFLICTS.check({Feature.OUTPUTS} if isinstance(model, MultiOutputGP) else set())
        if not isinstance(model, DerivativeGP) or model.batch_shape or not len(model.data):
            raise ValueError("model must be a DerivativeGP that has data, and no batches of it.")
        model.method.CONFLICTS.check({Feature.ENSEMBLE})
        check_distributed(distributed)
        points, given = map(model.scaling.unit_points, (model.data.points, model.train_X))
        self.method, self.model = Ensemble(*label_points(points, given, groups), distributed), model

    @classmethod
    def of(cls, model: DerivativeGP, labels: Tensor, count: int, distributed: bool = False) -> Self:
        """With the groups that a stored ensemble had: one label for each of the data's points."""
        ensemble = cls.__new__(cls)
        DerivativeModel.__init__(ensemble)
        ensemble.method, ensemble.model = Ensemble(labels, count, distributed), model
        return ensemble.train(model.training)

    def __getattr__(self, name: str) -> Any:
        """The data and the hyperparameters are those of `model`."""
        if name in ("model", "method") or name.startswith("__") or name in self._modules:
            return super().__getattr__(name)
        return getattr(self.model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_state = name in ModelState.__annotations__ and name != "method" and name[0] != "_"
        if is_state or name in ("input_transform", "outcome_transform"):
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_ensemble(state))

    def weights(self, X: ArrayLike) -> Tensor:
        """The weight of each of the M submodels at `X`, `(..., n, d)` → `(..., n, M)`."""
        rows = self._rows(X, None)
        with torch.set_grad_enabled(rows.requires_grad and torch.is_grad_enabled()):
            return rows.from_unbatched(self._ensemble().weights(rows.unbatched()))

    def submodel_posteriors(self, X: ArrayLike, operators: Operators = None) -> list[Posterior]:
        """Each submodel's own posterior; the arguments are those of `posterior`."""
        rows = self._rows(X, operators)
        members = map(self._ensemble().member, range(self.method.count))
        return [Posterior(in_user_units(each), rows, rows.X.new_zeros(1, 1)) for each in members]

    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        model, update = self.model._extended(tables, bounds, measured)
        method, new, old = self.method, model.data.points, self.data.points
        distances = squared_distances(*map(self.scaling.unit_points, (new, old)))
        labels = method.labels.to(old.device)[distances.argmin(-1)]
        replaced = {id(self.model): model, id(method): replace(method, labels=labels)}
        return copy.deepcopy(self, replaced).eval(), update

    def _ensemble(self) -> EnsembleProcess:
        return cast(EnsembleProcess, self._cached().solved)

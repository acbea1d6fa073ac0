"""The weighted ensemble of derivative-enhanced Gaussian processes (WDEGP)."""

from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from ..arrays import ArrayLike
from ..kernels.radial import squared_distances
from ..observations import Table
from ..operators import Operator
from ..solvers.ranks import check_distributed
from ..solvers.submodels import Partition
from .base import DerivativeModel
from .derivative_gp import DerivativeGP
from .ensemble import Ensemble
from .groups import label_points
from .inference import Grouped
from .posterior import Posterior
from .unwarped import Unwarped
from .updatable import UpdatableModel


def _of_model(name: str) -> Any:
    return property(lambda self: getattr(self.model, name))


class MultiSubmodel(UpdatableModel):
    """Predicts Σ wₖ(x) μₖ(x), where submodel k has all the values and its own group's derivatives.

    The weights sum to 1, and are 1 or 0 at the data (Han, Zhang, Song and Zhang 2017). The loss
    is the mean of the submodels' losses. The full matrix is never formed.

    Args:
        model: Holds the data and the hyperparameters, which the two models share.
        groups: A count, for compact groups of equal size, or disjoint lists of row numbers of
            `train_X`. Other points join the nearest group. Points far closer together than the
            design's spacing share the first of their groups.
        distributed: Whether each process of `torch.distributed` holds only its share of the
            submodels. All of them must then make the same calls, with the same data.
    """

    data = _of_model("data")
    columns = _of_model("columns")
    output = _of_model("output")
    covar_module = _of_model("covar_module")
    mean_module = _of_model("mean_module")
    likelihood = _of_model("likelihood")
    warp = _of_model("warp")
    terms = _of_model("terms")
    output_warp = _of_model("output_warp")
    chooses_output_warp = _of_model("chooses_output_warp")
    scaling = _of_model("scaling")
    discrete = _of_model("discrete")
    roles = _of_model("roles")
    bounds = _of_model("bounds")
    _fantasies = _of_model("_fantasies")
    record = _of_model("record")
    has_default_kernel = _of_model("has_default_kernel")
    train_X = _of_model("train_X")
    variance_scale = _of_model("variance_scale")
    train_inputs = _of_model("train_inputs")
    train_targets = _of_model("train_targets")

    def __init__(
        self, model: DerivativeGP, groups: int | Iterable[ArrayLike], *, distributed: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(model, DerivativeGP) or model.batch_shape or not len(model.data):
            raise ValueError("model must be a DerivativeGP that has data, and no batches of it.")
        check_distributed(distributed)
        self.model = model
        points, given = map(model.scaling.unit_points, (model.data.points, model.train_X))
        self._partition = Partition(model.data, *label_points(points, given, groups), distributed)

    @classmethod
    def from_labels(
        cls, model: DerivativeGP, labels: Tensor, count: int, distributed: bool = False
    ) -> Self:
        """With the groups that a stored ensemble had: one label for each of the data's points."""
        ensemble, labels = cls.__new__(cls), labels.to(model.train_X.device)
        DerivativeModel.__init__(ensemble)
        ensemble.model, ensemble._partition = (
            model,
            Partition(model.data, labels, count, distributed),
        )
        return ensemble.train(model.training)

    @property
    def partition(self) -> Partition:
        """Which rows each submodel holds, on the device that the model is on now."""
        return self.inference_on_all().partition

    @property
    def whole_models(self) -> list[DerivativeModel]:
        return [self, self.model]

    def inference_on_all(self) -> Grouped:
        made = self._partition
        labels = made.labels.to(self.data.points.device)
        return Grouped(self.data, labels, made.count, made.distributed)

    def weights(self, X: ArrayLike) -> Tensor:
        """The weight of each of the M submodels at `X`, `(..., n, d)` → `(..., n, M)`."""
        rows = self._rows(X, None)
        with torch.set_grad_enabled(rows.requires_grad and torch.is_grad_enabled()):
            return self._ensemble().weights(rows.unbatched()).unflatten(0, rows.X.shape[:-1])

    def submodel_posteriors(
        self, X: ArrayLike, operators: Operator | Iterable[Operator] | None = None
    ) -> list[Posterior]:
        """Each submodel's own posterior; the arguments are those of `posterior`."""
        rows, ensemble = self._rows(X, operators), self._ensemble()
        noise = rows.X.new_zeros(1, 1)
        members = [ensemble.member(k) for k in range(self._partition.count)]
        return [Posterior(m if m.prior.is_linear else Unwarped(m), rows, noise) for m in members]

    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        model, update = self.model._extended(tables, bounds, measured)
        made, new, old = self._partition, model.data.points, self.data.points
        distances = squared_distances(*map(self.scaling.unit_points, (new, old)))
        labels = made.labels.to(old.device)[distances.argmin(-1)]
        return self.from_labels(model, labels, made.count, made.distributed), update

    def _ensemble(self) -> Ensemble:
        ensemble = self.predictor().root
        assert isinstance(ensemble, Ensemble)
        return ensemble

    def _shared(self) -> list[object]:
        return [self._partition, *self.model._shared()]

    def _details(self) -> dict[str, str]:
        sizes = self._partition.labels.bincount(minlength=self._partition.count)
        groups = f"{len(sizes)}, of {sizes.min()} to {sizes.max()} points"
        return {**super()._details(), "groups": groups}

"""Conditioning and fantasies: new models that have more data, and the same hyperparameters."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import torch
from botorch.models.model import FantasizeMixin
from botorch.sampling import MCSampler
from torch import Tensor

from ..arrays import ArrayLike
from ..labels import Labels
from ..observations import Bounded, Layout, Observed, Table, tables_at
from ..operators import Operator
from ..sums import sums_for
from .base import DerivativeModel
from .columns import check_categories
from .predictors import Predictor, conditioned
from .prior import Prior


class UpdatableModel(DerivativeModel, FantasizeMixin):  # type: ignore[misc]  # `posterior` differs
    """A model that can be given more data."""

    _fantasies: list[Table]  # those with batch dimensions, and any that came after them

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(table.batch_shape for table in self._fantasies))

    def condition_on_observations(  # type: ignore[override]
        self,
        X: ArrayLike,
        Y: ArrayLike,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed | Bounded] = (),
        *,
        noise: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
    ) -> Self:
        """A new model with more data and the same hyperparameters.

        A `DerivativeGP` updates its factor. In a `MultiSubmodel`, each new point joins the nearest
        group; batches of data, and fantasies, update the prediction by its error covariance.

        Args:
            X: `(..., q, d)`.
            Y: `(q,)` or `(..., q, 1)`; `None` for derivatives alone.
            noise: Known variances of `Y`. The other arguments are as for `DerivativeGP`.
        """
        given = {"Y": Y, "noise": noise, "grad": grad, "grad_var": grad_var, "hess": hess}
        tables, bounds = self._tables_at(self._points(X), self._labels(X), given, derivatives)
        for table in *tables, *bounds:
            check_categories(table.X, self.discrete, self.scaling, self.columns)
        return self._given(tables, bounds, measured=True)

    def get_fantasy_model(
        self, inputs: Tensor, targets: Tensor, noise: Tensor | None = None
    ) -> Self:
        """`condition_on_observations` for `ModelListGP`, which leaves off the output dimension."""
        noise = None if noise is None else noise[..., None]
        return self.condition_on_observations(inputs, targets[..., None], noise=noise)

    def fantasize(  # type: ignore[override]
        self,
        X: Tensor,
        sampler: MCSampler,
        observation_noise: Tensor | None = None,
        operators: Operator | Iterable[Operator] | None = None,
        propagate_grads: bool = False,
    ) -> Self:
        """A batch of models, `(fantasies, ...)`, each given a sample of `operators` at `X`.

        Args:
            X: `(..., q, d)`.
            sampler: Draws the fantasies.
            observation_noise: Variances that broadcast to `(..., q, k)`. By default, the mean
                noise of the data of the same order.
            operators: By default, the value.
            propagate_grads: BoTorch's flag. Gradients to `X` always propagate.
        """
        X, listed = self._points(X), self._operators(X, operators)
        noise = True if observation_noise is None else observation_noise
        posterior = self.posterior(X, observation_noise=noise, operators=listed)
        if X.shape[-2]:
            values = sampler(posterior)
        else:
            values = posterior.mean.expand(*sampler.sample_shape, *posterior.mean.shape)
        # These variances are already the calibrated model's own.
        variances = posterior.noise / self.predictor().prior.noise.stated_inflation
        return self._given([Table(X, listed, values, variances)], [], measured=False)

    def _tables_at(
        self, X: Tensor, labels: Labels, given: dict[str, ArrayLike], derivatives: Any
    ) -> tuple[list[Table], list[Table]]:
        """The measurements, and the bounds."""
        layout = Layout(self.roles.names, self.roles.axes)
        tables, bounds = tables_at(X, labels, layout, given, derivatives)
        limits = (self.roles.without_slopes(table) for table in bounds)
        return (
            [self.roles.without_slopes(table) for table in tables],
            [table for table in limits if not table.values.isnan().all()],
        )

    def new_predictor(self, prior: Prior) -> Predictor:
        return _conditioned(super().new_predictor(prior), self._fantasies)

    def _given(self, tables: list[Table], bounds: list[Table], measured: bool) -> Self:
        model, update = self._extended(tables, bounds, measured)
        if update is None or bounds:
            return model
        if model._fantasies or (self._cache is not None and self.predictor().updates_left > 0):
            model._remember(_conditioned(self.predictor(), update))
        return model

    @abstractmethod
    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        """A copy with those too; and the tables that update this model's predictor, if any can.

        Unlike fantasies, `measured` tables have the faults of their sources.
        """


def _conditioned(predictor: Predictor, tables: Iterable[Table]) -> Predictor:
    for X, operators, values, variances in tables:
        rows = sums_for(X, operators)
        predictor = conditioned(predictor, rows, rows.flatten(values), rows.flatten(variances))
    return predictor

"""What `DerivativeGP` and `MultiSubmodel` share: predicting, conditioning and BoTorch's hooks."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, NoReturn, Self, cast

import numpy as np
import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin
from botorch.sampling import MCSampler
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from numpy.typing import NDArray
from torch import Tensor

from ..arguments.arrays import ArrayLike, as_points
from ..arguments.categories import with_codes
from ..arguments.labels import Labels, in_column_order, labels_of
from ..data.observations import Bounded, Observed
from ..data.tables import Table, tables_at
from ..kernels.covariance import probe_at
from ..operators import Operator, Operators, Partial
from ..operators.algebra import as_operators
from ..operators.rows import Rows
from ..operators.sums import sums_for
from ..prior.description import description, distrust
from ..prior.hyperpriors import typical_lengthscale
from ..prior.levels import check_categories
from ..prior.structure import Structure
from ..prior.summary import summary
from ..prior.transforms import queried, steps_of
from .posterior import Normal, Posterior, noise_table, transformed
from .state import ModelState


def _refusing_ambiguous_third[F: Callable](method: F) -> F:
    """BoTorch's third argument is the noise. With one input, that has a gradient's shape."""

    @wraps(method)
    def checked(model: ModelState, *given: Any, **named: Any) -> Any:
        if len(given) > 2 and given[2] is not None and model.data.dim == 1:
            raise TypeError("A third positional argument is ambiguous; expected grad= or noise=.")
        return method(model, *given, **named)

    return cast(F, checked)


class DerivativeModel(ModelState, GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    """A single-output BoTorch model of f, which can also predict any derivative of f."""

    custom_fit: Any  # BoTorch's hook, which `fitting` supplies
    _num_outputs, _has_warned = 1, False

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The points that have values, as BoTorch expects."""
        return (self.measurements.values()[0],)

    @property
    def train_targets(self) -> Tensor:
        """The values alone, in the user's units."""
        return self.measurements.values()[1]

    @property
    def train_X(self) -> Tensor:
        """The points as given, `(n, d)`, followed by those of `condition_on_observations`."""
        return self.measurements.tables[0].X

    @property
    def residual(self) -> float | None:
        """The iterative solver's largest relative residual so far; `None` for exact solvers."""
        return self._cached().solved.solver.residual

    def posterior(  # type: ignore[override]
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        operators: Operators = None,
    ) -> Posterior:
        """The posterior of k operators at each point, in the user's units; differentiable in X.

        Args:
            X: `(..., n, d)`.
            output_indices: `None` or `[0]`.
            observation_noise: `True` adds the mean noise of the data of the same order. A tensor
                that broadcasts to `(..., n, k)`, or has one entry per point, adds those variances.
            posterior_transform: Applied to the result.
            operators: By default, the value.

        Returns:
            A posterior whose `mean` and `variance` are `(..., n, k)`.
        """
        # With a noise tensor, a model list passes the output's number in the list.
        listed = isinstance(observation_noise, Tensor) and len(output_indices or ()) == 1
        if output_indices is not None and list(output_indices) != [0] and not listed:
            raise ValueError(f"output_indices is {output_indices}; expected None or [0].")
        return self._posterior_at(
            self._queried(X, operators), observation_noise, posterior_transform
        )

    def _posterior_at(
        self, rows: Rows, observation_noise: bool | Tensor, transform: PosteriorTransform | None
    ) -> Posterior:
        process = self.process()
        noise = rows.X.new_zeros(1, 1)
        if isinstance(observation_noise, Tensor):
            noise = noise + noise_table(observation_noise, rows)
        elif observation_noise:
            noise = rows.unflatten(process.noise(rows, stated_too=True))
        return transformed(Posterior(process, rows, noise), transform, rows.X)

    def predict(
        self,
        X: ArrayLike,
        operators: Operators = None,
        return_std: bool = False,
    ) -> NDArray | tuple[NDArray, NDArray]:
        """The posterior mean as a NumPy array, and if `return_std` also the standard deviation.

        Args:
            X: `(n, d)`, or one point, `(d,)`.
            operators: By default, the value.

        Returns:
            Arrays of shape `(n,)`, or `(n, k)` with k `operators`.
        """
        listed = None if operators is None else as_operators(operators)
        self.warn_if_untrained()
        is_plain = not (return_std or "input_transform" in self.full._modules)
        if is_plain and (quick := self._at_one_point(X, listed)) is not None:
            return quick
        with torch.no_grad():
            return self.posterior(X, operators=listed).arrays(listed is None, return_std)

    @_refusing_ambiguous_third
    def condition_on_observations(  # type: ignore[override]
        self,
        X: ArrayLike,
        Y: ArrayLike,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed | Bounded] = (),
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
        tables, bounds = tables_at(self._points(X), self._labels(X), self.roles, given, derivatives)
        for table in *tables, *bounds:
            check_categories(table.X, self.discrete, self.scaling, self.columns)
        return self._with_more(tables, bounds, measured=True)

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
        operators: Operators = None,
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
        posterior = self._posterior_at(self._rows(X, listed), noise, None)
        if X.shape[-2]:
            values = sampler(posterior)
        else:
            values = posterior.mean.expand(*sampler.sample_shape, *posterior.mean.shape)
        # These variances are already the calibrated model's own.
        variances = posterior.noise / self.process().prior.noise.stated_inflation
        return self._with_more([Table(X, listed, values, variances)], [], measured=False)

    def __call__(self, X: Tensor) -> MultivariateNormal:  # type: ignore[override]
        """In eval mode, the posterior of the values."""
        if self.training:
            raise RuntimeError(
                "mll(model(X), y) would train on the values alone. Use fit(model), "
                "fit_gpytorch_mll(mll), or model.loss() in your own loop."
            )
        return Normal.of(self.posterior(X))

    def forward(self, X: Tensor) -> NoReturn:
        """Refused: its callers take it for the prior of all the data."""
        raise NotImplementedError(
            "forward would give a prior of the values alone, without the derivatives. Use "
            "model.posterior(X) to predict, and leave_one_out(model) in place of loo_cv."
        )

    def subset_output(self, idcs: list[int]) -> Self:
        """BoTorch's hook for choosing outputs, of which there is only one."""
        if list(idcs) not in ([0], [-1]):
            raise ValueError(f"idcs is {idcs}; expected [0], as the model has one output.")
        return self

    def compute_custom_loss(self, mll: MarginalLogLikelihood) -> Tensor:
        """BoTorch's hook for its own optimisers: the loss per row."""
        check_marginal(mll)
        return self.loss() / max(len(self.data), 1)

    def load_state_dict(  # type: ignore[override]
        self,
        state_dict: Mapping[str, Any],
        strict: bool = True,
        assign: bool = False,
        keep_transforms: bool = True,
    ) -> Any:
        """Load hyperparameters and scaling. The data stays as the model was given it.

        Args:
            keep_transforms: BoTorch's flag. The scaling is always loaded, as the rest needs it.
        """
        return torch.nn.Module.load_state_dict(self, state_dict, strict, assign)

    def _set_transformed_inputs(self) -> None:
        """BoTorch's hook for transforming the data, which here stays raw."""

    def __repr__(self) -> str:
        details = {"structure": self.described(), "warp": self.warp.chosen or "none"}
        if not self.record.searched_points and self.structure == Structure():
            details["structure"] += " (fit has not chosen it)"
        if others := self.others:
            details["structure"] += (
                f" (weight {self.weight:.2f}, in an average of {1 + len(others)})"
            )
        details |= self.roles.described(self.data.points, self.columns)
        if bounds := self.measurements.bounds:
            details["bounds"] = f"{sum(int((~t.values.isnan()).any(-1).sum()) for t in bounds)}"
        if sentences := self.distrusted():
            details["distrusted"] = " ".join(sentences)
        details |= self.method.described()
        return summary(type(self).__name__, self.data, self.prior, self.columns, details)

    def warn_if_untrained(self) -> None:
        """Once, for the caller of `predict`."""
        if not (self.record.searched_points or self._has_warned) and self._is_untrained():
            self._has_warned = True
            message = "This model was never fitted, so its predictions are poor. Call fit(model)."
            warnings.warn(message, stacklevel=3)

    def described(self) -> str:
        """The structure that `fit` found, in plain words."""
        return description(self.prior, self.columns)

    def distrusted(self) -> list[str]:
        """One sentence for each part of the data that `fit` rescaled or left out."""
        return distrust(self.record.trust, self.train_X, self.columns)

    @abstractmethod
    def _extended(
        self, tables: list[Table], bounds: list[Table], measured: bool
    ) -> tuple[Self, list[Table] | None]:
        """A copy with those too; and the tables that update this model's posterior, if any can.

        Unlike fantasies, `measured` tables have the faults of their sources.
        """

    def _with_more(self, tables: list[Table], bounds: list[Table], measured: bool) -> Self:
        model, update = self._extended(tables, bounds, measured)
        if update is not None and not bounds:
            model._update_from(self, update)
        return model

    def _is_untrained(self) -> bool:
        """Whether the default kernel is still as it was built."""
        if not self.has_default_kernel or not len(self.data):
            return False
        built = typical_lengthscale(self.scaling, torch.ones_like(self.scaling.span))
        return torch.allclose(self.covar_module.base_kernel.lengthscale[0], built)

    def _at_one_point(self, X: ArrayLike, operators: list[Operator] | None) -> NDArray | None:
        """`predict` by a shorter way, for what optimisers ask in a loop; or else `None`."""
        d, labels = self.data.dim, Labels(columns=self.columns)
        wanted = [operator.matched(labels) for operator in operators or [Partial()]]
        partials = (o for o in wanted if isinstance(o, Partial) and o.order < 2 and not o.names)
        entries = [sum(partial.axes) + partial.order for partial in partials]
        if len(entries) < len(wanted) or max(entries) > d:  # of the value and then the gradient
            return None
        if not (type(X) is np.ndarray and X.shape in ((d,), (1, d)) and X.dtype == np.float64):
            if (points := self._points(X)).shape != (1, d):
                return None
            X = points.numpy(force=True)
        if not np.isfinite(X).all() or (mean := self.process().point_mean) is None:
            return None
        found = np.append(*mean(X.reshape(d)))[entries]
        return found if operators is None else found[None]

    def _points(self, X: ArrayLike) -> Tensor:
        ordered = in_column_order(X, "X", self.columns)
        coded = with_codes(ordered, self.roles.names)
        points = as_points(coded, "X", self.data.dim, self.data.points.device).clone()
        check_categories(points, self.discrete, self.scaling, self.columns)
        return points

    def _labels(self, X: ArrayLike) -> Labels:
        """Those that data and rays at the points `X` must match."""
        return Labels(labels_of(X, one_point=self.data.dim > 1).rows, self.columns)

    def _operators(self, X: ArrayLike, operators: Operators) -> list[Operator]:
        labels = self._labels(X)
        return [operator.matched(labels) for operator in as_operators(operators)]

    def _queried(self, X: ArrayLike, operators: Operators) -> Rows:
        """`_rows`, after any transform that is for predictions alone, such as a perturbation."""
        if steps := steps_of(getattr(self, "input_transform", None), on_train=False):
            operators, X = self._operators(X, operators), self._points(X)
            for step in steps:
                X = queried(step, X)
        return self._rows(X, operators)

    def _rows(self, X: ArrayLike, operators: Operators) -> Rows:
        rows = sums_for(self._points(X), self._operators(X, operators))
        if rows.terms.slots and not self.has_default_kernel:
            order, moved = len(rows.terms.slots), rows.terms.moved()
            if order > self.data.max_order or (moved & ~self.data.moved).any():
                self._check_order(order, moved)
        return rows

    def _check_order(self, order: int, moved: Tensor) -> None:
        """Refuse derivatives of `order`, along the inputs `moved`, that the kernel lacks."""
        points = self.data.points if len(self.data) else self.scaling.lower[None]
        self.prior.covariance.check(order, probe_at(points, moved))


def check_marginal(mll: MarginalLogLikelihood) -> None:
    """Refuse a loss of GPyTorch's that is not the one that these models minimise."""
    if type(mll).forward is not ExactMarginalLogLikelihood.forward:
        raise ValueError(f"mll is a {type(mll).__name__}; expected an ExactMarginalLogLikelihood.")

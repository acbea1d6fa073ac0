"""A model that is trained on minibatches of values and derivatives."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import Model
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from gpytorch.mlls import AddedLossTerm
from gpytorch.models import ApproximateGP
from gpytorch.variational import (
    CholeskyVariationalDistribution,
    NaturalVariationalDistribution,
    VariationalStrategy,
)
from linear_operator.operators import DiagLinearOperator
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import normalize, pad

from ..arguments.arrays import ArrayLike, as_points
from ..arguments.labels import Labels, in_column_order, labels_of
from ..data.columns import Roles
from ..data.observations import Observed
from ..data.tables import Table, tables_at
from ..inference.sparse import Sparse
from ..kernels import WarpedKernel
from ..kernels.combinations import Mapped, Scaled
from ..kernels.covariance import Covariance, probe_at
from ..kernels.networks import Features
from ..kernels.translate import covariance_of
from ..operators import SUMS, Operator, Operators, Partial
from ..operators.algebra import as_operators
from ..operators.rows import Rows, Slot
from ..operators.sums import sums_for
from ..prior.fingerprint import contents
from ..prior.means import mean_of
from .modules import adopt, default_kernel
from .posterior import Normal, Posterior, noise_table, transformed
from .state import on_its_own

FEATURES, WIDTH = 8, 64  # of the default kernel's network


class VariationalDerivativeGP(ApproximateGP, Model):
    """A sparse Gaussian process whose cost for a step does not grow with the data.

    It sums the data up in the value and p learned directional derivatives at each inducing point
    (Padidar, Zhu, Huang, Gardner and Bindel 2021). With M = m(1 + p) of those, a minibatch of b
    points with their gradients takes O(bdM² + M³) steps. Train it with GPyTorch's
    `VariationalELBO` on the result of `minibatch`, whose `num_data` counts all observed numbers.

    Args:
        inducing_points: Where they start, `(m, d)`, such as a sample of the data's points. Their
            range scales the inputs, and their dtype and device are the model's.
        covar_module: The kernel on the scaled inputs. By default, a scaled RBF of the inputs
            and of eight features that a small network learns from them.
        directions: p, which is at most d.
        natural: Whether its `variational_parameters` are for `gpytorch.optim.NGD`, not Adam.

    Attributes:
        y_mean, y_std: Those of the first minibatch's values, which standardise all of them.
        log_noise_scale: The noise of each input's slopes, and then of other rows by their order,
            over that which the likelihood has for the values. It is learned.
    """

    num_outputs, batch_shape = 1, torch.Size()
    variational_strategy: _Strategy
    register_added_loss_term: Any
    update_added_loss_term: Any
    lower: Tensor
    span: Tensor
    y_mean: Tensor
    y_std: Tensor
    is_scaled: Tensor
    _cache: tuple[list[Any], Sparse] | None = None

    def __init__(
        self,
        inducing_points: ArrayLike,
        covar_module: Kernel | None = None,
        *,
        directions: int = 2,
        natural: bool = False,
    ) -> None:
        Z = as_points(inducing_points, "inducing_points").detach()
        Z = Z.to(inducing_points) if torch.is_tensor(inducing_points) else Z
        if Z.ndim != 2 or not (len(Z) and Z.is_floating_point()):
            raise ValueError(
                f"inducing_points is {Z.dtype}, {tuple(Z.shape)}; expected floats, (m, d)."
            )
        if not (isinstance(directions, int) and directions >= 0):
            raise ValueError(f"directions is {directions!r}; expected a whole number, 0 or more.")
        (lower, upper), d = Z.aminmax(dim=0), Z.shape[-1]
        span = (upper - lower).where(upper > lower, 1)
        super().__init__(_Strategy(self, (Z - lower) / span, min(directions, d), natural))
        self.columns, self.natural = labels_of(inducing_points).columns, natural
        self.has_default_kernel, self.mean_module = covar_module is None, ConstantMean()
        self.covar_module = covar_module or _deep_kernel(span)
        self.log_noise_scale = Parameter(span.new_zeros(d + SUMS))
        buffers = {"lower": lower, "span": span, "y_mean": 0, "y_std": 1, "is_scaled": False}
        for name, value in buffers.items():
            self.register_buffer(
                name, torch.as_tensor(value, dtype=None if value is False else Z.dtype)
            )
        self.register_added_loss_term("noise_scales")
        adopt(self, Z)
        self._check(self.variational_strategy.inducing_rows())

    def minibatch(
        self,
        X: ArrayLike,
        Y: ArrayLike,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed] = (),
    ) -> tuple[MultivariateNormal, Tensor]:
        """The marginals and the targets of all that was observed, for `VariationalELBO`.

        Both are flat, without the entries that are NaN. They are standardised, and each kind of
        derivative is also divided by its noise scale, so that one likelihood serves for all.

        Args:
            X: `(b, d)`.
            Y: `(b,)`, or `None` for derivatives alone.
            grad: `(b, d)`.
            derivatives: Any other data of this step, as a list of `Observed`.
        """
        tables = self._tables(X, Y, grad, derivatives)
        if self.training and not self.is_scaled:
            self._scale_by(tables)
        blocks, targets, logs = [], [], []
        for table in tables:
            rows, values = (
                self._rows(table.X, table.operators),
                table.values.to(self.span).flatten(),
            )
            seen = (~values.isnan()).nonzero()[:, 0]
            scales = self.log_noise_scale.new_zeros(1), self.log_noise_scale
            own = torch.cat(scales)[list(map(self._kind, table.operators))]
            logs.append(rows.flatten(own + self._lengths(rows).log())[seen])
            targets.append((values - self.y_mean * rows.flatten(rows.value_part()))[seen])
            blocks.append((rows, seen))
        log_units = torch.cat(logs)
        self.update_added_loss_term("noise_scales", _Jacobian(log_units.mean()))
        found = self.variational_strategy(self.lower[None], blocks=blocks)
        units, scale = self.y_std * log_units.exp(), (-log_units).exp()
        return _marginals(scale * found.mean, scale**2 * found.variance), torch.cat(targets) / units

    def __call__(self, X: ArrayLike, prior: bool = False) -> MultivariateNormal:  # type: ignore[override]
        """The values at `X`, `(n, d)`, in the user's units; in training, just their marginals."""
        if prior:
            return self.forward(X)
        if not self.training:
            return Normal.of(self.posterior(X))
        rows = self._rows(self._points(X).to(self.span), [Partial()])
        self.update_added_loss_term("noise_scales", _Jacobian(self.span.new_zeros(())))
        everything = torch.arange(rows.size, device=self.span.device)
        found = self.variational_strategy(self.lower[None], blocks=[(rows, everything)])
        return _marginals(self.y_mean + self.y_std * found.mean, self.y_std**2 * found.variance)

    def forward(self, X: ArrayLike) -> MultivariateNormal:
        """The prior of the values."""
        U = (self._points(X).to(self.span) - self.lower) / self.span
        mean = self.y_mean + self.y_std * self.mean_module(U)
        return Normal(mean, self.covar_module(U) * self.y_std**2)

    def posterior(  # type: ignore[override]
        self,
        X: ArrayLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        operators: Operators = None,
    ) -> Posterior:
        """As for `DerivativeGP`, in float64. Any `observation_noise` must be a tensor."""
        if observation_noise is True:
            raise ValueError(
                "The model does not hold its likelihood; expected the variances as a tensor, such "
                "as likelihood.noise * model.y_std**2."
            )
        labels, points = self._labels(X), self._points(X)
        rows = sums_for(points, [operator.matched(labels) for operator in as_operators(operators)])
        self._check(rows)
        noise = points.new_zeros(1, 1)
        if isinstance(observation_noise, Tensor):
            noise = noise + noise_table(observation_noise.detach(), rows)
        return transformed(Posterior(self._process(), rows, noise), posterior_transform, points)

    def predict(
        self, X: ArrayLike, operators: Operators = None, return_std: bool = False
    ) -> NDArray | tuple[NDArray, NDArray]:
        """As for `DerivativeGP`."""
        with torch.no_grad():
            return self.posterior(X, operators=operators).arrays(operators is None, return_std)

    def __getstate__(self) -> dict[str, Any]:
        """Without the graphs of the last step, which cannot be copied."""
        self.variational_strategy._clear_cache()
        return super().__getstate__() | {
            "_cache": None,
            "_added_loss_terms": {"noise_scales": None},
        }

    def _points(self, X: ArrayLike) -> Tensor:
        ordered = in_column_order(X, "X", self.columns)
        return as_points(ordered, "X", len(self.span), self.span.device)

    def _labels(self, X: ArrayLike) -> Labels:
        return Labels(labels_of(X, one_point=len(self.span) > 1).rows, self.columns)

    def _tables(self, X: ArrayLike, Y: ArrayLike, grad: ArrayLike, others: Iterable) -> list[Table]:
        """With the values and the gradients as one, as they share their distances."""
        given = {"Y": Y, "noise": None, "grad": grad, "grad_var": None, "hess": None}
        tables, bounds = tables_at(self._points(X), self._labels(X), Roles(), given, others)
        if bounds or any(table.batch_shape or table.variances.isfinite().any() for table in tables):
            raise ValueError("A minibatch takes no Bounded, stated variances or batch dimensions.")
        if all(table.values.isnan().all() for table in tables):
            raise ValueError("The minibatch has no observations; expected some that are not NaN.")
        if grad is None:
            return tables
        first, second, *rest = tables
        values = torch.cat([first.values, second.values], -1)
        return [first._replace(operators=first.operators + second.operators, values=values), *rest]

    def _rows(self, X: Tensor, operators: list[Operator]) -> Rows:
        """On the scaled inputs."""
        self._check(rows := sums_for(X.to(self.span), operators))
        return self._scaled(rows)

    def _scaled(self, rows: Rows) -> Rows:
        return rows.mapped((rows.X - self.lower) / self.span, lambda ray: ray / self.span)

    def _check(self, rows: Rows) -> None:
        """Refuse derivatives that the kernel lacks."""
        if not self.has_default_kernel:
            probe = probe_at(self.variational_strategy.inducing_points.detach(), rows.terms.moved())
            covariance_of(self.covar_module).check(len(rows.terms.slots), probe)

    def _kind(self, operator: Operator) -> int:
        """0 for a value, and else 1 more than its place in `log_noise_scale`."""
        if isinstance(operator, Partial) and operator.order == 1:
            return 1 + operator.axes[0]
        return operator.group and len(self.span) + operator.group

    @staticmethod
    def _lengths(rows: Rows) -> Tensor:
        """The size of each operator, `(n or 1, k)`."""
        sizes = (ray.norm(dim=-1) + (0 if idle is None else idle) for ray, idle in rows.terms.slots)
        squares = math.prod(sizes, start=torch.ones_like(rows.terms.value_part())).square()
        weights = getattr(rows, "weights", squares.new_ones(1))
        return (squares.unflatten(-1, (rows.width, -1)) * weights**2).sum(-1).sqrt().detach()

    @torch.no_grad()
    def _scale_by(self, tables: list[Table]) -> None:
        """The output's units, and first guesses at the noise scales and the lengthscales."""
        values, d = tables[0].values[:, 0], len(self.span)
        values, sizes = values[~values.isnan()], torch.full_like(self.log_noise_scale, torch.nan)
        for table in tables:
            lengths = self._lengths(self._rows(table.X, table.operators))
            own = (table.values / lengths).square().nanmean(0).sqrt()
            for operator, size in zip(table.operators, own, strict=True):
                if operator.group and size > 0:
                    sizes[self._kind(operator) - 1] = size
        spread = values.std() if len(values.unique()) > 1 else sizes.nanmean().nan_to_num(1)
        self.y_mean.copy_(values.mean().nan_to_num()), self.y_std.copy_(spread)
        # Partly pooled, since an input with small slopes still has some of the others' noise.
        sizes = (sizes.hypot(sizes.nanmean() / 3) / spread).nan_to_num(1)
        self.log_noise_scale.add_(sizes.log())
        if self.has_default_kernel:
            rbf, logs = self.covar_module.base_kernel.base_kernel, sizes[:d].log() / 2
            rbf.raw_lengthscale[:, :d] -= logs - logs.mean()
        self.is_scaled.fill_(True)

    def _process(self) -> Sparse:
        """In the user's units, and rebuilt whenever a parameter has changed."""
        with on_its_own():
            now = [*self.modules(), *contents([*self.parameters(), *self.buffers()])]
            if self._cache is None or self._cache[0] != now:
                jitter = self.variational_strategy.jitter_val
                self._cache = (
                    now,
                    copy.deepcopy(self).double().requires_grad_(False)._frozen(jitter),
                )
        return self._cache[1]

    def _frozen(self, jitter: float) -> Sparse:
        strategy = self.eval().variational_strategy
        kernel: Covariance = Mapped(covariance_of(self.covar_module), lambda r: [self._scaled(r)])
        scaled, whitened = strategy.inducing_rows(), strategy.variational_distribution

        def mean(rows: Rows) -> Tensor:
            return self.y_mean * rows.flatten(rows.value_part()) + self.y_std * mean_of(
                self.mean_module, rows
            )

        inducing = scaled.mapped(self.lower + self.span * scaled.X, lambda ray: ray * self.span)
        root = whitened.lazy_covariance_matrix.root.to_dense()
        return Sparse(
            Scaled(kernel, self.y_std.square), mean, inducing, whitened.mean, root, jitter
        )


class _Strategy(VariationalStrategy):
    """GPyTorch's whitened one, with a value and p directional derivatives at each point."""

    def __init__(self, model: VariationalDerivativeGP, Z: Tensor, p: int, natural: bool) -> None:
        kind = NaturalVariationalDistribution if natural else CholeskyVariationalDistribution
        super().__init__(model, Z, kind(len(Z) * (1 + p)), learn_inducing_locations=True)
        self.directions = Parameter(Z.new_empty(len(Z), p, Z.shape[-1]).normal_())

    def inducing_rows(self) -> Rows:
        Z, p = self.inducing_points, self.directions.shape[1]
        rays = pad(normalize(self.directions, dim=-1), (0, 0, 1, 0))
        return Rows(Z, (Slot(rays, pad(Z.new_ones(1, 1), (0, p))),), 1 + p) if p else Rows(Z)

    def forward(  # type: ignore[override]
        self,
        *_: Tensor,
        inducing_values: Tensor,
        variational_inducing_covar: Any,
        diag: bool,
        blocks: list[tuple[Rows, Tensor]],
    ) -> MultivariateNormal:
        """The standardised marginals of the rows of each block whose numbers are given."""
        if isinstance(kernel := covariance_of(self.model.covar_module), Mapped):
            kernel = replace(kernel, push=cache(kernel.push))  # each set of rows is used twice
        process = Sparse(
            kernel,
            lambda rows: mean_of(self.model.mean_module, rows),
            self.inducing_rows(),
            inducing_values,
            variational_inducing_covar.root.to_dense(),
            self.jitter_val,
        )
        means, variances = zip(*(process.chosen_moments(*block) for block in blocks), strict=True)
        return _marginals(torch.cat(means), torch.cat(variances))


class _Jacobian(AddedLossTerm):
    """Dividing a row by its noise scale changes its density, or the scales would only grow."""

    def __init__(self, mean_log_scale: Tensor) -> None:
        self.mean_log_scale = mean_log_scale

    def loss(self, *_: Any) -> Tensor:
        return self.mean_log_scale


def _deep_kernel(like: Tensor) -> Kernel:
    """A few inducing points cannot cover many inputs, but they can cover a few learned features."""
    lengthscales = pad(torch.full_like(like, len(like) ** 0.5 / 4), (0, FEATURES), value=1)
    return WarpedKernel(default_kernel(lengthscales), Features(len(like), FEATURES, WIDTH).to(like))


def _marginals(mean: Tensor, variance: Tensor) -> MultivariateNormal:
    return Normal(mean, DiagLinearOperator(variance))

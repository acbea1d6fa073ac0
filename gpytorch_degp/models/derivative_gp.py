"""One Gaussian process for any mix of values and derivatives."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self

import torch
from botorch.models.model import FantasizeMixin
from botorch.sampling import MCSampler
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from gpytorch.means import ConstantMean
from torch import Tensor
from torch.nn import Module

from ..arrays import ArrayLike, as_points, column_names, common_device, in_column_order
from ..dataset import Dataset
from ..kernels.warps import AsinhWarp, KumaraswamyWarp
from ..observations import Observed, Table, copied, derivative_tables, value_table
from ..operators import Operator, as_operators
from ..rows import Rows, rows_for
from ..solvers.iterative import Iterative
from ..solvers.span import exact_solver
from .base import DerivativeModel
from .likelihood import Likelihood
from .noise import Noise
from .predictors import Conditioned, Exact, Predictor
from .prior import OptionalWarp, Prior, is_wide, typical_lengthscale
from .scaling import Scaling

SUBSET_ROWS = 3200  # from which the iterative solver takes its hyperparameters


class DerivativeGP(DerivativeModel, FantasizeMixin):  # type: ignore[misc]  # `posterior` differs
    """A Gaussian process on f, given values and derivatives of any order along any rays.

    For operators L observed as y, the posterior of an operator L* has mean m* + k*ᵀK⁻¹(y − m) and
    variance k** − k*ᵀK⁻¹k*, where K = LL′k + noise. NaN in any data means not observed. Tensors,
    arrays, data frames and lists all work, and are copied.

    Args:
        train_X: `(n, d)`.
        train_Y: `(n,)` or `(n, 1)`; `None` if there are only derivatives.
        train_Yvar: Known noise variances of the values: a number or one per point.
        grad: Gradients at `train_X`, `(n, d)`.
        grad_var: Their known noise variances: a number, `(n, 1)`, `(1, d)` or `(n, d)`.
        hess: Hessians at `train_X`, `(n, d, d)`.
        derivatives: Any other data, as a list of `Observed`.
        covar_module: The kernel of f. By default, a scaled RBF with one lengthscale per input.
        mean_module: A GPyTorch mean, a `Trend` or any smooth module. By default, a constant.
        noise: For rows with no stated variance. With `"auto"`, `fit` learns a level for each
            order where the evidence calls for it. `"exact"` never does.
        warp: A learned map of each input. With `"auto"`, `fit` keeps an asinh warp of the
            default kernel's inputs where the evidence clearly favours one.
        normalize: `True` scales inputs to the unit cube and standardises outputs, with the chain
            rule. `"outputs"` leaves the inputs raw, and `False` both.
        solver: `"cholesky"` is exact. `"iterative"` never forms the matrix, and takes its
            hyperparameters from a subset of the points.
    """

    def __init__(
        self,
        train_X: ArrayLike,
        train_Y: ArrayLike,
        train_Yvar: ArrayLike = None,
        *,
        grad: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
        derivatives: Iterable[Observed] = (),
        covar_module: Kernel | None = None,
        mean_module: Module | None = None,
        noise: Literal["auto", "exact"] = "auto",
        warp: Literal["auto", "asinh", "kumaraswamy"] | None = "auto",
        normalize: bool | Literal["outputs"] = True,
        solver: Literal["cholesky", "iterative"] = "cholesky",
    ) -> None:
        super().__init__()
        _check_choice("noise", noise, ["auto", "exact"])
        _check_choice("warp", warp, ["auto", None, "asinh", "kumaraswamy"])
        _check_choice("normalize", normalize, [True, "outputs", False])
        _check_choice("solver", solver, ["cholesky", "iterative"])
        self.solver, self.columns = solver, column_names(train_X)
        arrays = {"train_X": train_X, "train_Y": train_Y, "train_Yvar": train_Yvar, "grad": grad}
        device = common_device({**arrays, "grad_var": grad_var, "hess": hess})
        X = as_points(train_X, "train_X", device=device)
        values = value_table(X, train_Y, train_Yvar, ("train_Y", "train_Yvar"))
        grad, grad_var = (in_column_order(a, self.columns) for a in (grad, grad_var))
        tables = [values, *derivative_tables(values, grad, grad_var, hess, derivatives)]
        if any(table.batch_shape for table in tables):
            raise ValueError(
                f"The data has batch dimensions: train_X is {tuple(X.shape)} and train_Y is "
                f"{tuple(values.values.shape)}; expected (n, d) and (n,) or (n, 1)."
            )
        self._fantasies: list[Table] = []
        self._set_data(copied(tables, device))

        self.scaling = Scaling(self.data, normalize)
        self.likelihood = Noise(self.data, self.scaling.span, learned=noise == "auto")
        self.covar_module = _default_kernel(self.scaling) if covar_module is None else covar_module
        self.has_default_kernel = covar_module is None
        with torch.device(device):
            self.mean_module = ConstantMean() if mean_module is None else mean_module
        self.warp = self._new_warp(warp)
        self.register_buffer("variance_scale", X.new_ones(()))
        self._check_modules()

    @property
    def prior(self) -> Prior:
        modules = self.covar_module, self.mean_module, self.likelihood, self.warp, self.scaling
        return Prior(*modules, self.has_default_kernel)

    @property
    def marginal_likelihood(self) -> Likelihood:
        if self._fantasies:
            raise NotImplementedError("A model with batches of new data has no single loss.")
        return Likelihood(self._loss_data)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(*(table.batch_shape for table in self._fantasies))

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The points that have values, as BoTorch expects."""
        return (self._observed_values()[0],)

    @property
    def train_targets(self) -> Tensor:
        """The values alone, in the user's units."""
        return self._observed_values()[1]

    @property
    def train_X(self) -> Tensor:
        """The points as given, `(n, d)`, followed by those of `condition_on_observations`."""
        return self._tables[0].X

    @property
    def residual(self) -> float | None:
        """The iterative solver's largest relative residual so far; `None` for exact solvers."""
        return getattr(self.predictor().solver, "residual", None)

    def condition_on_observations(  # type: ignore[override]
        self,
        X: ArrayLike,
        Y: ArrayLike,
        grad: ArrayLike = None,
        derivatives: Iterable[Observed] = (),
        *,
        noise: ArrayLike = None,
        grad_var: ArrayLike = None,
        hess: ArrayLike = None,
    ) -> Self:
        """A new model with more data and the same hyperparameters, by updating the factor.

        Args:
            X: `(..., q, d)`.
            Y: `(q,)` or `(..., q, 1)`; `None` for derivatives alone.
            noise: Known variances of `Y`. The other arguments are as for the constructor.
        """
        values = value_table(self._points(X), Y, noise, ("Y", "noise"))
        grad, grad_var = (in_column_order(a, self.columns) for a in (grad, grad_var))
        return self._given([values, *derivative_tables(values, grad, grad_var, hess, derivatives)])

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
        X, listed = self._points(X), as_operators(operators)
        noise = True if observation_noise is None else observation_noise
        posterior = self.posterior(X, observation_noise=noise, operators=listed)
        if X.shape[-2]:
            values = sampler(posterior)
        else:
            values = posterior.mean.expand(*sampler.sample_shape, *posterior.mean.shape)
        return self._given([Table(X, listed, values, posterior.noise)])

    def _given(self, tables: list[Table]) -> Self:
        self._check_order(max(operator.order for table in tables for operator in table.operators))
        batched = bool(self._fantasies) or any(table.batch_shape for table in tables)
        shared = [self.data, self._loss_data, *self._tables, *self._fantasies]
        model = copy.deepcopy(self, {id(item): item for item in shared})
        if batched:
            model._fantasies += tables
        else:
            tables = copied(tables, self.train_X.device)
            values = self._tables[0].followed_by(tables[0])
            model._set_data([values, *self._tables[1:], *tables[1:]])
        if batched or (self._cache is not None and self.predictor().updates_left > 0):
            model._remember(_conditioned(self.predictor(), tables))
        return model.eval()

    def _new_predictor(self, prior: Prior) -> Predictor:
        solver = Iterative if self.solver == "iterative" else exact_solver
        return _conditioned(Exact(prior, solver(prior.system(self.data))), self._fantasies)

    def _set_data(self, tables: list[Table]) -> None:
        self._tables, self.data = tables, Dataset.from_tables(tables)
        self._loss_data = self.data.subset(SUBSET_ROWS) if self.solver == "iterative" else self.data

    def _observed_values(self) -> tuple[Tensor, Tensor]:
        batch, points, values = self.batch_shape, [], []
        for table in (*self._tables, *self._fantasies):
            for i in (i for i, operator in enumerate(table.operators) if operator.order == 0):
                column = table.values[..., i].expand(*batch, -1)
                seen = ~column.isnan().reshape(batch.numel(), column.shape[-1]).any(0)
                points.append(table.X.expand(*batch, -1, -1)[..., seen, :])
                values.append(column[..., seen])
        return torch.cat(points, -2), torch.cat(values, -1)

    def _new_warp(self, choice: str | None) -> OptionalWarp:
        lower = self.scaling(Rows(self.scaling.lower[None])).X
        corners = torch.cat([lower, lower + self.scaling.span / self.scaling.width])
        name = "kumaraswamy" if choice == "kumaraswamy" else "asinh"
        kind = KumaraswamyWarp if choice == "kumaraswamy" else AsinhWarp
        automatic = choice == "auto" and self.has_default_kernel and not is_wide(self.data)
        return OptionalWarp(kind(corners), name, choice == name, automatic)

    def _check_modules(self) -> None:
        for name, module in ("covar_module", self.covar_module), ("mean_module", self.mean_module):
            if not isinstance(module, Module) or getattr(module, "batch_shape", None):
                raise ValueError(f"{name} is {module!r}; expected a module with no batch shape.")
            module.to(self.train_X)
        self._check_order(self.data.max_order)
        with torch.no_grad():
            prior, one = self.prior, Rows(self.scaling.lower[None])
            prior.covariance.diagonal(one), prior.mean(one)  # these refuse the wrong dimension
            if (terms := prior.basis(one).shape[-1]) > len(self.data):
                raise ValueError(
                    f"mean_module is a Trend with {terms} terms, and there are {len(self.data)} "
                    "observations; expected a lower degree or more data."
                )

    def _details(self) -> dict[str, str]:
        return {"solver": self.solver}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if (device := self.variance_scale.device) != self.train_X.device:
            self._tables = copied(self._tables, device)
            self._fantasies = copied(self._fantasies, device)
            self.data, self._loss_data = self.data.to(device), self._loss_data.to(device)
        return self


def _conditioned(predictor: Predictor, tables: Iterable[Table]) -> Predictor:
    prior = predictor.prior
    for X, operators, values, variances in tables:
        rows = rows_for(X, operators)
        stated = rows.flatten(variances) / prior.scaling.y_std**2
        noise = torch.where(stated.isnan(), predictor.noise(rows, stated_too=False), stated)
        values = rows.flatten(prior.standardised(values, rows.value_part()))
        predictor = Conditioned(predictor, rows, values, noise)
    return predictor


def _default_kernel(scaling: Scaling) -> Kernel:
    def logarithmic() -> Positive:
        return Positive(transform=torch.exp, inv_transform=torch.log)

    with torch.device(scaling.span.device):
        rbf = RBFKernel(ard_num_dims=len(scaling.span), lengthscale_constraint=logarithmic())
        kernel = ScaleKernel(rbf, outputscale_constraint=logarithmic()).double()
        rbf.lengthscale = typical_lengthscale(scaling)
    return kernel


def _check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")

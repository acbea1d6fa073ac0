"""Leave-one-point-out validation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .dataset import Dataset
from .models.base import DerivativeModel
from .models.likelihood import Likelihood
from .models.predictors import Exact, FittedTrend
from .models.prior import Prior, is_wide
from .rows import Rows, piece_size
from .solvers.cholesky import whiten
from .solvers.dense import Dense
from .solvers.solver import Solver
from .solvers.span import exact_solver
from .solvers.submodels import Submodels

Z_95 = 1.959964


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """Each value, predicted without any of its point's data. All in the user's units.

    Attributes:
        X: The points that have values, in the order given, `(n, d)`.
        observed: The values, `(n,)`.
        mean: Their predictions, `(n,)`.
        variance: The predictions' variances, noise included, `(n,)`.
    """

    X: Tensor
    observed: Tensor
    mean: Tensor
    variance: Tensor

    @property
    def errors(self) -> Tensor:
        """Observed less predicted, `(n,)`."""
        return self.observed - self.mean

    @property
    def rmse(self) -> float:
        return float(self.errors.square().mean().sqrt())

    @property
    def coverage(self) -> float:
        """The share of the values that lie within their 95% intervals."""
        return float((self.errors.abs() <= Z_95 * self.variance.sqrt()).double().mean())

    def __repr__(self) -> str:
        return (
            f"LeaveOneOut({len(self.X)} points, RMSE {self.rmse:.3g}, {self.coverage:.0%} covered)"
        )


@torch.no_grad()
def leave_one_out(model: DerivativeModel) -> LeaveOneOut:
    """Predict each point's value without any of that point's rows, keeping the hyperparameters.

    For a point's rows b and Z = K⁻¹, the errors are Z_bb⁻¹(Zy)_b, with covariance Z_bb⁻¹.
    `MultiSubmodel` predicts each point by its own submodel, and `solver="iterative"` validates
    the subset that gives its hyperparameters.
    """
    prior, data = model.prior.frozen(model.variance_scale), model.marginal_likelihood.data
    rows = (data.orders == 0).nonzero()[:, 0]
    if len(rows) == 0 or len(data.points) < 2:
        raise ValueError("Leave-one-out needs values, and data at two or more points.")
    errors, variances = value_errors(prior, model.marginal_likelihood)
    X, observed, y_std = model.train_inputs[0], model.train_targets, prior.scaling.y_std
    index = _find(X, data.points[data.point[rows]])
    kept, index = index >= 0, index[index >= 0]
    mean = data.values[rows] - y_std * errors
    return LeaveOneOut(X[kept], observed[kept], mean[index], y_std**2 * variances[index])


@torch.no_grad()
def value_errors(prior: Prior, likelihood: Likelihood) -> tuple[Tensor, Tensor]:
    """The error and variance of each value's row, in the prior's units."""
    data = likelihood.data
    rows = (data.orders == 0).nonzero()[:, 0]
    if is_wide(data) and likelihood.partition is None:
        return _by_rebuilding(prior, data, rows)
    errors, variances = _in_closed_form(prior, likelihood.solver(prior.system(data)))
    return errors[rows], variances[rows]


def _in_closed_form(prior: Prior, solver: Solver) -> tuple[Tensor, Tensor]:
    """The error and variance of every row, `(N,)` each, in the prior's units."""
    data = solver.system.data
    solver = solver if isinstance(solver, Submodels) else Dense(solver.system)
    trend = FittedTrend(prior, solver)
    errors, variances = torch.zeros_like(data.values), torch.zeros_like(data.values)
    for table in data.cells(torch.arange(len(data), device=errors.device)):
        for cells in table.split(max(1, piece_size(len(data), errors.device) // table.shape[1])):
            real, index = cells >= 0, cells.clamp_min(0)
            unit = (one_hot(index, len(data)) * real[..., None]).flatten(0, 1).to(errors)
            if isinstance(solver, Submodels):
                groups = solver.partition.labels[data.point[index.flatten()]]
                Z = solver.blend(unit, one_hot(groups, solver.partition.count).to(unit))
            else:
                white = whiten(trend.solved_basis.mT, trend.factor)
                Z = solver.solve(unit) - unit @ white @ white.mT
            Z = Z.unflatten(0, cells.shape)
            own = Z.take_along_dim(index[:, None], -1) * real[:, None] + (~real).diag_embed()
            covariance = torch.linalg.inv_ex(own).inverse
            errors[cells[real]] = (covariance @ (Z @ trend.residual)[..., None])[..., 0][real]
            variances[cells[real]] = covariance.diagonal(dim1=-2, dim2=-1).abs()[real]
    return errors, variances


def _by_rebuilding(prior: Prior, data: Dataset, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Where one point has thousands of rows, the span solver's rebuilds cost less."""
    means, variances = [], []
    for point in data.point[rows]:
        rest = Exact(prior, exact_solver(prior.system(data.select(data.point != point))))
        means.append(rest.mean(Rows(data.points[point, None])))
        variances.append(rest.variance(Rows(data.points[point, None])))
    errors = prior.standardised(data.values[rows], data.orders[rows] == 0) - torch.cat(means)
    return errors, torch.cat(variances) + prior.system(data).noise[rows]


def _find(X: Tensor, among: Tensor) -> Tensor:
    """For each row of `X`, the number of an equal row of `among`, or −1."""
    label = torch.cat([among, X]).unique(dim=0, return_inverse=True)[1]
    numbers = torch.arange(len(among), device=X.device)
    first = torch.full_like(label, -1)
    first.scatter_reduce_(0, label[: len(among)], numbers, "amin", include_self=False)
    return first[label[len(among) :]]

"""Measurements as users give them, checked once."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import ArrayLike, as_points, as_tensor, as_values, as_variances, common_device
from .calculus import on_flat_points
from .labels import (
    Labels,
    Names,
    check_same_rows,
    column_order,
    labels_of,
    matched,
)
from .operators import Operator, Partial, as_operators, check_operator, gradient, hessian
from .rows import rows_for

HESSIAN_ASYMMETRY = 1e-3  # relative; less than this is rounding or finite differences


class Observed:
    """Data for one operator, at any points.

    Args:
        operator: What was measured. Its axes, and rays without labels, count the model's inputs.
        X: The points, `(n, d)`. A frame's columns are matched to the model's by name.
        values: `(n,)` or `(n, 1)`. NaN means not observed.
        var: The known noise variance: a number, or one per point.
    """

    columns: Names = None
    _counts_own_columns = False

    def __init__(
        self, operator: Operator, X: ArrayLike, values: ArrayLike, var: ArrayLike = None
    ) -> None:
        if not isinstance(operator, Operator):
            raise ValueError(f"operator is {operator!r}; expected one Partial or Directional.")
        device = common_device({"X": X, "values": values, "var": var})
        points, count = as_tensor(X, "X", device), as_tensor(values, "values", device).numel()
        labels = labels_of(X, one_point=count == 1 < points.numel())
        values = as_tensor(matched(values, "values", labels), "values", device)
        var = matched(var, "var", labels)
        self.operator, self.columns = operator.matched(Labels(labels.rows)), labels.columns
        self.X = as_points(points.reshape(1, -1) if values.numel() == 1 else points, "X")
        check_operator(operator, self.X.shape)
        if values.shape[-2:] == (self.X.shape[-2], 1):
            values = values[..., 0]
        shape = (*values.shape[:-1], self.X.shape[-2])
        self.values = as_values(values, "values", shape, device)
        self.var = None if var is None else as_variances(var, "var", self.values[..., None])[..., 0]

    def __repr__(self) -> str:
        return f"Observed({self.operator}, {self.X.shape[-2]} points)"


def observe(
    fn: Callable[[Tensor], Tensor], X: ArrayLike, operators: Operator | Iterable[Operator]
) -> list[Observed]:
    """Exact data for each operator, by autograd on a torch function.

    Args:
        fn: Maps points `(n, d)` to values `(n,)` or `(n, 1)`, each row on its own.
        X: The points, `(n, d)`.
    """
    points, labels = as_points(X, "X").detach().clone(), labels_of(X)
    observed = []
    with torch.enable_grad():
        x = points.clone().requires_grad_()
        values = on_flat_points(fn)(x)
        if values.shape[-1] != 1:
            raise ValueError(f"fn returned shape {tuple(values.shape)}; expected (n,) or (n, 1).")
        if not values.requires_grad:
            raise ValueError("fn's result has no autograd graph; expected a torch function of X.")
        for operator in (each.matched(labels) for each in as_operators(operators)):
            result = values[..., 0]
            for ray, _ in rows_for(points, [operator]).slots:
                # The zero keeps a derivative that has become constant in the graph.
                (slope,) = torch.autograd.grad(result.sum() + 0 * x.sum(), x, create_graph=True)
                result = (slope * ray[..., 0, :]).sum(-1)
            observed.append(Observed(operator, points, result.detach()))
            observed[-1].columns, observed[-1]._counts_own_columns = labels.columns, True
    return observed


class Table(NamedTuple):
    """k operators measured at the same n points, in the user's units."""

    X: Tensor  # (..., n, d)
    operators: list[Operator]
    values: Tensor  # (..., n, k); NaN if not observed
    variances: Tensor  # (..., n, k); NaN if not stated

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.X.shape[:-2], self.values.shape[:-2])

    def followed_by(self, other: "Table") -> "Table":
        """This table's points, and then those of `other`, which has the same operators."""
        X, values = torch.cat([self.X, other.X]), torch.cat([self.values, other.values])
        return Table(X, self.operators, values, torch.cat([self.variances, other.variances]))


def copied(tables: list[Table], device: torch.device) -> list[Table]:
    """Copies that share neither memory nor a graph with the caller's data."""

    @cache
    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    return [Table(own(t.X), t.operators, own(t.values), own(t.variances)) for t in tables]


def tables_at(
    X: Tensor,
    labels: Labels,
    arguments: dict[str, ArrayLike],
    derivatives: Observed | Iterable[Observed],
) -> list[Table]:
    """The values at `X`, then any gradients and Hessians there, then the other `derivatives`.

    Args:
        labels: Those of `X`, with the model's columns.
        arguments: The values, their variances, `grad`, `grad_var` and `hess`, by the names that
            errors are to use.
    """
    if labels.rows is None:
        check_same_rows(arguments)
    names = list(arguments)
    Y, var, grad, grad_var, hess = (
        matched(data, name, labels, per_input=name in ("grad", "grad_var"))
        for name, data in arguments.items()
    )
    values = _value_table(X, Y, var, (names[0], names[1]))
    items = derivatives if isinstance(derivatives, Iterable) else [derivatives]
    others = [_observed_table(item, X, labels.columns) for item in items]
    return [values, *_derivative_tables(values, grad, grad_var, hess), *others]


def _value_table(X: Tensor, Y: ArrayLike, var: ArrayLike, names: tuple[str, str]) -> Table:
    """Values `(n,)` or `(..., n, 1)` at `X`."""
    n = X.shape[-2]
    values = X.new_full((n,), torch.nan) if Y is None else as_tensor(Y, names[0], X.device)
    if values.ndim > 1 and values.shape[-2] == n and values.shape[-1] > 1:
        raise ValueError(
            f"{names[0]} has shape {tuple(values.shape)}; expected one output, ({n},) or ({n}, 1). "
            "For several outputs, build one model each and join them with BoTorch's ModelListGP."
        )
    values = as_values(values, names[0], (*values.shape[:-2], n, 1), X.device)
    return Table(X, [Partial()], values, as_variances(var, names[1], values))


def _derivative_tables(
    values: Table, grad: ArrayLike, grad_var: ArrayLike, hess: ArrayLike
) -> list[Table]:
    X, tables = values.X, []
    shape, d = values.values.shape[:-1], X.shape[-1]
    if grad is not None:
        slopes = as_values(grad, "grad", (*shape, d), X.device)
        tables.append(Table(X, gradient(d), slopes, as_variances(grad_var, "grad_var", slopes)))
    elif grad_var is not None:
        raise ValueError("grad_var was given without grad; expected both.")
    if hess is not None:
        upper = _upper_triangle(as_values(hess, "hess", (*shape, d, d), X.device))
        tables.append(Table(X, hessian(d), upper, torch.full_like(upper, torch.nan)))
    return tables


def _observed_table(item: Observed, like: Tensor, columns: Names) -> Table:
    if not isinstance(item, Observed):
        raise ValueError(f"derivatives holds a {type(item).__name__}; expected a list of Observed.")
    order = column_order(item.columns, f"derivatives: {item}", columns)
    if order and item._counts_own_columns:
        raise ValueError(
            f"derivatives: observe took its axes from the columns {item.columns}; "
            f"expected the model's order, {columns}."
        )
    X = item.X[..., order] if order else item.X
    if X.shape[-1] != like.shape[-1]:
        raise ValueError(
            f"derivatives: {item} has X of shape {tuple(item.X.shape)}; "
            f"expected (n, {like.shape[-1]})."
        )
    common_device({"the model's data": like, f"derivatives ({item})": item.X})
    values = item.values[..., None]
    var = None if item.var is None else item.var[..., None]
    operator = item.operator.matched(Labels(columns=columns))
    return Table(X, [operator], values, as_variances(var, "var", values))


def _upper_triangle(H: Tensor) -> Tensor:
    """The mean of H's two triangles, either of which may be NaN, `(..., n, d(d + 1)/2)`."""
    size = H.nan_to_num().abs()
    diagonal = size.diagonal(dim1=-2, dim2=-1).sqrt()
    size = size + size.mT + diagonal[..., None] * diagonal[..., None, :]
    asymmetric = (H - H.mT).abs() > HESSIAN_ASYMMETRY * (size + size.mean(-3, keepdim=True)) / 2
    if asymmetric.any():
        point, i, j = asymmetric.nonzero()[0, -3:].tolist()
        raise ValueError(
            f"hess is not symmetric: at point {point}, entries ({i}, {j}) and ({j}, {i}) differ. "
            "Expected symmetric matrices, or NaN in one triangle."
        )
    rows, columns = torch.triu_indices(*H.shape[-2:], device=H.device)
    return torch.stack([H, H.mT]).nanmean(0)[..., rows, columns]

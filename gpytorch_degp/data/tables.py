"""Measurements as tables of points × operators, with their labels matched to a model's."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments.arrays import ArrayLike, as_tensor, as_values, as_variances, common_device
from ..arguments.categories import CategoryNames, codes_of
from ..arguments.labels import Labels, Names, check_same_rows, column_order, labels_of, matched
from ..operators import Operator, Partial
from ..operators.algebra import check_operator, hessian
from .columns import Roles
from .observations import Bounded, Observed

HESSIAN_ASYMMETRY = 1e-3  # relative; less than this is rounding or finite differences


class Table(NamedTuple):
    """k operators measured at the same n points, in the user's units."""

    X: Tensor  # (..., n, d)
    operators: list[Operator]
    values: Tensor  # (..., n, k); NaN if not observed
    variances: Tensor  # (..., n, k); NaN if not stated

    @property
    def batch_shape(self) -> torch.Size:
        return torch.broadcast_shapes(self.X.shape[:-2], self.values.shape[:-2])

    def followed_by(self, other: Table) -> Table:
        """This table's points, and then those of `other`, which has the same operators."""
        X, values = torch.cat([self.X, other.X]), torch.cat([self.values, other.values])
        return Table(X, self.operators, values, torch.cat([self.variances, other.variances]))


def copied(tables: Iterable[Table], device: torch.device) -> list[Table]:
    """Copies that share neither memory nor a graph with the caller's data."""

    @cache
    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    return [Table(own(t.X), t.operators, own(t.values), own(t.variances)) for t in tables]


def tables_at(
    X: Tensor,
    labels: Labels,
    roles: Roles,
    arguments: dict[str, ArrayLike],
    derivatives: Observed | Bounded | Iterable[Observed | Bounded],
) -> tuple[list[Table], list[Table]]:
    """The values at `X`, then any gradients and Hessians there, then the other `derivatives`.

    Args:
        labels: Those of `X`, with the model's columns.
        arguments: The values, their variances, `grad`, `grad_var` and `hess`, by the names that
            errors are to use.

    Returns:
        Those tables; and one for each `Bounded`, whose two columns are its limits.
    """
    if labels.rows is None:
        check_same_rows(arguments)
    names, axes = list(arguments), _gradient_axes(arguments["grad"], X.shape[-1], roles)
    narrowed = labels._replace(columns=labels.columns and [labels.columns[i] for i in axes])
    Y, var, grad, grad_var, hess = (
        matched(data, name, narrowed, per_input=name in ("grad", "grad_var"))
        for name, data in arguments.items()
    )
    values = _value_table(X, Y, var, (names[0], names[1]))
    tables, bounds = [values, *_derivative_tables(values, axes, grad, grad_var, hess)], []
    for item in derivatives if isinstance(derivatives, Iterable) else [derivatives]:
        if isinstance(item, Bounded):
            low, high = (observed_table(side, X, labels.columns, roles) for side in item.sides)
            limits = torch.cat([low.values, high.values], -1)
            bounds.append(Table(low.X, low.operators * 2, limits, limits * torch.nan))
        else:
            tables.append(observed_table(item, X, labels.columns, roles))
    tables, bounds = ([_without_slopes(t, roles) for t in each] for each in (tables, bounds))
    return tables, [table for table in bounds if not table.values.isnan().all()]


def _gradient_axes(grad: ArrayLike, d: int, roles: Roles) -> list[int]:
    """All the inputs, or just the continuous ones if `grad` has only that many columns."""
    continuous = [axis for axis in range(d) if axis not in roles.axes]
    if grad is None or not roles.axes:
        return list(range(d))
    shape = grad.shape if labels_of(grad).rows else as_tensor(grad, "grad").shape
    flat = len(shape) == 1 and len(continuous) == 1 and shape[0] != d
    return continuous if flat or shape[-1:] == (len(continuous),) else list(range(d))


def _value_table(X: Tensor, Y: ArrayLike, var: ArrayLike, names: tuple[str, str]) -> Table:
    """Values `(n,)` or `(..., n, 1)` at `X`."""
    n = X.shape[-2]
    values = X.new_full((n,), torch.nan) if Y is None else as_tensor(Y, names[0], X.device)
    if values.ndim > 1 and values.shape[-2] == n and values.shape[-1] > 1:
        raise ValueError(
            f"{names[0]} has shape {tuple(values.shape)}; expected one output, ({n},) or ({n}, 1). "
            "For several outputs, use MultiOutputGP."
        )
    if values.numel() == X.shape[-1] != n and values.ndim <= X.ndim == 2:
        raise ValueError(
            f"{names[0]} has shape {tuple(values.shape)}; expected ({n}, 1). The points have shape "
            f"{tuple(X.shape)}, and need one row each; they may be transposed."
        )
    if var is not None and X.shape[-1] > 1 and as_tensor(var, names[1]).shape == X.shape:
        raise ValueError(f"{names[1]} has the shape of the points; pass gradients as grad=.")
    values = as_values(values, names[0], (*values.shape[:-2], n, 1), X.device)
    return Table(X, [Partial()], values, as_variances(var, names[1], values))


def _derivative_tables(
    values: Table, axes: list[int], grad: ArrayLike, grad_var: ArrayLike, hess: ArrayLike
) -> list[Table]:
    X, tables = values.X, []
    shape, d = values.values.shape[:-1], X.shape[-1]
    if grad is not None:
        slopes = as_values(grad, "grad", (*shape, len(axes)), X.device)
        partials: list[Operator] = [Partial(axis) for axis in axes]
        tables.append(Table(X, partials, slopes, as_variances(grad_var, "grad_var", slopes)))
    elif grad_var is not None:
        raise ValueError("grad_var was given without grad; expected both.")
    if hess is not None:
        upper = _upper_triangle(as_values(hess, "hess", (*shape, d, d), X.device))
        tables.append(Table(X, hessian(d), upper, torch.full_like(upper, torch.nan)))
    return tables


def observed_table(item: Observed, like: Tensor, columns: Names, roles: Roles) -> Table:
    if not isinstance(item, Observed):
        raise ValueError(f"derivatives holds a {type(item).__name__}; expected a list of Observed.")
    if item.values.shape[-1] != item.X.shape[-2]:
        raise ValueError(
            f"derivatives: {item} has values of shape {tuple(item.values.shape)}; expected one "
            "for each point. For several outputs, use MultiOutputGP or FieldGP."
        )
    order = column_order(item.columns, f"derivatives: {item}", columns)
    if order and item._counts_own_columns:
        raise ValueError(
            f"derivatives: observe took its axes from the columns {item.columns}; "
            f"expected the model's order, {columns}."
        )
    X = _recoded(item, roles.names)
    X = X[..., order] if order else X
    if X.shape[-1] != like.shape[-1]:
        raise ValueError(
            f"derivatives: {item} has X of shape {tuple(item.X.shape)}; "
            f"expected (n, {like.shape[-1]})."
        )
    if item._has_device:
        common_device({"the model's data": like, f"derivatives ({item})": item.X})
    X, values = X.to(like.device), item.values[..., None].to(like.device)
    var = None if item.var is None else item.var[..., None].to(like.device)
    operator = item.operator.matched(Labels(columns=columns))
    check_operator(operator, X.shape)
    return Table(X, [operator], values, as_variances(var, "var", values))


def _recoded(item: Observed, categories: CategoryNames) -> Tensor:
    """Its points, with the model's codes for any names of categories."""
    X = item.X
    for column, names in (item._categories or {}).items():
        if names and item.columns:
            X, axis = X.clone(), item.columns.index(column)
            used = [names[int(code)] for code in X[:, axis].tolist()]
            X[:, axis] = X.new_tensor(codes_of(used, column, categories.get(column, [])))
    return X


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


def _without_slopes(table: Table, roles: Roles) -> Table:
    """With NaN for partials along a discrete column, which mean nothing."""
    if not roles.axes:
        return table
    ignored = table.values.new_tensor(list(map(roles.ignores, table.operators))).bool()
    return table._replace(values=table.values.masked_fill(ignored, torch.nan))

"""Measurements as users give them, checked once."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import ArrayLike, as_points, as_tensor, as_values, as_variances, common_device
from .calculus import on_flat_points
from .categories import CategoryNames, categories_in, codes_of, with_codes
from .labels import (
    Labels,
    Names,
    check_same_rows,
    column_order,
    labels_of,
    matched,
)
from .operators import Operator, Partial, as_operators, check_operator, hessian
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
    _has_device = True
    _categories: CategoryNames | None = None

    def __init__(
        self, operator: Operator, X: ArrayLike, values: ArrayLike, var: ArrayLike = None
    ) -> None:
        if not isinstance(operator, Operator):
            raise ValueError(f"operator is {operator!r}; expected one operator, such as a Partial.")
        device = common_device({"X": X, "values": values, "var": var})
        self._has_device = any(isinstance(given, Tensor) for given in (X, values, var))
        self._categories = categories_in(X)
        X = with_codes(X, self._categories)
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


class Bounded:
    """An inequality, lower ≤ operator ≤ upper, that holds at each of some points.

    Pass it in a model's `derivatives`. `Bounded(Partial(0), X, lower=0)` makes f rise along its
    first input, `Partial(0, 0)` makes it convex, and `Partial()` positive. The points should be
    closer together than the lengthscales, since nothing binds f between them.

    Args:
        operator: What is bounded.
        X: The points, `(n, d)`.
        lower, upper: A number, or one per point. `None`, NaN or infinity is no limit.
    """

    def __init__(
        self, operator: Operator, X: ArrayLike, lower: ArrayLike = None, upper: ArrayLike = None
    ) -> None:
        if lower is None and upper is None:
            raise ValueError("Bounded got no limit; expected lower, upper or both.")
        self.sides = [_side(operator, X, lower, "lower"), _side(operator, X, upper, "upper")]
        if (crossed := self.sides[0].values > self.sides[1].values).any():
            raise ValueError(f"lower is above upper at point {int(crossed.nonzero()[0, -1])}.")

    def __repr__(self) -> str:
        return repr(self.sides[0]).replace("Observed", "Bounded", 1)


def _side(operator: Operator, X: ArrayLike, limit: ArrayLike, name: str) -> Observed:
    points = as_tensor(with_codes(X, categories_in(X)), "X")
    limit = torch.nan if limit is None else matched(limit, name, labels_of(X))
    limits = as_tensor(limit, name, points.device)
    limits = limits.masked_fill(limits == (-1 if name == "lower" else 1) * torch.inf, torch.nan)
    limits = limits if limits.ndim else limits.expand(len(torch.atleast_1d(points)))
    if limits.shape[:1] != torch.atleast_1d(points).shape[:1] or limits.isinf().any():
        raise ValueError(f"{name} must be a number, or one for each point, that f can satisfy.")
    side = Observed(operator, X, limits)
    side._has_device = isinstance(X, Tensor)
    return side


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
            check_operator(operator, points.shape)
            parts = [
                w.to(x) * _derivative(values[..., 0], x, part) for w, part, _ in operator.terms
            ]
            observed.append(Observed(operator, points, torch.stack(parts).sum(0).detach()))
            observed[-1].columns, observed[-1]._counts_own_columns = labels.columns, True
    return observed


def _derivative(values: Tensor, x: Tensor, operator: Operator) -> Tensor:
    for ray, _ in rows_for(x.detach(), [operator]).slots:
        # The zero keeps a derivative that has become constant in the graph.
        (slope,) = torch.autograd.grad(values.sum() + 0 * x.sum(), x, create_graph=True)
        values = (slope * ray[..., 0, :]).sum(-1)
    return values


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


def copied(tables: Iterable[Table], device: torch.device) -> list[Table]:
    """Copies that share neither memory nor a graph with the caller's data."""

    @cache
    def own(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, copy=True)

    return [Table(own(t.X), t.operators, own(t.values), own(t.variances)) for t in tables]


class Layout(NamedTuple):
    """What a model knows of its columns, beside their labels."""

    categories: CategoryNames
    discrete: list[int]  # gradients may leave these out


def tables_at(
    X: Tensor,
    labels: Labels,
    layout: Layout,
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
    names, axes = list(arguments), _gradient_axes(arguments["grad"], X.shape[-1], layout)
    narrowed = labels._replace(columns=labels.columns and [labels.columns[i] for i in axes])
    Y, var, grad, grad_var, hess = (
        matched(data, name, narrowed, per_input=name in ("grad", "grad_var"))
        for name, data in arguments.items()
    )
    values = _value_table(X, Y, var, (names[0], names[1]))
    tables, bounds = [values, *_derivative_tables(values, axes, grad, grad_var, hess)], []
    for item in derivatives if isinstance(derivatives, Iterable) else [derivatives]:
        if isinstance(item, Bounded):
            low, high = (_observed_table(side, X, labels.columns, layout) for side in item.sides)
            limits = torch.cat([low.values, high.values], -1)
            bounds.append(Table(low.X, low.operators * 2, limits, limits * torch.nan))
        else:
            tables.append(_observed_table(item, X, labels.columns, layout))
    return tables, bounds


def _gradient_axes(grad: ArrayLike, d: int, layout: Layout) -> list[int]:
    """All the inputs, or just the continuous ones if `grad` has only that many columns."""
    continuous = [axis for axis in range(d) if axis not in layout.discrete]
    if grad is None or not layout.discrete:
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


def _observed_table(item: Observed, like: Tensor, columns: Names, layout: Layout) -> Table:
    if not isinstance(item, Observed):
        raise ValueError(f"derivatives holds a {type(item).__name__}; expected a list of Observed.")
    order = column_order(item.columns, f"derivatives: {item}", columns)
    if order and item._counts_own_columns:
        raise ValueError(
            f"derivatives: observe took its axes from the columns {item.columns}; "
            f"expected the model's order, {columns}."
        )
    X = _recoded(item, layout.categories)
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

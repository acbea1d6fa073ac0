"""Measurements as users give them, checked once."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import ArrayLike, as_points, as_tensor, as_values, as_variances, common_device
from .calculus import on_flat_points
from .operators import Operator, Partial, as_operators, check_operator, gradient, hessian
from .rows import rows_for

HESSIAN_ASYMMETRY = 1e-3  # relative; less than this is rounding or finite differences


class Observed:
    """Data for one operator, at any points.

    Args:
        operator: What was measured.
        X: The points, `(n, d)`.
        values: `(n,)` or `(n, 1)`. NaN means not observed.
        var: The known noise variance: a number, or one per point.
    """

    def __init__(
        self, operator: Operator, X: ArrayLike, values: ArrayLike, var: ArrayLike = None
    ) -> None:
        if not isinstance(operator, Operator):
            raise ValueError(f"operator is {operator!r}; expected one Partial or Directional.")
        device = common_device({"X": X, "values": values, "var": var})
        values = as_tensor(values, "values", device)
        points = as_tensor(X, "X", device)
        self.operator = operator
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
    points = as_points(X, "X").detach().clone()
    observed = []
    with torch.enable_grad():
        x = points.clone().requires_grad_()
        values = on_flat_points(fn)(x)
        if values.shape[-1] != 1:
            raise ValueError(f"fn returned shape {tuple(values.shape)}; expected (n,) or (n, 1).")
        if not values.requires_grad:
            raise ValueError("fn's result has no autograd graph; expected a torch function of X.")
        for operator in as_operators(operators):
            result = values[..., 0]
            for ray, _ in rows_for(points, [operator]).slots:
                # The zero keeps a derivative that has become constant in the graph.
                (slope,) = torch.autograd.grad(result.sum() + 0 * x.sum(), x, create_graph=True)
                result = (slope * ray[..., 0, :]).sum(-1)
            observed.append(Observed(operator, points, result.detach()))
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


def value_table(X: Tensor, Y: ArrayLike, var: ArrayLike, names: tuple[str, str]) -> Table:
    """Values `(n,)` or `(..., n, 1)` at `X`. `names` are the arguments' names, for errors."""
    n = X.shape[-2]
    values = X.new_full((n,), torch.nan) if Y is None else as_tensor(Y, names[0], X.device)
    if values.ndim > 1 and values.shape[-2] == n and values.shape[-1] > 1:
        raise ValueError(
            f"{names[0]} has shape {tuple(values.shape)}; expected one output, ({n},) or ({n}, 1). "
            "For several outputs, build one model each and join them with BoTorch's ModelListGP."
        )
    values = as_values(values, names[0], (*values.shape[:-2], n, 1), X.device)
    return Table(X, [Partial()], values, as_variances(var, names[1], values))


def derivative_tables(
    values: Table,
    grad: ArrayLike,
    grad_var: ArrayLike,
    hess: ArrayLike,
    derivatives: Observed | Iterable[Observed],
) -> list[Table]:
    """Gradients and Hessians at the points of `values`, then any other derivatives."""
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
    for item in derivatives if isinstance(derivatives, Iterable) else [derivatives]:
        tables.append(_observed_table(item, X))
    return tables


def _observed_table(item: Observed, like: Tensor) -> Table:
    if not isinstance(item, Observed):
        raise ValueError(f"derivatives holds a {type(item).__name__}; expected a list of Observed.")
    if item.X.shape[-1] != like.shape[-1]:
        raise ValueError(
            f"derivatives: {item} has X of shape {tuple(item.X.shape)}; "
            f"expected (n, {like.shape[-1]})."
        )
    common_device({"the model's data": like, f"derivatives ({item})": item.X})
    values = item.values[..., None]
    var = None if item.var is None else item.var[..., None]
    return Table(item.X, [item.operator], values, as_variances(var, "var", values))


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

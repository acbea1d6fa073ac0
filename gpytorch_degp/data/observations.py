"""Measurements as users give them, checked once."""

import copy
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..arguments.arrays import (
    ArrayLike,
    as_points,
    as_tensor,
    as_values,
    as_variances,
    common_device,
)
from ..arguments.categories import CategoryNames, categories_in, with_codes
from ..arguments.labels import Labels, Names, labels_of, matched
from ..operators import Operator
from ..operators.algebra import as_operators, check_operator
from ..operators.calculus import on_flat_points
from ..operators.rows import rows_for


class Observed:
    """Data for one operator, at any points.

    Args:
        operator: What was measured. Its axes, and rays without labels, count the model's inputs.
        X: The points, `(n, d)`. A frame's columns are matched to the model's by name.
        values: `(n,)` or `(n, 1)`; for a `FieldGP`, `(n, m)`. NaN means not observed.
        var: The known noise variance: a number, or one per point.
    """

    columns: Names = None
    outputs: Names = None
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
        self.outputs = labels_of(values).columns
        values = as_tensor(matched(values, "values", labels), "values", device)
        var = matched(var, "var", labels)
        self.operator, self.columns = operator.matched(Labels(labels.rows)), labels.columns
        self.X = as_points(points.reshape(1, -1) if values.numel() == 1 else points, "X")
        check_operator(operator, self.X.shape, named=True)
        if values.shape[-2:] == (self.X.shape[-2], 1):
            values = values[..., 0]
        is_field = values.ndim == 2 and len(values) == self.X.shape[-2]
        shape = values.shape if is_field else (*values.shape[:-1], self.X.shape[-2])
        self.values = as_values(values, "values", shape, device)
        self.var = None if var is None else as_variances(var, "var", self.values[..., None])[..., 0]

    def without_values(self) -> Observed:
        """The same points and operator, with one zero for each point."""
        blank = copy.copy(self)
        blank.values = torch.zeros_like(self.X[..., 0])
        return blank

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
                term.coefficient(x) * _derivative(values[..., 0], x, term.operator)
                for term in operator.terms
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

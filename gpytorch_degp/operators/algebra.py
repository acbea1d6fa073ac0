"""What can be measured or predicted at a point: the value, any derivative, or a sum of them."""

import math
from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..arguments.arrays import ArrayLike, as_tensor
from ..arguments.labels import Labels, Names, labels_of, row_order, slope_order

MAX_ORDER = 8
"""The highest order of derivative. The work per covariance about triples with each order."""
SUMS = MAX_ORDER + 1
"""Data is grouped by its order, and each group has its own noise. This is the group of sums."""


class Operator:
    """A linear operator on f at a point: a `Partial`, a `Directional`, or a sum of them.

    `a + b`, `a - b` and `c * a` are operators too, where `c` is a number, or a tensor or array
    with one entry per point. So `Partial(1) - 0.1 * Partial(0, 0)` is the heat equation's. If `c`
    is an `nn.Parameter` of one number, a model that has the operator among its data learns it.
    """

    __array_ufunc__, __pandas_priority__ = None, 5000  # so that `array * operator` comes here

    def __init__(self, order: int) -> None:
        if order > MAX_ORDER:
            raise ValueError(f"Derivative order {order} is past the limit of {MAX_ORDER}.")
        self.order = order

    @property
    def group(self) -> int:
        """Its order, or `SUMS`."""
        return self.order

    @property
    def terms(self) -> list[Term]:
        """The operator as a weighted sum of partial and directional derivatives."""
        return [Term(torch.ones((), dtype=torch.float64, device="cpu"), self)]

    def matched(self, points: Labels) -> Operator:
        """With any labelled rays or coefficients in the order of the rows and columns given."""
        return self

    def __add__(self, other: object) -> Operator:
        if isinstance(other, Operator):
            return Sum([*self.terms, *other.terms])
        return self if isinstance(other, int) and other == 0 else NotImplemented  # as sum() starts

    def __sub__(self, other: object) -> Operator:
        return self + -other if isinstance(other, Operator) else NotImplemented

    def __neg__(self) -> Operator:
        return self * -1

    def __mul__(self, factor: ArrayLike) -> Operator:
        if isinstance(factor, Operator):
            raise TypeError("Operators cannot be multiplied; write ∂₀∂₁ as Partial(0, 1).")
        if isinstance(factor, Parameter) and factor.numel() == 1:
            return Sum([term._replace(learned=(*term.learned, factor)) for term in self.terms])
        weight, rows = as_tensor(factor, "A coefficient"), labels_of(factor).rows
        weight = weight[..., 0] if weight.ndim > 1 and weight.shape[-1] == 1 else weight
        if not weight.isfinite().all():
            raise ValueError("A coefficient holds NaN or infinity; expected finite numbers.")
        return Sum([term.times(weight, rows) for term in self.terms])

    def __truediv__(self, divisor: ArrayLike) -> Operator:
        return self * (1 / (divisor if labels_of(divisor).rows else as_tensor(divisor, "divisor")))

    __radd__, __rmul__ = __add__, __mul__


Operators = Operator | Iterable[Operator] | None
"""One operator or several; `None` is the value."""


class Term(NamedTuple):
    """A coefficient, `()` or `(n,)`, on a `Partial` or a `Directional`."""

    weight: Tensor
    operator: Operator
    rows: Names = None  # the index of a coefficient that was a series
    learned: tuple[Parameter, ...] = ()  # further factors, which are read at each use

    def coefficient(self, like: Tensor) -> Tensor:
        """As it is now, on the device of `like`."""
        return math.prod((p.to(like).reshape(()) for p in self.learned), start=self.weight.to(like))

    def times(self, weight: Tensor, rows: Names) -> Term:
        own = self.matched(Labels(rows))
        if own.weight.ndim and weight.ndim and own.weight.shape[-1] != weight.shape[-1]:
            shapes = tuple(own.weight.shape), tuple(weight.shape)
            raise ValueError(f"Coefficients have shapes {shapes}; expected one entry per point.")
        device = weight.device if own.weight.is_cpu else own.weight.device
        return own._replace(weight=own.weight.to(device) * weight.to(device), rows=rows or own.rows)

    def matched(self, points: Labels) -> Term:
        operator = self.operator.matched(points)
        if order := row_order(self.rows, "A coefficient", points.rows):
            return Term(self.weight[order], operator, points.rows, self.learned)
        return self._replace(operator=operator)


class Sum(Operator):
    """Σ cⱼLⱼ. It is made by `+`, `-` and `*`."""

    def __init__(self, terms: list[Term]) -> None:
        super().__init__(max(term.operator.order for term in terms))
        self._terms = terms

    @property
    def group(self) -> int:
        return SUMS

    @property
    def terms(self) -> list[Term]:
        return self._terms

    def matched(self, points: Labels) -> Sum:
        return Sum([term.matched(points) for term in self.terms])

    def __repr__(self) -> str:
        def factor(weight: Tensor) -> str:
            if weight.ndim:
                return f"<{tuple(weight.shape)} coefficients> * "
            return "" if weight == 1 else f"{weight.item():g} * "

        return " + ".join(
            f"{factor(term.coefficient(term.weight))}{term.operator}" for term in self.terms
        )


class Partial(Operator):
    """A partial derivative, one axis per order, counting from 0.

    `Partial()` is the value, and `Partial(0, 0, 1)` is ∂³/∂x₀²∂x₁. If a model's inputs are a frame,
    their names also serve, as in `Partial("load")`.
    """

    names: tuple[str, ...] = ()  # the axes that are yet to get their numbers

    def __init__(self, *axes: int | str) -> None:
        super().__init__(len(axes))
        given: list[Any] = [a.tolist() if isinstance(a, Tensor) else a for a in axes]
        numbers = [axis for axis in given if not isinstance(axis, str)]
        if not all(
            isinstance(a, Integral) and not isinstance(a, bool) and int(a) >= 0 for a in numbers
        ):
            raise ValueError(
                f"Partial got axes {axes}; expected each axis to be an integer ≥ 0 or a name."
            )
        self.axes = tuple(sorted(map(int, numbers)))
        self.names = tuple(sorted(axis for axis in given if isinstance(axis, str)))

    def matched(self, points: Labels) -> Partial:
        if not (self.names and points.columns):
            return self
        if not set(self.names) <= set(points.columns):
            raise ValueError(f"{self} names an unknown column; expected some of {points.columns}.")
        return Partial(*self.axes, *map(points.columns.index, self.names))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partial) and (self.axes, self.names) == (other.axes, other.names)

    def __hash__(self) -> int:
        return hash(self.axes)

    def __repr__(self) -> str:
        return f"Partial({', '.join(map(repr, self.axes + self.names))})"


class Directional(Operator):
    """One derivative along each ray in turn: (r₁·∇)(r₂·∇)…f.

    Args:
        rays: Each is `(d,)`, shared by all points, or `(n, d)`, one per point. Rays are in
            the units of X, and are not normalised. A series or a frame is matched by its labels.
    """

    _labels: tuple[Labels, ...] = ()

    def __init__(self, *rays: ArrayLike) -> None:
        super().__init__(len(rays))
        self.rays = tuple(as_tensor(ray, "ray").clone() for ray in rays)
        self._labels = tuple(labels_of(ray, one_point=True) for ray in rays)
        for ray in self.rays:
            if ray.ndim == 0:
                raise ValueError("A ray is a single number; expected shape (d,) or (n, d).")
            if not ray.isfinite().all():
                raise ValueError("A ray holds NaN or infinity; expected finite rays.")
            if (ray == 0).all(-1).any():
                raise ValueError("A ray is zero; expected every ray to have a direction.")

    def matched(self, points: Labels) -> Directional:
        if not any(map(any, self._labels)):
            return self
        rays, labels = [], []
        for ray, own in zip(self.rays, self._labels, strict=True):
            if order := slope_order(own.columns, "A ray", points.columns):
                ray, own = ray[..., order], own._replace(columns=points.columns)
            if order := row_order(own.rows, "A ray", points.rows):
                ray, own = ray[order], own._replace(rows=points.rows)
            rays.append(ray)
            labels.append(own)
        result = Directional(*rays)
        result._labels = tuple(labels)
        return result

    def __repr__(self) -> str:
        rays = (str(r.tolist()) if r.ndim == 1 else f"<{tuple(r.shape)} rays>" for r in self.rays)
        return f"Directional({', '.join(rays)})"


def gradient(d: int) -> list[Operator]:
    """The d first partial derivatives."""
    return [Partial(i) for i in range(d)]


def hessian(d: int) -> list[Operator]:
    """The d(d + 1)/2 second partial derivatives: the upper triangle, row by row."""
    return [Partial(i, j) for i in range(d) for j in range(i, d)]


def laplacian(d: int) -> Operator:
    """Σᵢ ∂²/∂xᵢ², over the first d inputs."""
    if not isinstance(d, Integral) or d < 1:
        raise ValueError(f"d is {d!r}; expected an integer ≥ 1.")
    return Sum([term for i in range(d) for term in Partial(i, i).terms])


def as_operators(operators: Operators) -> list[Operator]:
    """A non-empty list of operators; `None` means the value."""
    if operators is None:
        return [Partial()]
    is_list = isinstance(operators, Iterable) and not isinstance(operators, str)
    listed: list[Any] = list(operators) if is_list else [operators]  # type: ignore[arg-type]
    if not listed or not all(isinstance(operator, Operator) for operator in listed):
        raise ValueError(f"operators is {listed}; expected a list, such as gradient(d).")
    return listed


def check_operator(operator: Operator, shape: torch.Size, named: bool = False) -> None:
    """Refuse an operator that does not fit points of `shape`, `(..., n, d)`.

    Args:
        named: Whether it may still have the names of columns.
    """
    n, d = shape[-2:]
    if isinstance(operator, Partial) and operator.names and not named:
        raise ValueError(
            f"{operator} names a column; expected numbers, as the inputs have no names."
        )
    if isinstance(operator, Partial) and any(axis >= d for axis in operator.axes):
        raise ValueError(f"{operator} has an axis out of range; expected axes from 0 to {d - 1}.")
    if isinstance(operator, Sum):
        for weight, part, *_ in operator.terms:
            check_operator(part, shape, named)
            if weight.ndim and weight.shape[-1] not in (1, n):
                raise ValueError(
                    f"A coefficient has shape {tuple(weight.shape)}; expected a number or ({n},)."
                )
    if isinstance(operator, Directional):
        for ray in operator.rays:
            if ray.shape[-1] != d or (ray.ndim > 1 and ray.shape[-2] not in (1, n)):
                raise ValueError(
                    f"A ray has shape {tuple(ray.shape)}; expected ({d},) or ({n}, {d})."
                )

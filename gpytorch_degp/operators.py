"""What can be measured or predicted at a point: the value, or any derivative."""

from collections.abc import Iterable
from numbers import Integral

import torch
from torch import Tensor

from .arrays import ArrayLike, as_tensor
from .labels import Labels, labels_of, row_order, slope_order

MAX_ORDER = 8
"""The highest order of derivative. The work per covariance about triples with each order."""


class Operator:
    """A linear operator on f at a point: a `Partial` or a `Directional`."""

    def __init__(self, order: int) -> None:
        if order > MAX_ORDER:
            raise ValueError(f"Derivative order {order} is past the limit of {MAX_ORDER}.")
        self.order = order

    def matched(self, points: Labels) -> "Operator":
        """With any labelled rays in the order of the rows and columns of `points`."""
        return self


class Partial(Operator):
    """A partial derivative, one axis per order, counting from 0.

    `Partial()` is the value, and `Partial(0, 0, 1)` is ∂³/∂x₀²∂x₁.
    """

    def __init__(self, *axes: int) -> None:
        super().__init__(len(axes))
        axes = tuple(a.tolist() if isinstance(a, Tensor) else a for a in axes)  # type: ignore[misc]
        if not all(isinstance(a, Integral) and not isinstance(a, bool) and a >= 0 for a in axes):
            raise ValueError(f"Partial got axes {axes}; expected each axis to be an integer ≥ 0.")
        self.axes = tuple(sorted(int(axis) for axis in axes))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partial) and self.axes == other.axes

    def __hash__(self) -> int:
        return hash(self.axes)

    def __repr__(self) -> str:
        return f"Partial({', '.join(map(str, self.axes))})"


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

    def matched(self, points: Labels) -> "Directional":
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


def as_operators(operators: Operator | Iterable[Operator] | None) -> list[Operator]:
    """A non-empty list of operators; `None` means the value."""
    if operators is None:
        return [Partial()]
    listed = list(operators) if isinstance(operators, Iterable) else [operators]
    if not listed or not all(isinstance(operator, Operator) for operator in listed):
        raise ValueError(f"operators is {listed}; expected a list of Partial or Directional.")
    return listed


def check_operator(operator: Operator, shape: torch.Size) -> None:
    """Refuse an operator that does not fit points of `shape`, `(..., n, d)`."""
    n, d = shape[-2:]
    if isinstance(operator, Partial) and any(axis >= d for axis in operator.axes):
        raise ValueError(f"{operator} has an axis out of range; expected axes from 0 to {d - 1}.")
    if isinstance(operator, Directional):
        for ray in operator.rays:
            if ray.shape[-1] != d or (ray.ndim > 1 and ray.shape[-2] not in (1, n)):
                raise ValueError(
                    f"A ray has shape {tuple(ray.shape)}; expected ({d},) or ({n}, {d})."
                )

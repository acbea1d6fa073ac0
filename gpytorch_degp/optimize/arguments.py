"""Evaluations as users give them, checked once."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..arguments.arrays import ArrayLike, as_tensor
from .history import History


def as_array(data: ArrayLike, name: str) -> NDArray:
    """A copy in float64, with NaN for `None`."""
    return as_tensor(data, name).numpy(force=True).copy()


def evaluations_of(
    earlier: History,
    equalities: list[int],
    X: ArrayLike,
    y: ArrayLike,
    grad: ArrayLike,
    constraints: ArrayLike,
    jacobian: ArrayLike,
) -> History:
    """`earlier`, followed by the arguments of `Optimizer.tell`."""
    d, points = earlier.X.shape[1], as_array(X, "X")
    if points.ndim > 2 or not ((d == 1 and points.ndim < 2) or points.shape[-1:] == (d,)):
        raise ValueError(f"X has shape {points.shape}; expected ({d},) or (n, {d}).")
    if not np.isfinite(points := points.reshape(-1, d)).all():
        raise ValueError("X holds NaN or infinity; expected finite points.")
    n, m = len(points), len(earlier.equal)
    values = _shaped(y, "y", (n, 1), False)
    failed = not np.isfinite(values).any()
    if constraints is not None and earlier.failed.all():  # the first results give their number
        m = as_array(constraints, "constraints").size // max(n, 1)
    if any(not 0 <= i < m for i in equalities) and not failed:
        raise ValueError(f"equalities is {equalities}; expected numbers of the {m} constraints.")
    optional = failed or not m
    values = np.hstack([values, _shaped(constraints, "constraints", (n, m), optional)])
    slopes = [
        _shaped(grad, "grad", (n, 1, d), failed),
        _shaped(jacobian, "jacobian", (n, m, d), optional),
    ]
    old = [earlier.values, earlier.slopes]
    if m != len(earlier.equal):
        old = [np.full((len(earlier), 1 + m, *shape), np.nan) for shape in ((), (d,))]
    return replace(
        earlier,
        X=np.vstack([earlier.X, points]),
        values=np.vstack([old[0], values]),
        slopes=np.vstack([old[1], np.concatenate(slopes, 1)]),
        equal=np.isin(np.arange(m), equalities),
    )


def positive(**numbers: float | None) -> list[float | None]:
    """Each of the options, which may also be zero or missing."""
    for name, number in numbers.items():
        if number is not None and not (np.ndim(number) == 0 and number >= 0):
            raise ValueError(f"{name} is {number!r}; expected one positive number.")
    return [None if number is None else float(number) for number in numbers.values()]


def _shaped(data: ArrayLike, name: str, shape: tuple[int, ...], optional: bool) -> NDArray:
    """`data`, whose axes of length one may be left off. One NaN stands for a whole result."""
    if data is None and not optional:
        raise ValueError(f"{name} is missing; expected shape {shape}.")
    array = as_array(np.nan if data is None else data, name)
    if array.ndim == 0 and not np.isfinite(array):
        return np.full(shape, np.nan)
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise ValueError(f"{name} has shape {array.shape}; expected {shape}.")
    return array.reshape(shape)

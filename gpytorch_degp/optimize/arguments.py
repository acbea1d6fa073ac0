"""Evaluations as users give them, checked once."""

from dataclasses import replace

import numpy as np

from ..arguments.arrays import ArrayLike
from ..runs.evaluations import as_array, shaped, told_points
from .history import History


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
    points = told_points(X, d := earlier.X.shape[1])
    n, m = len(points), len(earlier.equal)
    values = shaped(y, "y", (n, 1), False)
    failed = not np.isfinite(values).any()
    if constraints is not None and earlier.failed.all():  # the first results give their number
        m = as_array(constraints, "constraints").size // max(n, 1)
    if any(not 0 <= i < m for i in equalities) and not failed:
        raise ValueError(f"equalities is {equalities}; expected numbers of the {m} constraints.")
    optional = failed or not m
    values = np.hstack([values, shaped(constraints, "constraints", (n, m), optional)])
    slopes = [
        shaped(grad, "grad", (n, 1, d), failed),
        shaped(jacobian, "jacobian", (n, m, d), optional),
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

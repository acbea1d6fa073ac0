"""SciPy's constraints, as one list of c(x) ≥ 0 and c(x) = 0."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import LinearConstraint, NonlinearConstraint
from scipy.sparse import issparse

from ..runs.evaluations import as_array
from .box import NO_LIMIT


class Limited(NamedTuple):
    """lower ≤ fun(x) ≤ upper. `kept` says of each row if the objective may only run within it."""

    fun: Callable[[NDArray], Any]
    jac: Callable[[NDArray], Any]
    lower: Any
    upper: Any
    kept: Any = False
    is_linear: bool = False


class Evaluated(NamedTuple):
    """The m constraints at one point.

    Attributes:
        values, slopes: `(m,)` and `(m, d)`.
        equal, kept: Whether each is an equality, and whether it is `Limited.kept`; `(m,)`.
        signs: `(m, k)`: 1 or −1 where one is the lower or upper limit of that row of the user's.
    """

    values: NDArray
    slopes: NDArray
    equal: NDArray
    kept: NDArray
    signs: NDArray


def constraints_of(given: Any) -> list[Limited]:
    one = isinstance(given, Mapping | LinearConstraint | NonlinearConstraint)
    return [_limited(each) for each in ([given] if one else given or [])]


def evaluated(constraints: list[Limited], x: NDArray) -> Evaluated:
    parts = [(np.empty(0), np.empty((0, len(x))), np.empty(0), np.empty(0), np.empty(0, bool))]
    for fun, jac, *limits, _ in constraints:
        values, slopes = as_array(fun(x.copy()), "A constraint").ravel(), jac(x.copy())
        slopes = as_array(slopes.toarray() if issparse(slopes) else slopes, "A constraint's jac")
        if np.atleast_2d(slopes).shape != (len(values), len(x)) and not (
            len(x) == 1 and slopes.size == len(values)
        ):
            raise ValueError(
                f"A constraint's jac has shape {slopes.shape}; expected {(len(values), len(x))}."
            )
        lower, upper, kept = (np.broadcast_to(limit, values.shape) for limit in limits)
        parts.append((values, slopes.reshape(len(values), len(x)), lower, upper, kept))
    values, slopes, lower, upper, kept = map(np.concatenate, zip(*parts, strict=True))
    rows, above = np.column_stack(
        [lower > -NO_LIMIT, (upper < NO_LIMIT) & (lower != upper)]
    ).nonzero()
    signs, gaps = 1.0 - 2 * above, values[rows] - np.where(above, upper[rows], lower[rows])
    matrix = signs[:, None] * (rows[:, None] == np.arange(len(values)))
    equal = (lower == upper)[rows]
    return Evaluated(signs * gaps, signs[:, None] * slopes[rows], equal, kept[rows], matrix)


def _limited(constraint: Any) -> Limited:
    match constraint:
        case LinearConstraint(A=A, lb=lower, ub=upper):
            return Limited(lambda x: A @ x, lambda x: A, lower, upper, True, is_linear=True)
        case NonlinearConstraint(fun=fun, jac=jac, lb=lower, ub=upper) if callable(jac):
            kept = np.logical_and(constraint.keep_feasible, np.not_equal(lower, upper))
            return Limited(fun, jac, lower, upper, kept)
        case {"type": str(kind), "fun": fun, "jac": jac} if callable(jac):
            if (upper := {"eq": 0, "ineq": np.inf}.get(kind.lower())) is not None:
                args = constraint.get("args", ())
                return Limited(lambda x: fun(x, *args), lambda x: jac(x, *args), 0, upper)
        case {"type": _, "fun": _} | NonlinearConstraint():
            raise ValueError('A constraint has no Jacobian; expected that its "jac" is a function.')
    raise ValueError(
        f"constraints has {constraint!r}; expected a LinearConstraint, or a NonlinearConstraint or "
        'a dict with "type" and "fun", whose "jac" is a function.'
    )

"""SciPy's constraints, as one list of c(x) ≥ 0 and c(x) = 0."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import LinearConstraint, NonlinearConstraint
from scipy.sparse import issparse

from .arguments import as_array


class Limited(NamedTuple):
    """lower ≤ fun(x) ≤ upper."""

    fun: Callable[[NDArray], Any]
    jac: Callable[[NDArray], Any]
    lower: Any
    upper: Any


def constraints_of(given: Any) -> list[Limited]:
    one = isinstance(given, Mapping | LinearConstraint | NonlinearConstraint)
    return [_limited(each) for each in ([given] if one else given or [])]


def evaluated(constraints: list[Limited], x: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The values, `(m,)`, their gradients, `(m, d)`, and whether each is an equality."""
    parts = [(np.empty(0), np.empty((0, len(x))), np.empty(0, bool))]
    for fun, jac, lower, upper in constraints:
        values, slopes = as_array(fun(x.copy()), "A constraint").ravel(), jac(x.copy())
        slopes = as_array(slopes.toarray() if issparse(slopes) else slopes, "A constraint's jac")
        if np.atleast_2d(slopes).shape != (len(values), len(x)) and not (
            len(x) == 1 and slopes.size == len(values)
        ):
            raise ValueError(
                f"A constraint's jac has shape {slopes.shape}; expected {(len(values), len(x))}."
            )
        slopes = slopes.reshape(len(values), len(x))
        lower, upper = (np.broadcast_to(limit, values.shape) for limit in (lower, upper))
        below, above = np.isfinite(lower), np.isfinite(upper) & (lower != upper)
        parts.append(((values - lower)[below], slopes[below], (lower == upper)[below]))
        parts.append(((upper - values)[above], -slopes[above], (lower == upper)[above]))
    values, slopes, equal = map(np.concatenate, zip(*parts, strict=True))
    return values, slopes, equal


def _limited(constraint: Any) -> Limited:
    match constraint:
        case LinearConstraint(A=A, lb=lower, ub=upper):
            return Limited(lambda x: A @ x, lambda x: A, lower, upper)
        case NonlinearConstraint(fun=fun, jac=jac, lb=lower, ub=upper) if callable(jac):
            return Limited(fun, jac, lower, upper)
        case {"type": "eq" | "ineq" as kind, "fun": fun, "jac": jac} if callable(jac):
            args, upper = constraint.get("args", ()), 0 if kind == "eq" else np.inf
            return Limited(lambda x: fun(x, *args), lambda x: jac(x, *args), 0, upper)
    raise ValueError(
        f"constraints has {constraint!r}; expected a LinearConstraint, or a NonlinearConstraint or "
        'a dict with "type" and "fun", whose "jac" is a function.'
    )

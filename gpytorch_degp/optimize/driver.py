"""`minimize`: the loop around an `Optimizer`, in SciPy's conventions."""

import warnings
from collections.abc import Callable
from inspect import signature
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import OptimizeWarning

from ..arguments.arrays import ArrayLike
from ..fitting.progress import progress_bar
from .arguments import as_array
from .constraints import constraints_of, evaluated
from .optimizer import Optimizer
from .result import Result


def minimize(
    fun: Callable[..., Any],
    x0: ArrayLike,
    args: Any = (),
    *,
    jac: Any = None,
    bounds: Any = None,
    constraints: Any = (),
    max_evaluations: int | None = None,
    search: Literal["global", "local"] = "global",
    callback: Callable[..., Any] | None = None,
    progress: bool = True,
    seed: int = 0,
    **options: Any,
) -> Result:
    """Minimise an expensive function that returns its gradient, in few evaluations.

    It also serves as `method=` in `scipy.optimize.minimize`, with its own arguments in `options`.
    An interrupt ends the search, and returns the result so far. Any other exception from your
    code is raised with that result as its attribute `result`. Either way, `result.optimizer`
    can go on.

    Args:
        fun: `fun(x, *args)` gives the value and the gradient, `(d,)`. NaN marks a failed run.
        x0: The first point, `(d,)`.
        jac: A function for the gradient, if `fun` only gives the value.
        bounds: SciPy's `Bounds`, or a (lower, upper) pair for each input.
        constraints: As for SciPy, each with its `jac`. They are called once at each point of `fun`.
        max_evaluations: A global search uses them all: by default 20 + 10d. A local one stops
            when it has converged, and by default after 100 + 50d.
        search: `"local"` descends from `x0`, as does any search without finite bounds.
        callback: Called after each evaluation, as `callback(intermediate_result)` or with the best
            x. It may raise `StopIteration`.
        progress: Whether to show a progress bar after five seconds, in a terminal or a notebook.
        seed: For the random choices.
        options: SciPy's `maxiter` and `maxfun` stand for `max_evaluations`.
    """
    limits, args = constraints_of(constraints), args if isinstance(args, tuple) else (args,)
    optimizer = Optimizer(bounds, x0, search=search, seed=seed)
    budget = optimizer._budget = _budget(optimizer, max_evaluations, options)
    with progress_bar(progress, "minimize", " evaluations", budget) as bar:
        try:
            while len(optimizer.history) < budget and len(asked := optimizer.ask()):
                value, slope = _value_and_gradient(fun, jac, asked[0], args)
                found: Any = ()
                if limits and np.isfinite(value):
                    *found, equal = evaluated(limits, asked[0])
                    optimizer._equalities = np.flatnonzero(equal).tolist()
                optimizer.tell(asked[0], value, slope, *found)
                bar.set_postfix(best=(result := optimizer.result()).fun, refresh=False)
                bar.update()
                if callback is not None:
                    _call(callback, result)
        except (StopIteration, KeyboardInterrupt):
            return _final(optimizer, success=False, status=99, message="The search was stopped.")
        except Exception as error:
            error.result = _final(optimizer, success=False)  # type: ignore[attr-defined]
            error.add_note("The evaluations so far are in this exception's attribute `result`.")
            raise
    return _final(optimizer)


def _final(optimizer: Optimizer, **changes: Any) -> Result:
    optimizer._pending.clear()  # a run that was cut short will never be told
    result = optimizer.result()
    result.update(changes, optimizer=optimizer)
    return result


def _budget(optimizer: Optimizer, max_evaluations: int | None, options: dict[str, Any]) -> int:
    d = optimizer.history.X.shape[1]
    given = max_evaluations, options.pop("maxfun", None), options.pop("maxiter", None)
    budget = next(
        (n for n in given if n is not None), 20 + 10 * d if optimizer._explores else 100 + 50 * d
    )
    if budget < 1:
        raise ValueError(f"max_evaluations is {budget}; expected 1 or more.")
    if unused := [name for name, value in options.items() if value]:
        warnings.warn(f"minimize does not use {', '.join(unused)}.", OptimizeWarning, stacklevel=3)
    return int(budget)


def _value_and_gradient(fun: Callable, jac: Any, x: NDArray, args: tuple) -> tuple[float, Any]:
    found = fun(x.copy(), *args)
    value, slope = found if isinstance(found, tuple | list) and len(found) == 2 else (found, None)
    if (value := as_array(value, "fun's value")).size != 1:
        raise ValueError(f"fun's value has shape {value.shape}; expected one number.")
    if callable(jac) and np.isfinite(value):
        slope = jac(x.copy(), *args)
    if slope is None and np.isfinite(value):
        raise ValueError("fun returned no gradient; expected (value, gradient), or a function jac.")
    return value.item(), slope


def _call(callback: Callable, result: Result) -> None:
    if set(signature(callback).parameters) == {"intermediate_result"}:
        callback(intermediate_result=result)
    else:
        callback(result.x)

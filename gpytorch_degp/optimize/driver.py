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
from ..runs.asking import driven
from ..runs.evaluations import as_array, value_and_gradient
from .constraints import constraints_of, evaluated
from .keeping import Keeper
from .optimizer import Optimizer
from .result import Result

BUDGET_NAMES = "max_evaluations", "maxfun", "maxiter"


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
    tol: float | None = None,
    gtol: float | None = None,
    constraint_tol: float | None = None,
    x_scale: ArrayLike = None,
    max_step: float | None = None,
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
            Linear ones, and any with `keep_feasible`, are met before `fun` is called.
        max_evaluations: A global search uses them all: by default 20 + 10d. A local one stops
            when it has converged, and by default after 100 + 50d.
        search: `"local"` descends from `x0`, as does any search without finite bounds.
        tol, gtol, constraint_tol, x_scale, max_step: As for `Optimizer`.
        callback: Called after each evaluation, as `callback(intermediate_result)` or with the best
            x. It may raise `StopIteration`.
        progress: Whether to show a progress bar after five seconds, in a terminal or a notebook.
        seed: For the random choices.
        options: SciPy's `maxiter` and `maxfun` stand for `max_evaluations`, and `ftol` for `tol`.
            They may also be in a dict, as `options={"maxiter": 30}`.
    """
    options |= options.pop("options", None) or {}
    settings = {
        "search": search,
        "seed": seed,
        "tol": options.pop("ftol", tol),
        "gtol": gtol,
        "constraint_tol": constraint_tol,
        "x_scale": x_scale,
        "max_step": max_step,
    }
    settings |= {name: options.pop(name) for name in settings.keys() & options.keys()}
    optimizer, args = (
        Optimizer(bounds, x0, **settings),
        args if isinstance(args, tuple) else (args,),
    )
    budget = optimizer._budget = _budget(optimizer, max_evaluations, options)
    loop = _Loop(optimizer, lambda x: _value_and_gradient(fun, jac, x, args), constraints)

    def advance() -> dict[str, float] | None:
        if len(optimizer.history) >= budget or not loop.advance():
            return None
        if callback is not None and _stops(callback, loop.result()):
            raise KeyboardInterrupt  # it ends the search in the same way
        best = optimizer.history.best
        return {} if best is None else {"best": optimizer.history.y[best]}

    return driven(advance, loop.final, progress_bar(progress, "minimize", " evaluations", budget))


class _Loop:
    """Runs the user's functions for an optimizer, whose constraints are all c ≥ 0 or c = 0."""

    def __init__(self, optimizer: Optimizer, objective: Callable, constraints: Any) -> None:
        self.optimizer, self.objective = optimizer, objective
        self.limits, self.signs = constraints_of(constraints), np.empty((0, 0))
        self.keeper = Keeper(self.limits, optimizer._box)

    def advance(self) -> bool:
        """One evaluation, unless the search has ended."""
        optimizer = self.optimizer
        if not len(asked := optimizer.ask()):
            return False
        optimizer._move_last(x := self.keeper.nearest(asked[0]))
        value, slope = self.objective(x)
        found: list[NDArray] = []
        if self.limits and np.isfinite(value):
            *found, equal, _, self.signs = evaluated(self.limits, x)
            optimizer._equalities = np.flatnonzero(equal).tolist()
        optimizer.tell(x, value, slope, *found)
        return True

    def result(self) -> Result:
        result = self.optimizer.result()
        result.multipliers = result.multipliers @ self.signs[: len(result.multipliers)]
        return result

    def final(self, **changes: Any) -> Result:
        self.optimizer._pending.clear()  # a run that was cut short will never be told
        (result := self.result()).update(changes, optimizer=self.optimizer)
        return result


def _budget(optimizer: Optimizer, max_evaluations: int | None, options: dict[str, Any]) -> int:
    d = optimizer.history.X.shape[1]
    given = max_evaluations, *(options.pop(name, None) for name in BUDGET_NAMES)
    budget = next(
        (n for n in given if n is not None), 20 + 10 * d if optimizer._explores else 100 + 50 * d
    )
    if budget < 1:
        raise ValueError(f"max_evaluations is {budget}; expected 1 or more.")
    if unused := [name for name, value in options.items() if value]:
        warnings.warn(f"minimize does not use {', '.join(unused)}.", OptimizeWarning, stacklevel=3)
    return int(budget)


def _value_and_gradient(fun: Callable, jac: Any, x: NDArray, args: tuple) -> tuple[float, Any]:
    value, slope = value_and_gradient(fun(x.copy(), *args))
    if (value := as_array(value, "fun's value")).size != 1:
        raise ValueError(f"fun's value has shape {value.shape}; expected one number.")
    if callable(jac) and np.isfinite(value):
        slope = jac(x.copy(), *args)
    if slope is None and np.isfinite(value):
        raise ValueError("fun returned no gradient; expected (value, gradient), or a function jac.")
    return value.item(), slope


def _stops(callback: Callable, result: Result) -> bool:
    try:
        if set(signature(callback).parameters) == {"intermediate_result"}:
            callback(intermediate_result=result)
        else:
            callback(result.x)
    except StopIteration:
        return True
    return False

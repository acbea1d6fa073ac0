"""What a search gives back."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from ..fitting import fit
from ..models import DerivativeGP
from .box import Box
from .checks import suspects
from .exploring import thinned
from .history import CLEAR, History
from .optimality import Conditions
from .search import CONTRADICTED, CONVERGED, NOISY, ROUNDED, SETTLED, STALLED

MODEL_SPACING, MODEL_ROWS = 1e-3, 2000  # closer points add nothing, and more rows take minutes
HOLD = "The first-order conditions hold"
ENDINGS = {
    CONVERGED: (0, f"{HOLD} to the tolerances."),
    SETTLED: (0, f"{HOLD} so nearly that less than tol is left to gain."),
    ROUNDED: (0, f"{HOLD} so nearly that only rounding error is left to gain."),
    NOISY: (0, f"{HOLD} to the measured noise in the gradients, which limits the accuracy."),
    "": (1, "The evaluations are used up, and the best point does not meet the conditions yet."),
    "unchecked": (1, f"{HOLD}, but slopes that are noisy or always zero still need checking."),
    "infeasible": (2, "No feasible point was found."),
    "failed": (3, "No evaluation succeeded: each gave a value or slope that is not finite."),
    STALLED: (4, "No step gains anything, although the first-order conditions do not hold."),
    CONTRADICTED: (4, "The gradients contradict the values: they are wrong, or f has a kink here."),
}


class Result(OptimizeResult):
    """SciPy's result, with the `history` and a `model`.

    Attributes:
        x: The lowest feasible point, or else the least infeasible one.
        fun, jac: Its value and gradient.
        maxcv: The most by which it misses a constraint.
        multipliers: λ in ∇f = Σ λ∇c, for each constraint. It is the rate at which the minimum
            rises with that constraint's limit.
        optimality: The largest slope of the Lagrangian at `x`, which is zero at a minimum.
        success: Whether `x` is feasible and meets the first-order conditions.
        status, message: 0 a success, and within what; 1 out of evaluations; 2 no feasible point;
            3 every run failed; 4 stalled; 99 stopped.
        nfev: The number of evaluations.
        history: All of them.
        model: A `DerivativeGP` of the objective, on the history less its tight clusters. It is
            fitted when it is first used.
    """

    def __missing__(self, key: str) -> DerivativeGP:
        if key != "model" or "history" not in self or self.history.best is None:
            raise KeyError(key)
        history = self.history
        span = np.ptp(history.X, axis=0)
        scaled = replace(history, X=history.X / np.where(span, span, 1))
        data = history.rows(thinned(scaled, MODEL_SPACING, MODEL_ROWS))
        self["model"] = model = DerivativeGP(data.X, data.y, grad=data.grad)
        fit(model, check_sign=False)
        return model


def result_of(history: History, box: Box, ends: dict[int, str], gtol: float | None) -> Result:
    """`ends` has the outcome at each run where a descent has ended, or is now."""
    counts = dict.fromkeys(["nfev", "njev", "nit"], len(history))
    if history.best is None:
        nothing, outcome = np.full_like(box.lower, np.nan), "failed"
        found: dict[str, Any] = {"x": nothing, "jac": nothing}
        found["multipliers"] = np.full(len(history.equal), np.nan)
        found |= dict.fromkeys(["fun", "maxcv", "optimality"], np.nan)
    else:
        level = [run for run in ends if is_as_good_as_any(history, box, run)]
        best = min(level, key=lambda run: ENDINGS[ends[run]][0], default=history.best)
        conditions, outcome = _conditions(history, box, best), ends.get(best, "")
        if not history.feasible[best]:
            outcome = "infeasible"
        elif conditions.excess(gtol) <= 1 and outcome != CONTRADICTED:
            is_open = ENDINGS[outcome][0] and len(suspects(history.inputs(box.free)))
            outcome = "unchecked" if is_open else CONVERGED
        found = {"x": history.X[best].copy(), "fun": float(history.y[best])}
        found |= {"jac": history.grad[best].copy(), "maxcv": float(history.violation[best])}
        found |= {"multipliers": conditions.multipliers, "optimality": conditions.optimality}
    status, message = ENDINGS[outcome]
    return Result(
        message=message + _remarks(history),
        success=status == 0,
        status=status,
        history=history,
        **found,
        **counts,
    )


def is_as_good_as_any(history: History, box: Box, run: int) -> bool:
    """Whether the best run is only lower by its noise, or by what it misses the constraints."""
    best = history.best
    if best is None or run == best or not (history.usable[run] and history.feasible[run]):
        return run == best
    errors = 2 * CLEAR * history.errors[best]
    errors[1:] += 2 * np.abs(history.values[[run, best], 1:]).sum(0).clip(
        0, history.tolerances[best]
    )
    allowance = np.append(1, np.abs(_conditions(history, box, run).multipliers)) @ errors
    return bool(history.y[run] <= history.y[best] + allowance)


def _conditions(history: History, box: Box, run: int) -> Conditions:
    return Conditions.at(history.inputs(box.free), run, box.without_fixed)


def _remarks(history: History) -> str:
    noise, remarks = np.broadcast_to(history.noise, history.values.shape[1:]), ""
    for name, level in ("objective has", noise[0]), ("constraints have", noise[1:].max(initial=0)):
        if level:
            remarks += f" The {name} noise of about {level:.0e}."
    for run in history.doubted:
        remarks += f" Run {run} is doubted, since the runs right beside it disagree."
    return remarks

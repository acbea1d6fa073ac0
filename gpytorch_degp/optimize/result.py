"""What a search gives back."""

from dataclasses import replace

import numpy as np
from scipy.optimize import OptimizeResult

from ..fitting import fit
from ..models import DerivativeGP
from .box import Box
from .exploring import thinned
from .history import History

MODEL_SPACING, MODEL_ROWS = 1e-3, 2000  # closer points add nothing, and more rows take minutes


class Result(OptimizeResult):
    """SciPy's result, with the `history` and a `model`.

    Attributes:
        x: The lowest feasible point, or else the least infeasible one.
        fun, jac: Its value and gradient.
        maxcv: The most by which it misses a constraint.
        success: Whether it is feasible, and the search converged or was a global one.
        status, message: Why the search ended: 0 converged, 1 out of evaluations, 2 no feasible
            point, 3 every run failed, 99 stopped.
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


def result_of(history: History, box: Box, converged: bool, explored: bool) -> Result:
    counts = dict.fromkeys(["nfev", "njev", "nit"], len(history))
    if (best := history.best) is None:
        nothing = np.full_like(box.lower, np.nan)
        found = {"x": nothing, "fun": np.nan, "jac": nothing, "maxcv": np.nan}
        status, message = 3, "No evaluation has succeeded."
    else:
        found = {"x": history.X[best].copy(), "fun": float(history.y[best])}
        found |= {"jac": history.grad[best].copy(), "maxcv": float(history.violation[best])}
        status, message = (0, "Converged.") if converged else (1, "The evaluations are used up.")
        if not history.feasible[best]:
            status, message = 2, "No feasible point was found."
    success = status == 0 or (status == 1 and explored)
    return Result(
        message=message, success=success, status=status, history=history, **found, **counts
    )

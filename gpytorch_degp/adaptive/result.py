"""What a study gives back."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..runs.evaluations import Evaluations
from ..uq import FailureProbability

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class Learned:
    """The outcome of `learn`, `learn_failure` or a `Learner`.

    Attributes:
        success, message: Whether the target is met, and how the study stands.
        error: The relative error to expect: the RMSE over the standard deviation, of the worst
            output; or that of the probability.
        probability: As `uq.failure_probability` gives it, if that was the study.
        nfev, cost: The number of runs, and what they cost; without `costs`, 1 each.
        model: A `DerivativeGP`, or a `MultiOutputGP` for several outputs; or `None`.
        history: Every run.
        trace: After each fit, the cost so far, the `error` and any probability; `(steps, 3)`.
        learner: The `Learner`, which can go on.
    """

    success: bool
    message: str
    error: float
    probability: FailureProbability | None
    nfev: int
    cost: float
    target: float = field(repr=False)
    model: Any = field(repr=False)
    history: Evaluations = field(repr=False)
    trace: NDArray = field(repr=False)
    learner: Any = field(repr=False)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """How the expected error fell; or how the probability settled, with its error."""
        from ..plots.style import add_legend, axes_for

        ax, (cost, error, estimate) = axes_for(ax), self.trace.T
        if np.isnan(estimate).all():
            ax.semilogy(cost, error, "o-", label="expected error")
            ax.axhline(self.target, color="k", linestyle="--", linewidth=1, label="target")
            ax.set_ylabel("RMSE over the standard deviation")
        else:
            estimate, factor = np.where(estimate > 0, estimate, np.nan), 1 + error.clip(0, 9)
            ax.semilogy(cost, estimate, "o-", label="estimate")
            ax.fill_between(
                cost, estimate / factor, estimate * factor, alpha=0.25, label="its error"
            )
            ax.set_ylabel("failure probability")
        ax.set_xlabel("runs" if self.cost == self.nfev else "cost")
        add_legend(ax)
        return ax

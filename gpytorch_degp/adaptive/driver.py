"""`learn` and `learn_failure`: the loop around a `Learner`."""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ..fitting.progress import progress_bar
from ..runs.asking import driven
from ..runs.evaluations import shaped, value_and_gradient
from ..uq.inputs import Inputs
from .learner import Learner
from .result import Learned


def learn(
    simulate: Callable[..., Any],
    inputs: Inputs,
    target: float = 0.01,
    max_evaluations: int | None = None,
    costs: Mapping[str, float] | None = None,
    *,
    budget: float = np.inf,
    progress: bool = True,
    seed: int = 0,
) -> Learned:
    """Run a simulator until its model's RMSE is under `target` times its standard deviation.

    Each run is the one that lowers the variance most, on average over the inputs. An interrupt ends
    the study, and returns the result so far. Any other exception is raised with that result as its
    attribute `result`. Either way, `result.learner` can go on.

    Args:
        simulate: `simulate(x)` gives the value and the gradient, `(d,)`; or `(m,)` and `(m, d)` for
            m outputs; or values alone. NaN marks a failed run.
        inputs: A list of bounds, or anything that `uq.moments` takes.
        max_evaluations: By default, 30 + 10d.
        costs: Those of a `"value"`, and beside it of a `"gradient"` and of a `"direction"`, which
            is the slope along one input. Each run then buys what gains most for its cost, and is
            called as `simulate(x, axes)`. It gives the value, and the slopes along those inputs, in
            their order. At a point that was run before, the value is neither used nor charged.
        budget: It also stops once it has spent this much.
        progress: Whether to show a progress bar after five seconds, in a terminal or a notebook.
        seed: For the random choices. The global random state is neither used nor changed.
    """
    learner = Learner(inputs, target=target, costs=costs, seed=seed)
    return _run(learner, simulate, costs is not None, max_evaluations, budget, progress)


def learn_failure(
    simulate: Callable[..., Any],
    inputs: Inputs,
    above: Any = None,
    below: Any = None,
    max_evaluations: int | None = None,
    costs: Mapping[str, float] | None = None,
    *,
    system: Literal["series", "parallel"] | None = None,
    target: float = 0.05,
    budget: float = np.inf,
    progress: bool = True,
    seed: int = 0,
) -> Learned:
    """Run a simulator until P(f > `above` or f < `below`) is known to `target` times itself.

    Each run is the one that best settles on which side of the limit the likely inputs lie. The
    limits and `system` are as for `uq.failure_probability`, except that several outputs are in
    series by default. The other arguments are as for `learn`.
    """
    if above is None and below is None:
        raise ValueError("above and below are both None; expected one of them, or both.")
    options: dict[str, Any] = {"above": above, "below": below, "system": system, "costs": costs}
    learner = Learner(inputs, target=target, seed=seed, **options)
    return _run(learner, simulate, costs is not None, max_evaluations, budget, progress)


def _run(
    learner: Learner,
    simulate: Callable,
    buys: bool,
    most: int | None,
    budget: float,
    progress: bool,
) -> Learned:
    d = learner.history.X.shape[1]
    if (most := 30 + 10 * d if most is None else most) < 1:
        raise ValueError(f"max_evaluations is {most}; expected 1 or more.")

    def advance() -> dict[str, float] | None:
        if len(learner.history) >= most or learner.cost >= budget or learner.converged:
            return None
        (x,) = learner.ask()
        is_new, *wanted = learner.wanted(x)
        axes = np.flatnonzero(wanted)
        value, slopes = value_and_gradient(simulate(x.copy(), *([axes] if buys else [])))
        if buys and slopes is not None:
            slopes, given = (
                np.full((np.size(value) if is_new else learner.history.values.shape[1], d), np.nan),
                slopes,
            )
            slopes[:, axes] = shaped(given, "simulate's slopes", (len(slopes), len(axes)), True)
        learner.tell(x, value if is_new else None, slopes)
        return {"error": learner._trace[-1][1]} if learner._trace else {}

    def final(message: str = "", **_: Any) -> Learned:
        learner._pending.clear()  # a run that was cut short will never be told
        return learner._result(False, message, np.inf, None) if message else learner.result()

    return driven(advance, final, progress_bar(progress, "learn", " runs", most))

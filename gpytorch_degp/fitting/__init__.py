"""`fit`: chooses a model's hyperparameters, noise and warp."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from ..models.base import DerivativeModel
from .calibration import variance_scale
from .choices import choose
from .objective import Candidate, Progress, best_of, state_of
from .optimisers import METHODS
from .search import Search
from .signs import check_signs
from .stages import CHEAP_ROWS, polish, scout_for

__all__ = ["FitReport", "fit"]

PROGRESS_DELAY = 2  # seconds


@dataclass(frozen=True)
class FitReport:
    """What `fit` did.

    Attributes:
        loss: `model.loss()` at the result.
        evaluations: How many losses were computed, cheap stand-ins included.
        converged: Whether the search that gave the result ran until it stopped gaining.
        noise: For each order with learned noise, its standard deviation as a share of that
            order's size. Empty if the data is exact.
        warp: The name of the warp in use, if any.
        variance_scale: The factor on predicted variances, from leave-one-point-out errors.
    """

    loss: float
    evaluations: int
    converged: bool
    noise: dict[int, float]
    warp: str | None
    variance_scale: float


def fit(
    model: DerivativeModel,
    method: str = "L-BFGS-B",
    *,
    starts: int | None = None,
    start_from: DerivativeModel | None = None,
    calibrate: bool | None = None,
    check_sign: bool = True,
    progress: bool = True,
    seed: int = 0,
) -> FitReport:
    """Minimise `model.loss()` in place, repeatably, and choose the noise and the warp.

    If it fails or is interrupted, the model keeps the best hyperparameters seen.

    Args:
        model: A `DerivativeGP` or a `MultiSubmodel`.
        method: `"differential_evolution"` for a global search, or a local method of
            `scipy.optimize.minimize` that needs no Hessian.
        starts: How many local searches to run. By default, four on small data and one on large.
        start_from: A model with the same kernel and mean, such as the last one of an
            optimisation loop. Its hyperparameters are the start, and `starts` defaults to one.
        calibrate: Whether to widen the variances to match the leave-one-point-out errors. By
            default, if the kernel is the default one and no variances are stated.
        check_sign: Whether to stop if the negated derivatives explain the values far better.
        progress: Whether to show a progress bar once the fit has taken two seconds.
        seed: For the random starts. The global random state is neither used nor changed.
    """
    if not isinstance(model, DerivativeModel):
        raise ValueError(
            f"model is a {type(model).__name__}; expected DerivativeGP or MultiSubmodel."
        )
    if (known := {name.lower(): name for name in METHODS}.get(str(method).lower())) is None:
        raise ValueError(f"method is {method!r}; expected one of {', '.join(METHODS)}.")
    if starts is not None and starts < 1:
        raise ValueError(f"starts is {starts}; expected 1 or more.")
    prior, full = model.eval().prior, model.marginal_likelihood
    if not len(full.data):
        raise ValueError("The model has no observations; expected some data that is not NaN.")
    full.solver(prior.system(full.data))  # refuses a problem that is too large, before any work
    if start_from is not None:
        _adopt(model, start_from)
    model.variance_scale.fill_(1)
    starts = starts or (4 if start_from is None and len(full.data) <= CHEAP_ROWS else 1)

    # SciPy's own BLAS threads would spin against torch's, for vectors too short to need them.
    with (
        tqdm(
            desc="fit", unit=" losses", delay=PROGRESS_DELAY, leave=False, disable=not progress
        ) as bar,
        threadpool_limits({"libscipy_openblas": 1}),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        scout = scout_for(model, full)
        record = Progress(bar, Candidate(math.inf, state_of(prior)), scout)
        search = Search(prior, scout, record, known, starts, np.random.default_rng(seed))
        try:
            record.best = _run(model, search, check_sign)
        finally:
            prior.modules.load_state_dict(record.best.state)

    with torch.no_grad():
        loss = float(model.loss())
    if calibrate is None:
        calibrate = prior.default_kernel and not (full.data.variances > 0).any()
    if calibrate:
        model.variance_scale.fill_(variance_scale(model))
    noise = {order: level for order, level in enumerate(prior.noise.levels.tolist()) if level}
    scale = float(model.variance_scale)
    return FitReport(
        loss, record.evaluations, record.best.converged, noise, prior.warp.chosen, scale
    )


def _run(model: DerivativeModel, search: Search, check_sign: bool) -> Candidate:
    initial, full = search.progress.best.state, model.marginal_likelihood
    values, slopes = (
        full.data.values[rows] for rows in (full.data.orders == 0, full.data.orders > 0)
    )
    if (values == values[:1]).all() and not slopes.any():
        # Flat data would drive the variance to zero, so only the constant is learned.
        search.objective(initial).settle(0.0, None)
        return Candidate(0, state_of(search.prior), True)
    is_final = search.likelihood.solver is full.solver
    if not is_final and len(full.data) > CHEAP_ROWS:
        search = replace(search, patience=4, tolerance=1e-3)
    finalists = choose(search, initial)
    if check_sign:
        check_signs(search, best_of(*finalists))
    return best_of(*finalists) if is_final else polish(search, full, finalists)


@torch.no_grad()
def _adopt(model: DerivativeModel, earlier: DerivativeModel) -> None:
    """Take over `earlier`'s hyperparameters, but not the scaling of its data."""
    own, other = model.prior, earlier.prior
    mine, theirs = (
        [*p.kernel.parameters(), *p.mean_module.parameters(), p.noise.log_level]
        for p in (own, other)
    )
    if [p.shape for p in mine] != [p.shape for p in theirs]:
        raise ValueError("start_from has other parameters; expected the same kernel, mean and d.")
    if other.warp.enabled and own.warp.name == other.warp.name:
        own.warp.enabled |= own.warp.automatic
        mine, theirs = [*mine, *own.warp.parameters()], [*theirs, *other.warp.parameters()]
    for target, source in zip(mine, theirs, strict=True):
        if target.requires_grad:
            target.copy_(source)
    own.noise.active |= other.noise.active.to(own.noise.active) & own.noise.learned

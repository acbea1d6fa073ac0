"""`fit`: chooses a model's hyperparameters, noise and warp."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from ..models.base import DerivativeModel
from ..models.likelihood import Likelihood
from .calibration import variance_scale
from .canonical import canonical
from .objective import Candidate, Progress, has_equal_values, state_of
from .optimisers import METHODS
from .search import Search
from .stages import CHEAP_ROWS, minimise
from .ties import tied_lengthscales, validation_error
from .twins import predicts_twins, without_twins

__all__ = ["FitReport", "fit"]

PROGRESS_DELAY = 5  # seconds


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

    Near-duplicate points of exact data are left out of the search, which they would bias. With
    fewer points than inputs, lengthscales set by the slopes are kept if they validate better.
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
        progress: Whether to show a progress bar once the fit has taken five seconds.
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
    full = model.eval().marginal_likelihood
    if not len(full.data):
        raise ValueError("The model has no observations; expected some data that is not NaN.")
    full.solver(model.prior.system(full.data))  # refuses a problem too large, before any work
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
        prior, full = canonical(model.prior, full)
        record = Progress(bar, Candidate(math.inf, state_of(prior)))
        search = Search(prior, full, record, known, starts, np.random.default_rng(seed))
        try:
            record.best, used = _run(search, check_sign)
        finally:
            prior.modules.load_state_dict(record.best.state)

    with torch.no_grad():
        loss = float(model.loss())
    if calibrate is None:
        calibrate = prior.default_kernel and not (full.data.variances > 0).any()
    if calibrate:
        model.variance_scale.fill_(variance_scale(prior, used))
    noise = {order: level for order, level in enumerate(prior.noise.levels.tolist()) if level}
    scale = float(model.variance_scale)
    return FitReport(
        loss, record.evaluations, record.best.converged, noise, prior.warp.chosen, scale
    )


def _run(search: Search, check_sign: bool) -> tuple[Candidate, Likelihood]:
    """The result, and the likelihood that it minimises."""
    prior, full, initial = search.prior, search.likelihood, search.progress.best.state
    slopes = full.data.values[full.data.orders > 0]
    if not slopes.any() and (has_equal_values(full.data) or len(slopes) == len(full.data)):
        # Flat data would drive the variance to zero, so only the constant is learned.
        search.objective(initial).settle(0.0, None)
        return Candidate(0, state_of(prior), True), full
    if (thinned := without_twins(prior, full)) is not None:
        best = minimise(replace(search, likelihood=thinned), initial, check_sign)
        prior.modules.load_state_dict(best.state)
        if predicts_twins(prior, thinned, full):
            return best, thinned
    best = minimise(search, initial, check_sign)
    if (tied := tied_lengthscales(prior, full.data)) is not None:
        other = minimise(replace(search, tied=tied, starts=1), initial, check_sign=False)
        best = min(best, other, key=partial(validation_error, prior, full))
    return best, full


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

"""Proposals from a model of the whole box, by expected improvement."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from torch import Tensor

from ..fitting import DistrustWarning, fit
from ..models import DerivativeGP
from .feasibility import Feasibility
from .history import History

# Of the box's diagonal. A descent's cluster would tell the lengthscales of one basin alone.
SPACING = 0.02
FIRST_DESIGN = 8  # points; fewer show no structure that would repay a search for it
MAX_ROWS = 600  # past this, each fit takes many seconds
ROWS_PER_POINT = 150  # for each further point that one model proposes
RAW_SAMPLES, RESTARTS, MAX_CALLS = 256, 4, 12  # the descent polishes what this finds


def thinned(history: History, spacing: float = SPACING, max_rows: int = MAX_ROWS) -> NDArray:
    """The numbers of some points in the unit box: the best, and then each furthest from those."""
    (d, best), usable = (history.X.shape[1], history.best), history.usable
    chosen, gaps = [], np.where(usable, np.inf, 0)
    while best is not None and gaps[best] > spacing * d**0.5:
        chosen.append(best)
        gaps = np.minimum(gaps, np.linalg.norm(history.X - history.X[best], axis=-1))
        best = int(gaps.argmax()) if len(chosen) < max(max_rows // (d + 1), 4) else None
    return np.sort(np.array(chosen, int))


def global_model(history: History, earlier: DerivativeGP | None) -> DerivativeGP:
    """Of minus the objective."""
    data = history.rows(thinned(history))
    is_plain = len(data) < FIRST_DESIGN
    plain: Any = {"warp": None, "output_warp": None, "noise": "exact"} if is_plain else {}
    model, terms = DerivativeGP(data.X, -data.y, grad=-data.grad, **plain), () if is_plain else None
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        fit(model, start_from=earlier, consider=terms, starts=1, check_sign=False, progress=False)
    return model


def most_promising(
    model: DerivativeGP, history: History, pending: NDArray, rng: np.random.Generator
) -> list[tuple[NDArray, float]]:
    """Points in the unit box with the most improvement to expect beyond the `pending` ones.

    The best is first. A large model changes little with one more run, so it gives several.
    """
    d, best = history.X.shape[1], history.best
    # Believing the model's own mean there leaves nothing more to learn at those points.
    unknown = np.vstack([pending, history.X[history.failed]])
    if len(unknown):
        model = model.condition_on_observations(unknown, model.predict(unknown))
    acquisition = _Promise(model, history, pending)
    near = history.X[best] + rng.normal(size=(RAW_SAMPLES // 4, d)) * 0.1
    raw = torch.from_numpy(np.vstack([rng.random((RAW_SAMPLES, d)), near.clip(0, 1)]))[:, None]
    with torch.no_grad():
        starts = raw[acquisition(raw).topk(RESTARTS).indices]
    with warnings.catch_warnings(action="ignore"):  # line searches that end at rounding level
        found: Any = optimize_acqf(
            acquisition,
            raw.new_tensor([[0] * d, [1] * d]),
            q=1,
            num_restarts=RESTARTS,
            options={"maxfun": MAX_CALLS, "factr": 1e11},
            batch_initial_conditions=starts,
            retry_on_optimization_warning=False,
            return_best_only=False,
        )
    points, gains = found[0][:, 0], found[1].exp() * model.scaling.y_std
    order = found[1].argsort(descending=True)[: 1 + len(model.data) // ROWS_PER_POINT]
    return [(points[i].numpy(force=True), float(gains[i])) for i in order]


def is_beside(point: NDArray, others: NDArray) -> bool:
    """Whether `point` is too near one of `others` to count as exploration."""
    return bool((np.linalg.norm(point - others, axis=-1) < 2 * SPACING * len(point) ** 0.5).any())


def furthest(taken: NDArray, rng: np.random.Generator) -> NDArray:
    """A random point in the unit box that keeps away from those `taken`, and from the walls."""
    points = rng.random((RAW_SAMPLES, taken.shape[1]))
    to_walls = 4 * taken.shape[1] ** 0.5 * np.minimum(points, 1 - points).min(-1)
    return points[np.minimum(cdist(points, taken).min(-1, initial=np.inf), to_walls).argmax()]


class _InSpreads(Model):
    """The objective over its spread, since BoTorch's floor on variances is absolute."""

    num_outputs = 1

    def __init__(self, model: DerivativeGP) -> None:
        super().__init__()
        self.model, self.spread = model, model.scaling.y_std

    def posterior(self, X: Tensor, *_: Any, **__: Any) -> Any:
        (mean, variance), spread = self.model.posterior(X).moments, self.spread
        return SimpleNamespace(mean=mean / spread, variance=variance / spread**2)


class _Promise(AcquisitionFunction):
    """The log of the feasible improvement; less beside known points, and near failed runs."""

    def __init__(self, model: DerivativeGP, history: History, pending: NDArray) -> None:
        super().__init__(scaled := _InSpreads(model))
        best, self.factors = -history.y[history.best], []
        if len(history.equal):
            self.factors.append(Feasibility(history.rows(thinned(history))).log_probability)
        elif len(pending):
            best = max(best, np.max(model.predict(pending)))
        if history.feasible[history.best]:
            improvement = LogExpectedImprovement(scaled, best / scaled.spread)
            self.factors.append(lambda X: improvement(X[:, None]))
        parts = history.X[history.failed], history.X[~history.failed], pending
        self.failed, self.good, self.pending = map(torch.from_numpy, parts)

    def forward(self, X: Tensor) -> Tensor:
        def gap(points: Tensor) -> Tensor:
            return (X - points).square().sum(-1).amin(-1) + 1e-30

        # Both are smooth steps: at half the spacing, and halfway between a failed and a good run.
        crowding = SPACING**2 * X.shape[-1] / 4 / gap(torch.cat([self.good, self.pending]))
        danger = gap(self.good) / gap(self.failed) if len(self.failed) else 0 * crowding
        promise = sum(factor(X[:, 0]) for factor in self.factors)
        return promise - 10 * crowding.log1p() - 4 * danger.pow(4).log1p()

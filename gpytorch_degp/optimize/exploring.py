"""Proposals from a model of the whole box, by expected improvement."""

import warnings
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from botorch.acquisition import AcquisitionFunction, LogExpectedImprovement
from botorch.acquisition.analytic import (
    LogConstrainedExpectedImprovement,
    LogProbabilityOfFeasibility,
)
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from torch import Tensor

from ..fitting import DistrustWarning, fit
from ..models import MultiOutputGP
from .history import History

# Of the box's diagonal. A descent's cluster would tell the lengthscales of one basin alone.
SPACING = 0.02
FIRST_DESIGN = 8  # points; fewer show no structure that would repay a search for it
MAX_ROWS = 600  # past this, each fit takes many seconds
RAW_SAMPLES, RESTARTS, MAX_CALLS = 512, 4, 20  # the descent polishes what this finds
EQUALITY_BAND = 0.02  # of a constraint's spread; the descent closes the rest


def thinned(history: History, spacing: float = SPACING, max_rows: int = MAX_ROWS) -> NDArray:
    """The numbers of some points in the unit box: the best, and then each furthest from those."""
    (d, best), usable = (history.X.shape[1], history.best), history.usable
    chosen, gaps = [], np.where(usable, np.inf, 0)
    while best is not None and gaps[best] > spacing * d**0.5:
        chosen.append(best)
        gaps = np.minimum(gaps, np.linalg.norm(history.X - history.X[best], axis=-1))
        best = int(gaps.argmax()) if len(chosen) < max(max_rows // (d + 1), 4) else None
    return np.sort(np.array(chosen, int))


def global_model(history: History, earlier: MultiOutputGP | None) -> MultiOutputGP:
    """Of minus the objective, and of the constraints, whose structure is left plain."""
    data = history.rows(thinned(history))
    signs = np.where(np.arange(data.values.shape[1]), 1, -1)
    plain: Any = dict.fromkeys(range(len(data) >= FIRST_DESIGN, len(signs)))
    options = {"warp": plain, "output_warp": plain, "noise": dict.fromkeys(plain, "exact")}
    model = MultiOutputGP(data.X, data.values * signs, grad=data.slopes * signs[:, None], **options)
    quiet: dict[str, Any] = {"starts": 1, "check_sign": False, "progress": False}
    with warnings.catch_warnings(action="ignore", category=DistrustWarning):
        for i, own in enumerate(model):
            terms = () if i in plain else None
            fit(own, start_from=earlier and earlier[i], consider=terms, **quiet)
    return model


def most_promising(
    model: MultiOutputGP, history: History, pending: NDArray, rng: np.random.Generator
) -> tuple[NDArray, float]:
    """The point in the unit box with the most improvement to expect beyond the `pending` ones."""
    d, best = history.X.shape[1], history.best
    # Believing the model's own mean there leaves nothing more to learn at those points.
    unknown = np.vstack([pending, history.X[history.failed]])
    if len(unknown):
        model = model.condition_on_observations(unknown, model.predict(unknown))
    acquisition = _Avoiding(_improvement(model, history, pending), history, pending)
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
        )
    return found[0][0].numpy(force=True), float(found[1].exp() * model[0].scaling.y_std)


def is_beside(point: NDArray, others: NDArray) -> bool:
    """Whether `point` is too near one of `others` to count as exploration."""
    return bool((np.linalg.norm(point - others, axis=-1) < 2 * SPACING * len(point) ** 0.5).any())


def furthest(taken: NDArray, rng: np.random.Generator) -> NDArray:
    """A random point in the unit box that keeps away from those `taken`, and from the walls."""
    points = rng.random((RAW_SAMPLES, taken.shape[1]))
    to_walls = 4 * taken.shape[1] ** 0.5 * np.minimum(points, 1 - points).min(-1)
    return points[np.minimum(cdist(points, taken).min(-1, initial=np.inf), to_walls).argmax()]


def _improvement(model: MultiOutputGP, history: History, pending: NDArray) -> AcquisitionFunction:
    """In units of the objective's spread."""
    best, scaled = -history.y[history.best], _InSpreads(model)
    if not len(history.equal):
        believed = np.max(model.predict(pending)) if len(pending) else best
        return LogExpectedImprovement(scaled, max(best, believed) / scaled.spreads[0])
    band = -EQUALITY_BAND, EQUALITY_BAND
    limits: dict = {i: band if equal else (0.0, None) for i, equal in enumerate(history.equal, 1)}
    if not history.feasible[history.best]:
        return LogProbabilityOfFeasibility(scaled, limits).double()
    return LogConstrainedExpectedImprovement(scaled, best / scaled.spreads[0], 0, limits).double()


class _InSpreads(Model):
    """Each output over its spread, since BoTorch's floor on variances is absolute."""

    def __init__(self, model: MultiOutputGP) -> None:
        super().__init__()
        self.model, self.spreads = model, torch.stack([own.scaling.y_std for own in model])

    @property
    def num_outputs(self) -> int:
        return len(self.spreads)

    def posterior(self, X: Tensor, *_: Any, **__: Any) -> Any:
        found = self.model.posterior(X)
        return SimpleNamespace(
            mean=found.mean / self.spreads, variance=found.variance / self.spreads**2
        )


class _Avoiding(AcquisitionFunction):
    """A log acquisition, less beside known points and where failed runs are nearest."""

    def __init__(self, inner: AcquisitionFunction, history: History, pending: NDArray) -> None:
        super().__init__(inner.model)
        self.inner = inner
        parts = history.X[history.failed], history.X[~history.failed], pending
        self.failed, self.good, self.pending = map(torch.from_numpy, parts)

    def forward(self, X: Tensor) -> Tensor:
        def gap(points: Tensor) -> Tensor:
            return (X - points).square().sum(-1).amin(-1) + 1e-30

        # Both are smooth steps: at half the spacing, and halfway between a failed and a good run.
        crowding = SPACING**2 * X.shape[-1] / 4 / gap(torch.cat([self.good, self.pending]))
        danger = gap(self.good) / gap(self.failed) if len(self.failed) else 0 * crowding
        return self.inner(X) - 10 * crowding.log1p() - 4 * danger.pow(4).log1p()

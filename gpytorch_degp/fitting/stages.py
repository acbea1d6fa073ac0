"""Large problems make their choices on a cheap likelihood, and only finish on their own."""

from dataclasses import replace
from functools import partial

import torch

from ..models import MultiSubmodel
from ..models.base import DerivativeModel, Likelihood
from ..models.groups import balanced_clusters
from ..models.prior import is_wide
from ..rows import Rows
from ..solvers.submodels import Partition, Submodels
from .objective import Candidate, best_of
from .optimisers import curvature_of
from .search import NOISE_LEVELS, Search

CHEAP_ROWS, CHEAP_POINTS = 600, 300
SCOUT_ROWS, GROUP_ROWS = 3000, 200
MAX_CURVATURE = 150  # parameters, each of which costs one evaluation of the scout


def scout_for(model: DerivativeModel, full: Likelihood) -> Likelihood:
    """`full` if it is cheap; else a subset's values, and small groups of derivatives given them."""
    ensemble = model.partition if isinstance(model, MultiSubmodel) else None
    if ensemble is None and (len(full.data) <= CHEAP_ROWS or is_wide(full.data)):
        return full
    if ensemble and len(full.data) <= CHEAP_ROWS:
        partition = ensemble
    else:
        data = full.data.subset(SCOUT_ROWS, CHEAP_POINTS)
        count = min(len(data.points), 1 + int((data.orders > 0).sum()) // GROUP_ROWS)
        points = model.prior.scaling.in_unit_cube(Rows(data.points)).X
        labels = torch.from_numpy(balanced_clusters(points.cpu().numpy(), count)).to(points.device)
        partition = Partition(data, labels, count, ensemble is not None and ensemble.distributed)
    return Likelihood(partition.data, partial(Submodels, partition=partition, composite=True))


def polish(scout: Search, full: Likelihood, chosen: Candidate) -> Candidate:
    """Minimise the full loss from the scout's choice, preconditioned by the scout's curvature."""
    final = replace(scout.on(full), patience=3 if len(full.data) > CHEAP_ROWS else scout.patience)

    def descend(candidate: Candidate) -> Candidate:
        objective = scout.objective(candidate.state)
        cheap = len(full.data) <= CHEAP_ROWS or len(objective.coordinates.lower) > MAX_CURVATURE
        ratio = len(full.data) / len(scout.likelihood.data)
        curvature = None if cheap else ratio * curvature_of(objective)
        return final.descend(candidate.state, scout._limit(candidate), curvature)

    scout.progress.likelihood, scout.progress.best = full, chosen._replace(score=torch.inf)
    best = descend(chosen)
    if scout._is_noisy(best.state) or not final.optional.any():
        return final.pruned(best)
    # The full data can reveal noise too faint for the scout.
    noisy = best_of(*(final.score(final.with_noise(best.state, s)) for s in NOISE_LEVELS[1:]))
    return final.pruned(descend(noisy)) if noisy.score < best.score else best

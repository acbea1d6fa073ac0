"""Large problems make their choices on a cheap likelihood, and only finish on their own."""

from dataclasses import replace
from functools import partial
from math import inf

import torch

from ..models import MultiSubmodel
from ..models.base import DerivativeModel, Likelihood
from ..models.groups import balanced_clusters
from ..models.prior import is_wide
from ..rows import Rows
from ..solvers.submodels import Partition, Submodels
from .choices import pruned
from .objective import Candidate, best_of
from .optimisers import curvature_of
from .search import ANY_NOISE, NOISE_LEVELS, USUAL_NOISE, Search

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


def polish(scout: Search, full: Likelihood, finalists: list[Candidate]) -> Candidate:
    """Minimise the full loss from the best finalist, preconditioned by the scout's curvature."""
    costly = len(full.data) > CHEAP_ROWS
    final = replace(scout, likelihood=full, patience=3 if costly else scout.patience)
    scout.progress.likelihood, scout.progress.best = full, best_of(*finalists)._replace(score=inf)
    limit = (
        ANY_NOISE
        if any(scout.noise(c.state) > 1.01 * USUAL_NOISE for c in finalists)
        else USUAL_NOISE
    )

    def descend(start: Candidate) -> Candidate:
        objective, curvature = scout.objective(start.state), None
        if costly and len(objective.coordinates.lower) <= MAX_CURVATURE:
            curvature = curvature_of(objective) * len(full.data) / len(scout.likelihood.data)
        return final.descend(start.state, limit, curvature)

    leader = best_of(*finalists)
    if scout.noise(leader.state):
        # The scout takes for noise some of what the full data can explain: try less of it too.
        quieter = [final.with_noise(c.state, NOISE_LEVELS[1]) for c in finalists if c is not leader]
        best = descend(best_of(*map(final.score, [leader.state, *quieter])))
    else:
        best = descend(leader)
        # The full data can reveal noise too faint for the scout.
        near = final.with_best_noise(best) if final.optional.any() else None
        best = best if near is None else best_of(best, descend(near))
    return pruned(final, best, limit)

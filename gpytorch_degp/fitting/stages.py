"""Large problems make their choices on a cheap likelihood, and only finish on their own."""

from dataclasses import replace

import torch

from ..models.groups import balanced_clusters
from ..models.likelihood import Likelihood
from ..models.prior import Prior, is_wide
from ..rows import Rows
from ..solvers.submodels import Partition
from .choices import choose, pruned, sharpened
from .objective import Candidate, State, best_of
from .optimisers import curvature_of
from .search import NOISE_LEVELS, Search
from .signs import check_signs

CHEAP_ROWS, CHEAP_POINTS = 600, 300
SCOUT_ROWS, GROUP_ROWS = 3000, 200
MAX_CURVATURE = 150  # parameters, each of which costs one evaluation of the scout


def minimise(search: Search, initial: State, check_sign: bool) -> Candidate:
    """The best hyperparameters for `search`'s likelihood."""
    full, progress = search.likelihood, search.progress
    scout = replace(search, likelihood=_scout_for(search.prior, full))
    progress.follow(scout.likelihood, progress.best)
    if scout.likelihood is not full and len(full.data) > CHEAP_ROWS:
        scout = replace(scout, patience=4, tolerance=1e-3)
    finalists = choose(scout, initial)
    if check_sign:
        check_signs(scout, best_of(*finalists))
    return best_of(*finalists) if scout.likelihood is full else _polish(scout, full, finalists)


def _scout_for(prior: Prior, full: Likelihood) -> Likelihood:
    """`full` if it is cheap; else a subset's values, and small groups of derivatives given them."""
    ensemble = full.partition
    if ensemble is None and (len(full.data) <= CHEAP_ROWS or is_wide(full.data)):
        return full
    if ensemble and len(full.data) <= CHEAP_ROWS:
        partition = ensemble
    else:
        data = full.data.subset(SCOUT_ROWS, CHEAP_POINTS)
        count = min(len(data.points), 1 + int((data.orders > 0).sum()) // GROUP_ROWS)
        points = prior.scaling.in_unit_cube(Rows(data.points)).X
        labels = torch.from_numpy(balanced_clusters(points.cpu().numpy(), count)).to(points.device)
        partition = Partition(data, labels, count, ensemble is not None and ensemble.distributed)
    return Likelihood(partition.data, partition, composite=True)


def _polish(scout: Search, full: Likelihood, finalists: list[Candidate]) -> Candidate:
    """Minimise the full loss from the best finalist, preconditioned by the scout's curvature."""
    costly = len(full.data) > CHEAP_ROWS
    final = replace(scout, likelihood=full, patience=3 if costly else scout.patience)
    scout.progress.follow(full, best_of(*finalists))
    limit = scout.noise_limit(*finalists)

    def descend(start: State) -> Candidate:
        objective, curvature = scout.objective(start), None
        if costly and len(objective.coordinates.lower) <= MAX_CURVATURE:
            curvature = curvature_of(objective) * len(full.data) / len(scout.likelihood.data)
        return final.descend(start, limit, curvature)

    leader = best_of(*finalists)
    if scout.noise(leader.state):
        # The scout takes for noise some of what the full data can explain: try less of it too.
        quieter = [final.with_noise(c.state, NOISE_LEVELS[1]) for c in finalists if c is not leader]
        start = best_of(*map(final.score, [leader.state, *quieter])).state
        best = sharpened(final, descend(start), descend)
    else:
        best = sharpened(final, descend(leader.state), descend)
        # The full data can reveal noise too faint for the scout.
        near = final.with_best_noise(best) if final.optional.any() else None
        best = best if near is None else best_of(best, descend(near.state))
    return pruned(final, best, limit)

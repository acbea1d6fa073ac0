"""Suspect runs in large data, of which the members see only a sample."""

from dataclasses import replace

import torch

from ..data.dataset import find_rows
from ..data.trust import WORST, Trust
from ..inference.units import in_user_units
from ..models.base import DerivativeModel
from .verdicts import judged


def with_unseen_outliers(model: DerivativeModel) -> Trust:
    """The model's trust, with the suspect runs that all its data shows."""
    trust, given, prior = model.record.trust, model.data, replace(model.prior, odd=())
    sources = replace(trust, outliers=(), odd=())
    whole, sample = model.preparation._replace(trust=sources)(given), model.prepared()[1]
    earlier = given.points.new_tensor([each.point for each in trust.runs])
    points = model.method.outliers(prior, whole, sample, earlier)
    if points is None or not len(points):
        return trust if points is None else sources
    suspects = find_rows(given.points, points) >= 0
    rows = suspects[whole.given.point[whole.rows]]
    process = in_user_units(model.method.posterior(prior.frozen(), whole.select(~rows), sample))
    data, index = sources.corrected(given), whole.rows[rows]
    listed, misses = data.rows(index[:, None]), data.values.new_full((2, len(data)), torch.nan)
    errors = data.values[index] - process.in_pieces(process.mean, listed)
    variances = process.in_pieces(process.variance, listed) + process.noise(listed, stated_too=True)
    misses[:, index] = torch.stack(
        [errors, errors / (model.variance_scale * variances).sqrt() / WORST]
    )
    misses[0] /= given.ray_lengths(prior.scaling.span)
    return judged(sources, given, prior.scaling.span, suspects, *misses)

"""Suspect runs in large data, of which the members see only a sample."""

from dataclasses import replace

import torch

from ..data.dataset import find_rows
from ..data.trust import WORST, Trust
from ..inference.units import Rescaled, in_user_units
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
    data, left_out = whole.data, suspects[given.point[whole.rows]]
    latent = model.method.posterior(prior.frozen(), whole.select(~left_out), sample)
    process = Rescaled(latent) if prior.scaling.logarithmic else in_user_units(latent)  # as `data`
    rows, misses = data.rows(left_out.nonzero()), given.values.new_full((2, len(given)), torch.nan)
    errors = data.values[left_out] - process.in_pieces(process.mean, rows)
    variances = process.in_pieces(process.variance, rows) + process.noise(rows, stated_too=True)
    distances = errors / (model.variance_scale * variances).sqrt() / WORST
    misses[:, whole.rows[left_out]] = torch.stack([errors, distances])
    misses[0] /= given.ray_lengths(prior.scaling.span)
    return judged(sources, given, prior.scaling.span, suspects, *misses)

"""Gross errors in large data, of which a search sees only a sample."""

from dataclasses import replace

from ..data.dataset import find_rows
from ..data.trust import Outlier, Trust
from ..models.base import DerivativeModel


def with_unseen_outliers(model: DerivativeModel) -> Trust:
    """The model's trust, with the outliers that all its data shows, each with its whole point."""
    trust, given = model.record.trust, model.data
    whole = model.preparation._replace(trust=replace(trust, outliers=()))(given)
    suspects = given.points.new_tensor([outlier.point for outlier in trust.outliers])
    points = model.method.outliers(model.prior, whole, model.prepared()[1], suspects)
    if points is None:
        return trust
    lines = given.rows_by_point[find_rows(points, given.points)]
    outliers = (
        Outlier.of(given, rows[given.orders[rows] == order])
        for rows in (line[line >= 0] for line in lines)
        for order in given.orders[rows].unique()
    )
    return replace(trust, outliers=tuple(outliers))

"""A posterior given inequalities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..dataset import Dataset
from ..observations import Table
from ..solvers.truncation import Sites, sites_for
from .predictors import Conditioned, Predictor

PLAY = 1e-4  # of the values' spread; exact data on a bound is only matched to about that
# Sound bounds move the mean by a few standard deviations at each place where they act.
MAX_STRAIN = 30.0**2
# The exact posterior keeps well clear of a bound, while real functions often run along theirs, as
# on a plateau. With its spread narrowed to this share, errors on noisy data are lower.
FITTED_CLEARANCE = 0.3


class Bounds:
    """Tables whose two columns are the lower and the upper limit of one operator.

    Args:
        most: How many to keep, if not all.
    """

    def __init__(self, tables: Sequence[Table], most: int | None = None) -> None:
        self.data = Dataset.listed(tables)
        limits = self.data.values.view(-1, 2)
        used = (~limits.isnan()).any(-1).nonzero()
        self.index = 2 * used[:: -(-len(used) // (most or len(used)))]
        self.limits = limits[self.index[:, 0] // 2]
        self.rows = self.data.rows(self.index)

    def sites(self, predictor: Predictor, clearance: float = 1.0) -> Sites:
        """In the predictor's units, and with its standard deviations times `clearance`."""
        rows, factors = self.rows, predictor.explained(self.rows)
        covariance = clearance**2 * predictor.covariance(rows, rows, factors, factors)
        return self._sites(predictor, predictor.mean(rows), covariance)

    def log_prior_chance(self, predictor: Predictor) -> float:
        """The log probability that the bounds have without any data."""
        rows, centre = self.rows, torch.zeros_like(predictor.unit)
        level = (predictor.prior.restored(centre) - predictor.offset) / predictor.unit
        mean = level * rows.flatten(rows.value_part())
        return self._sites(predictor, mean, predictor.kernel.matrix(rows, rows)).log_chance

    def imposed(self, predictor: Predictor, clearance: float) -> Predictor:
        """`predictor` given the bounds, unless its data rules them out."""
        values, variances, strains, _ = self.sites(predictor, clearance)
        if not clearance**2 * strains.sum() < MAX_STRAIN:
            raise ValueError(self._contradiction(strains))
        result = Conditioned(predictor, self.rows, values, variances / clearance**2)
        result.updates_left = 0  # new data changes the sites
        return result

    def _sites(self, predictor: Predictor, mean: Tensor, covariance: Tensor) -> Sites:
        index, prior = self.index[:, 0], predictor.prior
        limits = self.limits - predictor.offset * self.data.value_part[index, None]
        lower, upper = (limits / predictor.unit).unbind(-1)
        size = prior.noise.size[0] / predictor.unit
        if prior.scaling.logarithmic:
            size = size * prior.scaling.y_mean.exp()
        play = PLAY * size * self.data.ray_lengths(prior.scaling.span)[index]
        lower, upper = lower.nan_to_num(-torch.inf), upper.nan_to_num(torch.inf)
        return sites_for(mean, (covariance + covariance.mT) / 2, lower, upper, play)

    def _contradiction(self, strains: Tensor) -> str:
        worst = int(strains.nan_to_num().argmax())
        point = self.data.points[self.data.point[self.index[worst, 0]]].tolist()
        lower, upper = self.limits[worst].tolist()
        limits = {"lower": lower, "upper": upper}.items()
        named = " and ".join(f"{name}={limit:g}" for name, limit in limits if limit == limit)
        return (
            f"The bounds contradict the data, most of all {named} at the point {point}. Check "
            "their sign. If the data is noisy, fit the model or state the variance."
        )

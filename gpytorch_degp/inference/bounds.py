"""A posterior given inequalities."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.tables import Table
from ..prior.prior import Prior
from ..solvers.truncation import Sites, sites_for
from .process import Conditioned, Process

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

    def sites(self, process: Process, clearance: float = 1.0) -> Sites:
        """For a process in the user's units, with its standard deviations times `clearance`."""
        covariance = clearance**2 * process.covariance(self.rows, self.rows)
        return self._sites(process.prior, process.mean(self.rows), covariance)

    def log_prior_chance(self, process: Process) -> float:
        """The log probability that the bounds have without any data."""
        rows, prior = self.rows, process.prior
        mean = prior.output.inverse(rows.X.new_zeros(())) * rows.flatten(rows.value_part())
        return self._sites(prior, mean, process.kernel.matrix(rows, rows)).log_chance

    def imposed(self, process: Process, clearance: float) -> Process:
        """`process` given the bounds, unless its data rules them out."""
        values, variances, strains, _ = self.sites(process, clearance)
        if not clearance**2 * strains.sum() < MAX_STRAIN:
            raise ValueError(self._contradiction(strains))
        result = Conditioned(process, self.rows, values, variances / clearance**2)
        return result._with(updates_left=0)  # new data changes the sites

    def _sites(self, prior: Prior, mean: Tensor, covariance: Tensor) -> Sites:
        size, (lower, upper) = prior.noise.size[0], self.limits.unbind(-1)
        if prior.scaling.logarithmic:
            size = size * prior.scaling.y_mean.exp()
        play = PLAY * size * self.data.ray_lengths(prior.scaling.span)[self.index[:, 0]]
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

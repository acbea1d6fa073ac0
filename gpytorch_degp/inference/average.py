"""Several posteriors of one function, as one."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from operator import add, mul
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.combinations import Scaled, Sum
from ..kernels.covariance import Covariance
from ..operators.rows import Rows
from ..solvers.solver import Factors
from .gaussian import Joint, Marginals
from .process import HeldOutValues, Paths, Process, Wrapper
from .written_out import PointMean


def averaged(members: Sequence[Process], weights: Sequence[float]) -> Process:
    """The first of `members` is the heaviest. The `weights` sum to 1."""
    return members[0] if len(members) == 1 else Average(members, weights)


class Average(Wrapper):
    """The moments of a mixture: μ = Σ wₖμₖ, and the covariance Σ wₖ(Cₖ + (μₖ − μ)(μₖ − μ)ᵀ)."""

    def __init__(self, members: Sequence[Process], weights: Sequence[float]) -> None:
        def mixed(covariances: list[Covariance]) -> Covariance:
            scales = (partial(members[0].prior.scaling.span.new_tensor, w) for w in weights)
            parts: list[Covariance] = list(map(Scaled, covariances, scales, strict=True))
            return reduce(Sum, parts)

        kernel = mixed([each.kernel for each in members])
        same = all(each.unexplained is each.kernel for each in members)
        super().__init__(
            members[0], kernel, kernel if same else mixed([each.unexplained for each in members])
        )
        self.members, self.weights = members, weights
        self.rounding = self._sum([each.rounding for each in members])

    def mean(self, rows: Rows) -> Tensor:
        return self._sum([each.mean(rows) for each in self.members])

    def variance(self, rows: Rows) -> Tensor:
        return self.moments(rows)[1]

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(each.moments(rows) for each in self.members), strict=True)
        return self._sum(means), self._spread(means, variances)

    def joint(self, rows: Rows) -> Joint:
        found = [each.joint(rows) for each in self.members]
        mean = self._sum([each.mean for each in found])
        gaps = [(each.mean - mean)[..., None] for each in found]
        parts = (
            each.covariance.addcmul(gap, gap.mT) for each, gap in zip(found, gaps, strict=True)
        )
        return Joint(mean, self._sum(list(parts)), self._sum([each.prior for each in found]))

    def is_quick(self, rows: Rows) -> bool:
        return all(each.is_quick(rows) for each in self.members)

    def explained(self, rows: Rows) -> Factors:
        means, found = [each.mean(rows) for each in self.members], []
        for each, weight in zip(self.members, self.weights, strict=True):
            found += [(weight * left, right) for left, right in each.explained(rows)]
        mean, pairs = self._sum(means), zip(self.weights, means, strict=True)
        gaps = torch.stack([weight**0.5 * (own - mean) for weight, own in pairs], -1)
        return [*found, (-gaps, gaps)]

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        return self._sum([each.noise(rows, stated_too) for each in self.members])

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor, noise: Tensor) -> Tensor:
        own, variance = rows.unflatten(self.in_pieces(self.stacked_moments, rows))
        return mean - own + self.marginals(rows, reach / (variance + noise).sqrt(), noise).quantiles

    def marginals(self, rows: Rows, z: Tensor, noise: Tensor) -> Marginals:
        """A quantile is that of a normal, with its reach skewed as the members' is on average."""
        found = [each.marginals(rows, z, noise) for each in self.members]
        means, variances, _ = zip(*found, strict=True)
        mean, variance = self._sum(means), self._spread(means, variances)
        reach = self._sum([each.quantiles - each.mean for each in found])
        share = self._sum([(own / variance).sqrt() for own in variances])
        return Marginals(mean, variance, mean + reach / share)

    def sample_paths(self, shape: torch.Size) -> Paths:
        """Each comes from one member, which is drawn by its weight."""
        ends = self.prior.scaling.span.new_tensor(self.weights).cumsum(0)[:-1]
        owner = (ends.new_empty(*shape, 1, 1).uniform_() > ends).sum(-1)
        paths = {k: self.members[k].sample_paths(shape) for k in owner.unique().tolist()}
        return lambda rows: reduce(
            torch.add, (each(rows).where(owner == k, 0) for k, each in paths.items())
        )

    def held_out(self) -> HeldOutValues:
        found = [each.held_out() for each in self.members]
        means = [each.mean for each in found]
        variance = self._spread(means, [each.variance for each in found])
        return found[0]._replace(mean=self._sum(means), variance=variance)

    def traceable(self) -> Process:
        return Average([each.traceable() for each in self.members], self.weights)

    def piece_rows(self, rows: Rows, features: int = 0) -> int:
        return min(each.piece_rows(rows, features) for each in self.members)

    @cached_property
    def point_mean(self) -> PointMean | None:  # type: ignore[override]
        def mean(x: NDArray) -> tuple[float, NDArray]:
            values, slopes = zip(*(each(x) for each in means), strict=True)
            return self._sum(values), self._sum(slopes)

        means: list[Callable] = [own for each in self.members if (own := each.point_mean)]
        return mean if len(means) == len(self.members) else None

    def steady_values(self, X: Tensor) -> Tensor | None:
        found = [each.steady_values(X) for each in self.members]
        if all(each is None for each in found):
            return None
        pairs = zip(self.members, found, strict=True)
        return self._sum([m.mean(Rows(X)) if own is None else own for m, own in pairs])

    def _sum(self, parts: Sequence[Any]) -> Any:
        return reduce(add, map(mul, self.weights, parts, strict=True))

    def _spread(self, means: Sequence[Tensor], variances: Sequence[Tensor]) -> Tensor:
        mean = self._sum(means)
        return self._sum(
            [v + (own - mean).square() for own, v in zip(means, variances, strict=True)]
        )

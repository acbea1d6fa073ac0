"""The posterior of f = g(z), in the user's units, from that of the kernel's function z."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.combinations import Modulated, Scaled
from ..kernels.covariance import Covariance
from ..operators.calculus import Function, chain_rule, elementwise_derivatives, operator_polynomials
from ..operators.rows import Rows, Slot
from ..operators.sums import Sums
from ..solvers.solver import Factors
from .gaussian import Joint, Marginals
from .process import HeldOutValues, Paths, Process, Wrapper
from .written_out import PointMean


def in_user_units(latent: Process) -> Process:
    """Undoes the output transform of `latent`'s prior."""
    return (Rescaled if latent.prior.output.is_linear else Unwarped)(latent)


class _Transformed(Wrapper):
    """What is the same for any g. `stretched` multiplies a covariance by g′ on both sides."""

    def __init__(self, base: Process, stretched: Callable[[Covariance], Covariance]) -> None:
        kernel = stretched(base.kernel)
        same = base.unexplained is base.kernel
        super().__init__(base, kernel, kernel if same else stretched(base.unexplained))
        self.output = base.prior.output
        self._of_values = self.output.written_out()

    @abstractmethod
    def _restored(self, latent: Paths, rows: Rows) -> Tensor:
        """`rows` applied to g∘z, where `latent` applies rows to z."""

    def mean(self, rows: Rows) -> Tensor:
        if rows.are_values:
            return self._of_values(self.base.mean_of_values(rows))[0]
        return self._restored(self.base.mean, rows)

    def moments(self, rows: Rows) -> tuple[Tensor, Tensor]:
        if not rows.are_values:
            return super().moments(rows)
        latent, variance = self.base.moments(rows)
        mean, slope = self._of_values(latent)
        return mean, slope**2 * variance

    def joint(self, rows: Rows) -> Joint:
        if not rows.are_values:
            return super().joint(rows)
        latent, covariance, prior = self.base.joint(rows)
        mean, slope = self._of_values(latent)
        products = slope**2 if self.output.is_linear else slope[..., None] * slope[..., None, :]
        return Joint(mean, products * covariance, (slope**2 * prior).detach())

    def is_quick(self, rows: Rows) -> bool:
        return self.base.is_quick(rows)

    def sample_paths(self, shape: torch.Size) -> Paths:
        return partial(self._restored, self.base.sample_paths(shape))

    def held_out(self) -> HeldOutValues:
        found = self.base.held_out()
        mean, slope = self.output.linearised(found.mean)
        return found._replace(mean=mean, variance=slope**2 * found.variance)

    def traceable(self) -> Process:
        return in_user_units(self.base.traceable())

    def steady_values(self, X: Tensor) -> Tensor | None:
        latent = self.base.steady_values(X)
        return None if latent is None else self.output.inverse(latent)

    @cached_property
    def point_mean(self) -> PointMean | None:  # type: ignore[override]
        def mean(x: NDArray) -> tuple[float, NDArray]:
            value, slopes = latent(x)
            value, stretch = self._of_values(value, np)
            return value, stretch * slopes

        latent: Any = self.base.point_mean
        return latent and mean


class Rescaled(_Transformed):
    """f = y_mean + y_std z."""

    def __init__(self, base: Process) -> None:
        self.scaling, square = base.prior.scaling, base.prior.scaling.y_variance
        super().__init__(base, lambda covariance: Scaled(covariance, lambda: square))
        self.square, self.updates_left = square, base.updates_left
        self.rounding = base.rounding * float(self.scaling.y_std)

    def variance(self, rows: Rows) -> Tensor:
        return self.square * self.base.variance(rows)

    def covariance(self, a: Rows, b: Rows) -> Tensor:
        return self.square * self.base.covariance(a, b)

    def explained(self, rows: Rows) -> Factors:
        return [(self.square * left, right) for left, right in self.base.explained(rows)]

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        return self.square * self.base.noise(rows, stated_too)

    def _restored(self, latent: Paths, rows: Rows) -> Tensor:
        level = self.scaling.y_mean * rows.flatten(rows.value_part())
        return self.scaling.y_std * latent(rows) + level


class Unwarped(_Transformed):
    """f = g(μ) + g′(μ)(z − μ), where z has the mean μ. That keeps it normal."""

    def __init__(self, base: Process) -> None:
        super().__init__(base, partial(Modulated, linearised=partial(_linearised, base)))

    def variance(self, rows: Rows) -> Tensor:
        return self.moments(rows)[1] if rows.are_values else super().variance(rows)

    def explained(self, rows: Rows) -> Factors:
        terms = [
            [
                [rows.collect(part.flatten(weight)[..., None] * side) for side in pair]
                for pair in self.base.explained(part)
            ]
            for part, weight in _linearised(self.base, rows.terms)
        ]
        pairs = (zip(*same, strict=True) for same in zip(*terms, strict=True))
        return [(reduce(torch.add, lefts), reduce(torch.add, rights)) for lefts, rights in pairs]

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        slope = self.output.linearised(self.base.mean(Rows(rows.X)))[1]
        return self.base.noise(rows, stated_too) * rows.flatten(slope[..., None]) ** 2

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor, noise: Tensor) -> Tensor:
        """Values follow g, which keeps them in its range; derivatives are normal."""
        centre = self.base.in_pieces(self.base.mean_of_values, Rows(rows.X))[..., None]
        is_value = (rows.value_part() == 1) & (~rows.summed if isinstance(rows, Sums) else True)
        values = self._reached(centre, torch.where(is_value, reach, 0), noise)
        return torch.where(is_value, values, mean + reach)

    def marginals(self, rows: Rows, z: Tensor, noise: Tensor) -> Marginals:
        if not rows.are_values:
            return super().marginals(rows, z, noise)
        centre, variance = rows.unflatten(self.base.in_pieces(self.base.stacked_moments, rows))
        mean, slope = self._of_values(centre)
        variance = slope**2 * variance + noise
        return Marginals(mean, variance, self._reached(centre, z * variance.sqrt(), noise))

    def _reached(self, centre: Tensor, reach: Tensor, noise: Tensor) -> Tensor:
        """g, as far from `centre` as its tangent must go to rise by `reach`."""
        slope, lift = self.output.linearised(centre)[1], torch.as_tensor(self.output.lift)
        output = self.output._replace(lift=(lift - noise / slope**2).clamp_min(0))
        return output.inverse(centre + reach / slope)

    def _restored(self, latent: Paths, rows: Rows) -> Tensor:
        table = _composition(self.output.inverse, latent, rows.terms, 0)(rows.terms)
        return rows.totals(rows.terms.flatten(table))


def _linearised(latent: Process, rows: Rows) -> list[tuple[Rows, Tensor]]:
    """`rows` on g′(μ)z, as weighted rows on z, by the product rule."""
    applied = _composition(latent.prior.output.inverse, latent.mean, rows, 1)
    return [(on_z, count * applied(on_slope)) for count, on_z, on_slope in rows.leibniz()]


def _composition(
    outer: Function, inner: Callable[[Rows], Tensor], rows: Rows, order: int
) -> Callable[[Rows], Tensor]:
    """Applies any of the slots of `rows` to g∘z, where g is the derivative of `outer` of `order`.

    `inner` applies rows to z. The results, `(..., n, k or 1)`, share the derivatives of both.
    """

    @cache
    def along(*rays: Tensor) -> Tensor:
        part = replace(rows, slots=tuple(map(Slot, rays))) if rays else Rows(rows.X)
        return part.unflatten(inner(part))[..., None]

    centre = along()[..., 0]
    terms = elementwise_derivatives(outer, centre, order + len(rows.slots))

    def applied(some: Rows) -> Tensor:
        parts = chain_rule(some, centre, lambda rays: along(*rays))
        pairs = (zip(operator_polynomials(part), terms[order:], strict=False) for part in parts)
        return reduce(torch.add, (c[..., 0] * term for c, term in chain(*pairs)))

    return applied

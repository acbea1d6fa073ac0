"""The posterior of f = g(z) from that of z: normal, as g is linearised about z's mean."""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from ..calculus import chain_rule, elementwise_derivatives, operator_polynomials
from ..kernels.covariance import Covariance, Pairing
from ..rows import Rows, Slot
from ..solvers.solver import Factors
from ..sums import Sums
from .predictors import Predictor


class Unwarped(Predictor):
    """In the user's units, f = g(μ) + g′(μ)(z − μ), where z has the mean μ under `latent`."""

    def __init__(self, latent: Predictor) -> None:
        super().__init__(latent.prior, latent.solver)
        self._latent, self.kernel = latent, _Modulated(latent.kernel, self)
        self.unexplained = self.kernel
        if latent.unexplained is not latent.kernel:
            self.unexplained = _Modulated(latent.unexplained, self)
        self.offset, self.unit = torch.zeros_like(self.offset), torch.ones_like(self.unit)

    @property
    def latent(self) -> Predictor:
        return self._latent

    def mean(self, rows: Rows) -> Tensor:
        return rows.totals(rows.terms.flatten(self.applied(rows.terms, 0)))

    def explained(self, rows: Rows) -> Factors:
        terms = [
            [
                [rows.collect(part.flatten(weight)[..., None] * side) for side in pair]
                for pair in self.latent.explained(part)
            ]
            for part, weight in self.linearised(rows.terms)
        ]
        pairs = (zip(*same, strict=True) for same in zip(*terms, strict=True))
        return [(reduce(torch.add, lefts), reduce(torch.add, rights)) for lefts, rights in pairs]

    def noise(self, rows: Rows, stated_too: bool) -> Tensor:
        slope = rows.flatten(self.applied(Rows(rows.X), 1))
        return self.latent.noise(rows, stated_too) * slope**2

    def quantile(self, rows: Rows, mean: Tensor, reach: Tensor) -> Tensor:
        """Values follow g, which keeps them in its range; derivatives are normal."""
        centre = self._latent_table(Rows(rows.X), [])[..., 0]
        slope = elementwise_derivatives(self.prior.restored, centre, 1)[1]
        is_value = (rows.value_part() == 1) & (~rows.summed if isinstance(rows, Sums) else True)
        steps = torch.where(is_value, reach, 0) / slope
        return torch.where(is_value, self.prior.restored(centre + steps), mean + reach)

    def linearised(self, rows: Rows) -> list[tuple[Rows, Tensor]]:
        """`rows` on g′(μ)z, as rows on z with weights `(..., n, k)`, by the product rule."""
        return [(on_z, self.applied(on_slope, 1)) for on_z, on_slope in rows.leibniz()]

    def applied(self, rows: Rows, order: int) -> Tensor:
        """`rows` applied to g's derivative of `order` at μ, `(..., n, k)` or `(..., n, 1)`."""
        centre = self._latent_table(Rows(rows.X), [])[..., 0]
        terms = elementwise_derivatives(self.prior.restored, centre, order + len(rows.slots))
        return reduce(
            torch.add,
            (
                coefficient[..., 0] * term
                for part in chain_rule(rows, centre, lambda rays: self._latent_table(rows, rays))
                for coefficient, term in zip(
                    operator_polynomials(part), terms[order:], strict=False
                )
            ),
        )

    def _latent_table(self, rows: Rows, rays: list[Tensor]) -> Tensor:
        """μ's derivative along `rays`, `(..., n, k, 1)`."""
        part = replace(rows, slots=tuple(map(Slot, rays)))
        return part.unflatten(self.latent.mean(part))[..., None]


@dataclass
class _Modulated(Covariance):
    """g′(μ(x)) k(x, x′) g′(μ(x′))."""

    inner: Covariance
    predictor: Unwarped

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        lefts = self.predictor.linearised(a)
        rights = lefts if b is a else self.predictor.linearised(b)
        terms = (
            pairing.left(one) * pairing.right(other) * self.inner.block(u, v, pairing, factor)
            for u, one in lefts
            for v, other in rights
        )
        return reduce(torch.add, terms)

    def check(self, order: int, probe: Rows | None) -> None:
        self.inner.check(order, probe)

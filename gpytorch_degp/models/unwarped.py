"""The posterior of f = g(z) from that of z: normal, as g is linearised about z's mean."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import chain, starmap

import torch
from torch import Tensor

from ..calculus import Function, chain_rule, elementwise_derivatives, operator_polynomials
from ..kernels.covariance import Covariance, Pairing
from ..rows import Rows, Slot
from ..solvers.solver import Factors
from ..sums import Part, Sums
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
        centre = self.latent.in_pieces(self.latent.mean, Rows(rows.X))[..., None]
        slope = elementwise_derivatives(self.prior.restored, centre, 1)[1]
        is_value = (rows.value_part() == 1) & (~rows.summed if isinstance(rows, Sums) else True)
        steps = torch.where(is_value, reach, 0) / slope
        return torch.where(is_value, self.prior.restored(centre + steps), mean + reach)

    def linearised(self, rows: Rows) -> list[tuple[Rows, Tensor]]:
        """`rows` on g′(μ)z, as rows on z with weights `(..., n, k)`, by the product rule."""
        applied = self._composed(rows, 1)
        return [(on_z, count * applied(on_slope)) for count, on_z, on_slope in rows.leibniz()]

    def applied(self, rows: Rows, order: int) -> Tensor:
        """`rows` applied to g's derivative of `order` at μ, `(..., n, k)` or `(..., n, 1)`."""
        return self._composed(rows, order)(rows)

    def _composed(self, rows: Rows, order: int) -> Callable[[Rows], Tensor]:
        return composition(self.prior.restored, self.latent.mean, rows, order)


def composition(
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


@dataclass
class _Modulated(Covariance):
    """g′(μ(x)) k(x, x′) g′(μ(x′))."""

    inner: Covariance
    predictor: Unwarped

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        lefts = list(starmap(Part, self.predictor.linearised(a)))
        rights = lefts if b is a else list(starmap(Part, self.predictor.linearised(b)))
        return self.inner.summed(lefts, rights, pairing, factor)

    def check(self, order: int, probe: Rows | None) -> None:
        self.inner.check(order, probe)

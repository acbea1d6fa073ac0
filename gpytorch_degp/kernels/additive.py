"""A sum of kernels in single inputs, as one covariance."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..operators.calculus import operator_polynomials
from ..operators.rows import Rows
from .covariance import Covariance, Pairing


@dataclass
class Additive(Covariance):
    """k = Σᵢ Σⱼ wᵢⱼ exp(−(xᵢ − x′ᵢ)²/2ℓᵢⱼ²), over inputs i and scales j.

    On a function of xᵢ alone, an operator is a polynomial in ∂ᵢ. So a block is one matrix product
    of those polynomials with the derivatives of the one-input kernels, at any order.
    """

    terms: Callable[[], tuple[Tensor, Tensor]]  # w and ℓ, each (*batch, scales, d)

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        if pairing is Pairing.ALL:
            gaps = a.X[..., :, None, :] - b.X[..., None, :, :]
        else:
            gaps = (a.X - b.X)[..., None, :]
        slopes = self._derivatives(gaps, len(a.slots) + len(b.slots))
        if isinstance(factor, Tensor):
            slopes = [factor[..., 0, :, :] * slope for slope in slopes]
        elif factor != 1:
            slopes = [factor * slope for slope in slopes]
        left = torch.cat(torch.broadcast_tensors(*operator_polynomials(a)), -1)  # (n, k, Pd)
        right = [(-1) ** q * c for q, c in enumerate(operator_polynomials(b))]  # each (m, l, d)
        right = [
            c[..., None, :, :, :] if pairing is Pairing.ALL else c[..., None, :, :] for c in right
        ]
        tables = torch.stack(slopes, -2)[..., None, :, :]  # (n, m, 1, P + Q − 1, d)
        orders = len(a.slots) + 1
        applied = tables[..., :orders, :] * right[0][..., None, :]
        for q, coefficient in enumerate(right[1:], start=1):
            applied = torch.addcmul(
                applied, tables[..., q : q + orders, :], coefficient[..., None, :]
            )
        applied = applied.flatten(-2)  # (n, m, l, Pd)
        if pairing is Pairing.DIAGONAL:
            return pairing.left((left * applied[..., 0, :, :]).sum(-1))
        return (left @ applied.flatten(-3, -2).mT).unflatten(-1, applied.shape[-3:-1])

    def _derivatives(self, gaps: Tensor, order: int) -> list[Tensor]:
        """Of each input's kernel, `(..., n, m, d)`."""
        weights, lengthscales = (part[..., None, None, :, :] for part in self.terms())
        found = gaussian_derivatives(gaps[..., None, :], weights, lengthscales, order)
        return [derivative.sum(-2) for derivative in found]


def gaussian_derivatives(gaps: Tensor, weight: Tensor, length: Tensor, order: int) -> list[Tensor]:
    """Of weight × exp(−gaps²/2 length²), up to `order`, by Hermite's recurrence."""
    rates = -(length**-2)
    pull = rates * gaps
    found = [weight * (pull * gaps / 2).exp()]
    for p in range(order):
        found.append(pull * found[p] + p * rates * found[p - 1] if p else pull * found[0])
    return found

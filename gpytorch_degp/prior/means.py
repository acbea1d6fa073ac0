"""Prior means of operators."""

from collections.abc import Iterable
from itertools import combinations_with_replacement
from numbers import Integral

import torch
from botorch.models.model import Model
from gpytorch.means import ConstantMean, Mean, ZeroMean
from torch import Tensor

from ..kernels.networks import pointwise
from ..operators import Operator
from ..operators.algebra import as_operators
from ..operators.calculus import Function, applied_flat, on_flat_points
from ..operators.rows import Rows
from ..operators.sums import sums_for


class Trend(Mean):
    """A polynomial mean h(x)ᵀβ with a flat prior on β: universal kriging.

    `DerivativeGP` and `MultiSubmodel` estimate β = (HᵀK⁻¹H)⁻¹HᵀK⁻¹y from values and derivatives
    together, and add its uncertainty to the variance.

    Args:
        degree: The total degree: 0 is a constant, 1 linear, 2 quadratic with cross terms.
    """

    def __init__(self, degree: int) -> None:
        super().__init__()
        if not isinstance(degree, Integral) or degree < 0:
            raise ValueError(f"degree is {degree!r}; expected an integer ≥ 0.")
        self.degree: int = int(degree)

    def basis(self, X: Tensor) -> Tensor:
        """The monomials h, `(..., n, p)`, by rising degree: 1, x₀, x₁, …, x₀², x₀x₁, …"""
        padded = torch.cat([X.new_ones(*X.shape[:-1], 1), X], -1)
        powers = list(combinations_with_replacement(range(padded.shape[-1]), self.degree))
        basis = padded[..., :1]
        for factors in zip(*powers, strict=True):
            basis = basis * padded[..., list(factors)]
        return basis

    def forward(self, x: Tensor) -> Tensor:
        raise ValueError(
            "Trend is estimated with the data: use it as a DerivativeGP's mean_module."
        )


def is_constant(mean: torch.nn.Module) -> bool:
    return type(mean).forward in (ConstantMean.forward, ZeroMean.forward)


def mean_of(mean: torch.nn.Module, rows: Rows) -> Tensor:
    """`rows` applied to a mean function, `(..., rows.size)`."""
    if is_constant(mean):
        return rows.flatten(mean(rows.X)[..., None] * rows.value_part())
    table = applied_flat(_as_function(mean), rows)
    if table.shape[-1] != 1:
        raise ValueError(f"The mean gives {table.shape[-1]} numbers per point; expected one.")
    return table[..., 0]


def _as_function(mean: torch.nn.Module) -> Function:
    """`(..., P, d)` → `(..., P, 1)`."""
    if isinstance(mean, Model):
        return on_flat_points(lambda X: mean.posterior(X).mean)  # type: ignore[attr-defined]
    return (lambda X: mean(X)[..., None]) if isinstance(mean, Mean) else pointwise(mean)


class DerivativeMean(Mean):
    """Lₐm(xᵢ) for k operators L, `(..., n, d)` → `(..., n, k)`, for use in your own `ExactGP`.

    Args:
        mean: m: a GPyTorch mean, or any smooth module from `(P, d)` to `(P,)` or `(P, 1)`.
        operators: The k operators.
    """

    def __init__(self, mean: torch.nn.Module, operators: Iterable[Operator]) -> None:
        super().__init__()
        self.base_mean = mean
        self.operators = as_operators(operators)

    def forward(self, x: Tensor) -> Tensor:
        rows = sums_for(x, self.operators)
        return rows.unflatten(mean_of(self.base_mean, rows))

"""A quadratic in each input, in the mean."""

from functools import reduce

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ...operators.calculus import operator_polynomials
from ...operators.rows import Rows
from ..scaling import Scaling
from .term import KernelTerm, Naming


class Bowl(KernelTerm):
    """m = Σᵢ aᵢxᵢ + bᵢxᵢ²/2, with a and b in `coefficients`, `(2, d)`."""

    coefficients: Tensor

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("coefficients", unit.new_zeros(2, len(unit)))

    def mean(self, rows: Rows, scaling: Scaling) -> Tensor:
        scaled, (slope, curvature) = scaling(rows.terms), self.coefficients
        x = scaled.X
        derivatives = [x * (slope + curvature * x / 2), slope + curvature * x, curvature]
        pairs = zip(operator_polynomials(scaled), derivatives, strict=False)
        table = reduce(torch.add, (torch.einsum("...kd,...d->...k", c, term) for c, term in pairs))
        return rows.totals(scaled.flatten(table))

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        return "a quadratic trend in each input"

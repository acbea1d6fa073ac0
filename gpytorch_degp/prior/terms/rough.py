"""A short scale beside the long one."""

import math
from typing import ClassVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from .term import KernelTerm, MainKernel, Naming


class ShortScale(KernelTerm):
    """φ(s) ∝ exp(−s/2) + c exp(−s/2ρ²). Unlike a Matérn kernel, it has every derivative."""

    LIMITS: ClassVar = {
        "log_slope": (-15.0, 15.0),
        "log_ratio": (
            math.log(0.03),
            math.log(0.7),
        ),  # from noise in all but name to the long scale
    }

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        # c is set through the short scale's slope, c/ρ², which the data pins down whatever ρ is.
        self.log_slope = Parameter(unit.new_zeros(1))
        self.log_ratio = Parameter(unit.new_full((1,), -1))

    def scales(self) -> tuple[Tensor, Tensor]:
        """The weights (1, c), scaled to sum to 1, and the lengthscales (1, ρ), each `(..., 2)`."""
        log_weight = 2 * (self.log_slope + self.log_ratio)
        weights, ratios = (torch.nn.functional.pad(x, (1, 0)) for x in (log_weight, self.log_ratio))
        return weights.softmax(-1), ratios.exp()

    def reshaped(self, main: MainKernel, size: int) -> MainKernel:
        return main._replace(scales=self.scales)

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        return f"rough, with detail on {float(self.log_ratio.exp()):.2g} of the lengthscales"

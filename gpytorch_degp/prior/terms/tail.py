"""Lengthscales that are spread about the learned ones."""

from typing import ClassVar

from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from .term import KernelTerm, MainKernel, Naming

TYPICAL, SPREAD = 2.0, 3.0  # of log α


class Tail(KernelTerm):
    """φ(s) = (1 + s/2α)^−α, the rational quadratic, which becomes the RBF as α grows."""

    LIMITS: ClassVar = {"log_alpha": (-2.0, 7.0)}

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.log_alpha = Parameter(unit.new_full((1,), 1.5))

    def reshaped(self, main: MainKernel, size: int) -> MainKernel:
        return main._replace(tail=lambda: self.log_alpha.exp())

    def penalties(self) -> list[Tensor]:
        return [((self.log_alpha[..., 0] - TYPICAL) / SPREAD) ** 2 / 2]

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        return "a range of scales"

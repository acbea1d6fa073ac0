"""Finer detail in each input, with interactions of every order."""

from typing import ClassVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from ...kernels.covariance import Covariance
from ...kernels.interactions import Interactions
from ..features import Feature
from ..hyperpriors import pooled_penalty
from .term import NOT_RADIAL, NOTABLE, KernelTerm, MainKernel, Naming

TYPICAL_LOGIT, LOGIT_SPREADS = -4.0, (2.0, 5.0)
TYPICAL_LOG_LENGTH, LENGTH_SPREADS = -1.0, (0.5, 1.0)


class InputFactors(KernelTerm):
    """k → k Πᵢ (1 − aᵢ + aᵢ exp(−Δwᵢ²/2λᵢ²)), for warped inputs w."""

    CONFLICTS: ClassVar = NOT_RADIAL | {
        Feature.CURVATURE: "its covariances are too dear to train on"
    }
    LIMITS: ClassVar = {"logit": (-20.0, 6.0), "log_lengthscale": (-4.0, 2.0)}
    unit: Tensor

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("unit", unit.clone())
        self.logit = Parameter(torch.full_like(unit, -3))
        self.log_lengthscale = Parameter(torch.full_like(unit, TYPICAL_LOG_LENGTH))

    def factors(self) -> tuple[Tensor, Tensor]:
        """a and λ, each `(..., d)`."""
        return self.logit.sigmoid(), self.log_lengthscale.exp() * self.unit

    def joined(self, covariance: Covariance, main: MainKernel) -> Covariance:
        return Interactions(
            main.profile, main.coordinates or main.in_lengthscales, self.factors, main.warp
        )

    def penalties(self) -> list[Tensor]:
        lengths = pooled_penalty(self.log_lengthscale - TYPICAL_LOG_LENGTH, *LENGTH_SPREADS)
        return [lengths, pooled_penalty(self.logit - TYPICAL_LOGIT, *LOGIT_SPREADS)]

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        shares, lengths = self.factors()
        own = shares / lengths**2
        return f"finer detail in {naming(own / (own + rbf.lengthscale[0] ** -2), NOTABLE)}"

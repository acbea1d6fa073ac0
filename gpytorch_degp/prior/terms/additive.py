"""Terms in single inputs, beside the full interaction."""

import math
from functools import partial
from typing import ClassVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from ...kernels.additive import Additive
from ...kernels.combinations import Scaled, Sum
from ...kernels.covariance import Covariance
from ...kernels.translate import warped
from ..hyperpriors import MEAN_LENGTHSCALE_SPREAD, SINGLE_SPREAD, pooled_penalty
from .term import NOT_RADIAL, NOTABLE, KernelTerm, MainKernel, Naming

SHARE_SPREADS = 4.0, 10.0  # of log variances: an exactly additive f needs a share of e⁻³⁰


class SingleInputs(KernelTerm):
    """k → a₀k + Σᵢ aᵢ φ(Δwᵢ²/λᵢ²), for warped inputs w. The shares a sum to 1."""

    CONFLICTS = NOT_RADIAL
    LIMITS: ClassVar = {
        "logit": (-30.0, 30.0),  # until the nugget hides one of the two parts
        "log_lengthscale": (math.log(1e-3), math.log(1e3)),
    }
    unit: Tensor

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("unit", unit.clone())
        self.logit = Parameter(torch.zeros_like(unit))
        self.log_lengthscale = Parameter(torch.zeros_like(unit))

    def shares(self) -> Tensor:
        """a, `(..., 1 + d)`."""
        return torch.nn.functional.pad(self.logit, (1, 0)).softmax(-1)

    def singles(self, main: MainKernel) -> tuple[Tensor, Tensor]:
        """The weights and lengthscales of each input's Gaussians, `(..., scales, d)`."""
        weights = self.shares()[..., None, 1:]
        lengthscales = (self.log_lengthscale.exp() * self.unit)[..., None, :]
        if main.scales is None:
            return weights, lengthscales
        shares, ratios = main.scales()
        return weights * shares[..., None], lengthscales * ratios[..., None]

    def joined(self, covariance: Covariance, main: MainKernel) -> Covariance:
        singles = warped(Additive(partial(self.singles, main)), main.warp)
        return Sum(Scaled(covariance, lambda: self.shares()[..., 0]), singles)

    def penalties(self) -> list[Tensor]:
        lengths = pooled_penalty(self.log_lengthscale, SINGLE_SPREAD, MEAN_LENGTHSCALE_SPREAD)
        return [lengths, pooled_penalty(self.logit, *SHARE_SPREADS)]

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        shares, full = self.shares(), rbf.lengthscale[0] / self.unit
        own = shares[1:] * (-2 * self.log_lengthscale).exp()
        return f"additive in {naming(own / (own + shares[0] / full**2), NOTABLE)}"

"""GPyTorch kernels to subclass or compose, whose derivatives come from autograd."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from ..operators.calculus import Function, on_flat_points
from .matern import matern_profile
from .radial import squared_distances


class RadialKernel(Kernel):
    """k(x, x′) = profile(s), where s = Σᵢ (xᵢ − x′ᵢ)²/ℓᵢ². Takes `Kernel`'s arguments.

    Subclass it with a `profile` that is smooth in s at 0. One that takes √s has no derivatives
    there and is refused for derivative data: see `HalfIntegerMaternKernel`.
    """

    has_lengthscale = True

    def profile(self, s: Tensor) -> Tensor:
        """The kernel at each squared scaled distance in `s`, `(..., P)`."""
        raise NotImplementedError(f"{type(self).__name__} must define profile(self, s).")

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        centre = x2.detach().mean(-2, keepdim=True)
        z1, z2 = (x1 - centre) / self.lengthscale, (x2 - centre) / self.lengthscale
        if diag:
            return self.profile((z1 - z2).square().sum(-1))
        s = squared_distances(z1, z2)
        return self.profile(s.flatten(-2)).unflatten(-1, s.shape[-2:])


class HalfIntegerMaternKernel(RadialKernel):
    """k = 2¹⁻ᵛ/Γ(ν) rᵛ K_ν(r), where r = √(2νs). It has derivatives of order below ν.

    Args:
        nu: 0.5, 1.5, 2.5, 3.5, … Third derivatives need 3.5.
        kwargs: As for `gpytorch.kernels.Kernel`.
    """

    def __init__(self, nu: float = 2.5, **kwargs: Any) -> None:
        if nu < 0 or nu % 1 != 0.5:
            raise ValueError(f"nu is {nu}; expected a half-integer: 0.5, 1.5, 2.5, 3.5, …")
        super().__init__(**kwargs)
        self.nu = nu

    def profile(self, s: Tensor) -> Tensor:
        return matern_profile(s, self.nu)


class SmoothKernel(Kernel):
    """Any smooth k(x, x′). Subclass it with `formula`. Takes `Kernel`'s arguments.

    Set `has_lengthscale = True` in the subclass to get `self.lengthscale`.
    """

    def formula(self, x1: Tensor, x2: Tensor) -> Tensor:
        """k for points `(..., d)` that broadcast against each other; the result is `(...)`."""
        raise NotImplementedError(f"{type(self).__name__} must define formula(self, x1, x2).")

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if diag:
            return self.formula(x1, x2)
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], self.batch_shape)
        first = x1.expand(*batch, -1, -1).movedim(-2, 0)[..., None, :]
        return self.formula(first, x2).movedim(0, -2)


class WarpedKernel(Kernel):
    """k(x, x′) = kernel(g(x), g(x′)), with the chain rule through g at every order.

    Args:
        kernel: A kernel on the features.
        feature_map: g: a smooth torch function or module from `(P, d)` to `(P, F)` that treats
            each row on its own. A module's parameters are trained with the kernel's.
        kwargs: As for `gpytorch.kernels.Kernel`.
    """

    def __init__(self, kernel: Kernel, feature_map: Function, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = kernel
        self.feature_map = feature_map

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        features = on_flat_points(self.feature_map)
        return self.base_kernel(features(x1), features(x2), diag=diag, **params)

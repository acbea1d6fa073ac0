"""GPyTorch kernels to subclass or compose, whose derivatives come from autograd."""

import math
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor

from ..operators.calculus import Function
from .matern import matern_profile, matern_scales
from .networks import pointwise
from .radial import Mixture, squared_distances

MOST_NU = 50  # past this, a Matérn kernel is an RBF in all but name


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
        if params.get("last_dim_is_batch"):
            z1, z2 = z1.mT[..., None], z2.mT[..., None]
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


class GeneralMaternKernel(RadialKernel):
    """k = 2¹⁻ᵛ/Γ(ν) rᵛ K_ν(r) for any ν, where r = √(2νs). It has derivatives of order below ν.

    It is a sum of 128 Gaussians, and so dearer than `HalfIntegerMaternKernel`. The variance of a
    derivative of order p falls short by a share of about 1e-20 to the power ν − p.

    Args:
        nu: The smoothness, which is positive.
        learn_nu: Whether `nu` is only the start. It then stays under 50, and above the whole number
            below its start, so that no derivative is lost.
        kwargs: As for `gpytorch.kernels.Kernel`.
    """

    def __init__(self, nu: float = 2.5, learn_nu: bool = False, **kwargs: Any) -> None:
        if not 0 < nu < (MOST_NU if learn_nu else math.inf):
            raise ValueError(
                f"nu is {nu}; expected a positive number, under {MOST_NU} to learn it."
            )
        super().__init__(**kwargs)
        self.first_nu, self.learn_nu = float(nu), learn_nu
        if learn_nu:
            raw = torch.zeros(*self.batch_shape, 1, dtype=torch.float64)
            self.register_parameter("raw_nu", torch.nn.Parameter(raw))
            least = (math.ceil(nu) - 1 + min(nu, math.ceil(nu) - 0.8)) / 2
            limits = Interval(least, MOST_NU, initial_value=nu).double()
            self.register_constraint("raw_nu", limits)

    @property
    def nu(self) -> Tensor:
        """`(*batch, 1)`."""
        if self.learn_nu:
            return self.raw_nu_constraint.transform(self.raw_nu)
        return self.raw_lengthscale.new_full((1,), self.first_nu)

    @property
    def mixture(self) -> Mixture:
        return Mixture(lambda: matern_scales(self.nu), None)

    def profile(self, s: Tensor) -> Tensor:
        return self.mixture(s)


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
            each row on its own. A module's parameters are trained with the kernel's. It is
            always run in eval mode, so Dropout is off, and it keeps its own dtype.
        kwargs: As for `gpytorch.kernels.Kernel`.
    """

    def __init__(self, kernel: Kernel, feature_map: Function, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.base_kernel = kernel
        self.feature_map = feature_map

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any
    ) -> Tensor | LinearOperator:
        features = pointwise(self.feature_map)
        return self.base_kernel(features(x1), features(x2), diag=diag, **params)

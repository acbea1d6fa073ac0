"""From a GPyTorch kernel to its `Covariance`. Parameters are read at each use."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import torch
from gpytorch import kernels as stock
from torch import Tensor

from ..operators.calculus import Function, through_elementwise, through_map
from ..operators.rows import Rows
from .combinations import Mapped, Product, Scaled, Sum
from .covariance import Covariance
from .custom import (
    GeneralMaternKernel,
    HalfIntegerMaternKernel,
    RadialKernel,
    SmoothKernel,
    WarpedKernel,
)
from .formulas import Formula, GeneralMatern, Matern, Profile, ValuesOnly
from .matern import matern_profile
from .networks import Features, check_pointwise, pointwise
from .radial import Radial, rbf_profile
from .symmetric import Symmetric, SymmetricKernel
from .warps import InputWarp


def covariance_of(kernel: stock.Kernel) -> Covariance:
    """The derivative covariances of `kernel`, on the inputs that it would be called with."""
    if not isinstance(kernel, stock.Kernel):
        raise ValueError(f"Got a {type(kernel).__name__} as a kernel; expected a GPyTorch Kernel.")
    if kernel.active_dims is None:
        return _of_forward(kernel)
    return Mapped(_of_forward(kernel), partial(_select, kernel.active_dims))


def warped(inner: Covariance, feature_map: Function | None) -> Covariance:
    """`inner` on the output of any `feature_map`."""
    if feature_map is None:
        return inner
    if isinstance(feature_map, InputWarp):
        return Mapped(inner, partial(through_elementwise, feature_map.derivatives), per_input=True)
    if isinstance(feature_map, Features):
        return Mapped(inner, feature_map.push)
    return Featured(inner, partial(through_map, pointwise(feature_map)), network=feature_map)


@dataclass(kw_only=True)
class Featured(Mapped):
    """Through a map of the user's."""

    network: Function

    def check(self, order: int, probe: Rows | None) -> None:
        if probe is not None:
            check_pointwise(self.network, probe.X)
        super().check(order, probe)


def _of_forward(kernel: stock.Kernel) -> Covariance:
    name = type(kernel).__name__
    if type(kernel).__call__ is not stock.Kernel.__call__:
        raise ValueError(
            f"{name} overrides __call__, which derivative covariances never pass through. "
            "Write it as a RadialKernel, a SmoothKernel or a WarpedKernel."
        )
    if type(kernel).covar_dist is not stock.Kernel.covar_dist:
        return ValuesOnly(kernel)
    # Matching on `forward` accepts subclasses, except those that change the formula.
    match type(kernel).forward:
        case stock.RBFKernel.forward:
            return Radial(name, rbf_profile, kernel)
        case stock.RQKernel.forward:
            return RationalQuadratic(name, partial(_rq_profile, kernel), kernel)
        case stock.MaternKernel.forward:
            return Matern(name, partial(matern_profile, nu=kernel.nu), kernel, kernel.nu)
        case RadialKernel.forward if type(kernel).profile is HalfIntegerMaternKernel.profile:
            return Matern(name, kernel.profile, kernel, kernel.nu)
        case RadialKernel.forward if type(kernel).profile is GeneralMaternKernel.profile:
            return GeneralMatern(name, kernel.mixture, kernel, kernel.first_nu)
        case RadialKernel.forward:
            return Profile(name, kernel.profile, kernel)
        case stock.ScaleKernel.forward:
            return Scaled(_of_forward(kernel.base_kernel), lambda: kernel.outputscale)
        case stock.AdditiveKernel.forward:
            return reduce(Sum, map(covariance_of, kernel.kernels))
        case stock.ProductKernel.forward:
            return reduce(Product, map(covariance_of, kernel.kernels))
        case stock.PeriodicKernel.forward:
            return Mapped(Radial(name, rbf_profile, None), Circles(kernel))
        case stock.LinearKernel.forward:
            return Formula(kernel, lambda x1, x2: (x1 * kernel.variance * x2).sum(-1))
        case stock.PolynomialKernel.forward:
            return Formula(kernel, partial(_polynomial, kernel))
        case stock.ConstantKernel.forward:
            return Formula(kernel, partial(_constant, kernel))
        case SmoothKernel.forward:
            return Formula(kernel, kernel.formula)
        case SymmetricKernel.forward:
            return Symmetric(covariance_of(kernel.base_kernel), kernel)
        case WarpedKernel.forward:
            return warped(covariance_of(kernel.base_kernel), kernel.feature_map)
    return ValuesOnly(kernel)


class RationalQuadratic(Radial):
    """(1 + s/2α)^−α."""

    def alpha(self) -> Tensor:
        return self.kernel.alpha  # type: ignore[union-attr,return-value]


@dataclass
class Circles:
    """Wraps each input round a circle, on which the periodic kernel is an RBF."""

    kernel: stock.PeriodicKernel

    def __call__(self, rows: Rows) -> list[Rows]:
        return through_map(self._coordinates, rows)

    def _coordinates(self, X: Tensor) -> Tensor:
        angle, radius = 2 * math.pi * X / self.kernel.period_length, self.kernel.lengthscale**-0.5
        return torch.cat([radius * angle.cos(), radius * angle.sin()], -1)


def _rq_profile(kernel: stock.RQKernel, s: Tensor) -> Tensor:
    return torch.exp(-kernel.alpha * torch.log1p(s / (2 * kernel.alpha)))


def _polynomial(kernel: stock.PolynomialKernel, x1: Tensor, x2: Tensor) -> Tensor:
    return ((x1 * x2).sum(-1) + kernel.offset) ** kernel.power


def _constant(kernel: stock.ConstantKernel, x1: Tensor, x2: Tensor) -> Tensor:
    return kernel.constant.reshape(*kernel.batch_shape, 1) + 0 * (x1 + x2)[..., 0]


def _select(dims: Tensor, rows: Rows) -> list[Rows]:
    return [rows.on_columns(dims.reshape(-1))]

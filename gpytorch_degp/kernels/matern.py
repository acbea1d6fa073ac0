"""The Matérn profile, with derivatives that are exact at and near zero distance."""

import math
from typing import Any

import torch
from torch import Tensor

COINCIDENT = 1e-28  # squared distances below this are rounding error
NODES = 128
LEAST_LOG = -46.0  # of a squared lengthscale; shorter ones would magnify the rounding of distances


def matern_profile(s: Tensor, nu: float) -> Tensor:
    """The Matérn correlation at squared distance `s`, for half-integer `nu`."""
    degree = int(nu)
    return _Bessel.apply(2 * nu * s, degree) / _coefficients(degree)[0]


def matern_scales(nu: Tensor) -> tuple[Tensor, Tensor]:
    """Weights and lengthscales, `(..., NODES)`, of Gaussians that sum to a Matérn of `nu`.

    It is the mean of exp(−s/2g) over g ~ Gamma(ν, ν). The nodes in log g thin out along its long
    tail. However few they were, the sum would be a valid kernel with all its derivatives.
    """
    width, steps = 3 / nu.sqrt(), torch.linspace(0, 1, NODES, dtype=nu.dtype, device=nu.device)
    t = torch.lerp(
        (LEAST_LOG / width).asinh(), (1 + 12 / nu.sqrt()).log().div(width / 2).asinh(), steps
    )
    logs = width * t.sinh()
    return (nu * (logs - logs.exp()) + t.cosh().log()).softmax(-1), (logs / 2).exp()


def _coefficients(degree: int) -> list[float]:
    """The reverse Bessel polynomial, from the constant term up."""
    f = math.factorial
    return [
        f(2 * degree - i) / (f(i) * f(degree - i) * 2 ** (degree - i)) for i in range(degree + 1)
    ]


class _Bessel(torch.autograd.Function):
    """M(s) ∝ r^ν K_ν(r), for r = √s and ν = degree + ½. Its slope is −½ M of one degree less.

    Autograd through the square root would cancel catastrophically near zero. Negative degrees
    are singular there, but only ever multiply terms that vanish faster, so they return 0.
    """

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        s, ctx.degree = inputs
        ctx.save_for_backward(s)
        ctx.save_for_forward(s)

    @staticmethod
    def forward(s: Tensor, degree: int) -> Tensor:
        r = s.clamp_min(COINCIDENT**2).sqrt()  # an exported graph differentiates this very line
        polynomial = torch.zeros_like(r)
        for coefficient in reversed(_coefficients(max(degree, -degree - 1))):
            polynomial = polynomial * r + coefficient
        value = polynomial * torch.exp(-r)
        if degree >= 0:
            return value
        return torch.where(s > COINCIDENT, value * r ** (2 * degree + 1), 0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return _Bessel.jvp(ctx, grad, None), None

    @staticmethod
    def jvp(ctx: Any, change: Tensor, _: None) -> Tensor:  # type: ignore[override]
        (s,) = ctx.saved_tensors
        return -0.5 * change * _Bessel.apply(s, ctx.degree - 1)

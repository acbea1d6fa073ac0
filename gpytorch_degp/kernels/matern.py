"""The Matérn profile, with derivatives that are exact at and near zero distance."""

import math
from typing import Any

import torch
from torch import Tensor

COINCIDENT = 1e-28  # squared distances below this are rounding error


def matern_profile(s: Tensor, nu: float) -> Tensor:
    """The Matérn correlation at squared distance `s`, for half-integer `nu`."""
    degree = int(nu)
    return _Bessel.apply(2 * nu * s, degree) / _coefficients(degree)[0]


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

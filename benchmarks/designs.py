"""Smooth problems for local search: unconstrained ones of any size, and constrained designs."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import rosen, rosen_der
from torch import Tensor

Objective = Callable[[NDArray], tuple[float, NDArray]]


def smooth_functions(d: int) -> dict[str, Objective]:
    """Each has the minimum 0, inside [−2, 2]ᵈ."""
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(d, d)))[0]
    planes = np.random.default_rng(1).normal(size=(4 * d, d))
    planes -= planes.mean(0)

    def turned(decades: tuple[float, float], shape: Callable, slope: Callable) -> Objective:
        A = np.logspace(*decades, d)[:, None] * turn
        return lambda x: (shape(A @ x).sum(), A.T @ slope(A @ x))

    def zakharov(x: NDArray) -> tuple[float, NDArray]:
        s = (weights := np.arange(1, d + 1) / 2) @ x
        return x @ x + s**2 + s**4, 2 * x + (2 * s + 4 * s**3) * weights

    def soft_maximum(x: NDArray) -> tuple[float, NDArray]:
        terms = np.exp(planes @ x)
        return np.log(terms.mean()) + x @ x / 200, planes.T @ terms / terms.sum() + x / 100

    def springs(x: NDArray) -> tuple[float, NDArray]:
        stretch = np.diff(x, prepend=0, append=0)
        return (stretch**2 / 2 + stretch**4 / 4).sum(), -np.diff(stretch + stretch**3)

    return {
        "Rosenbrock": lambda x: (rosen(x), rosen_der(x)),
        "Quadratic": turned((0, 1.5), lambda z: z**2 / 2, lambda z: z),
        "Log-cosh": turned((0, 1), lambda z: np.logaddexp(z, -z) - math.log(2), np.tanh),
        "Zakharov": zakharov,
        "Exponentials": turned((-0.3, 0.3), lambda z: np.expm1(z) - z, np.expm1),
        "Soft maximum": soft_maximum,
        "Springs": springs,
    }


class Design(NamedTuple):
    """`formula` gives the objective and then the constraints, of which the first are equalities."""

    formula: Callable[..., list[Tensor]]
    bounds: list[tuple[float, float]]
    minimum: float
    equalities: int = 0

    def evaluate(self, x: NDArray) -> tuple[NDArray, NDArray]:
        """Values, `(1 + m,)`, and their gradients."""
        point = torch.tensor(x, requires_grad=True)
        values = torch.stack(self.formula(*point))
        identity = torch.eye(len(values), dtype=values.dtype)
        slopes = torch.autograd.grad(values, point, identity, is_grads_batched=True)[0]
        return values.detach().numpy(), slopes.numpy()


def welded_beam(h: Tensor, length: Tensor, t: Tensor, b: Tensor) -> list[Tensor]:
    load, span, young, shear = 6000, 14, 30e6, 12e6
    direct, arm = load / (2**0.5 * h * length), (length**2 / 4 + (h + t) ** 2 / 4).sqrt()
    polar = 2 * 2**0.5 * h * length * (length**2 / 12 + (h + t) ** 2 / 4)
    twist = load * (span + length / 2) * arm / polar
    stress = (direct**2 + direct * twist * length / arm + twist**2).sqrt()
    buckling = 4.013 * young * t * b**3 / 6 / span**2
    buckling = buckling * (1 - t / (2 * span) * (young / (4 * shear)) ** 0.5)
    return [
        1.10471 * h**2 * length + 0.04811 * t * b * (span + length),
        1 - stress / 13600,
        1 - 6 * load * span / (b * t**2) / 30000,
        b - h,
        1 - 4 * load * span**3 / (young * t**3 * b) / 0.25,
        buckling / load - 1,
    ]


def speed_reducer(*x: Tensor) -> list[Tensor]:
    b, m, z, l1, l2, d1, d2 = x
    weight = 0.7854 * b * m**2 * (3.3333 * z**2 + 14.9334 * z - 43.0934) - 1.508 * b * (
        d1**2 + d2**2
    )
    loads = [
        27 / (b * m**2 * z),
        397.5 / (b * m**2 * z**2),
        1.93 * l1**3 / (m * z * d1**4),
        1.93 * l2**3 / (m * z * d2**4),
        ((745 * l1 / (m * z)) ** 2 + 16.9e6).sqrt() / (110 * d1**3),
        ((745 * l2 / (m * z)) ** 2 + 157.5e6).sqrt() / (85 * d2**3),
        m * z / 40,
        5 * m / b,
        b / (12 * m),
        (1.5 * d1 + 1.9) / l1,
        (1.1 * d2 + 1.9) / l2,
    ]
    shafts = 7.4777 * (d1**3 + d2**3) + 0.7854 * (l1 * d1**2 + l2 * d2**2)
    return [weight + shafts, *(1 - load for load in loads)]


def hs71(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    return [a * d * (a + b + c) + c, a**2 + b**2 + c**2 + d**2 - 40, a * b * c * d - 25]


def hs43(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> list[Tensor]:
    return [
        a**2 + b**2 + 2 * c**2 + d**2 - 5 * a - 5 * b - 21 * c + 7 * d,
        8 - a**2 - b**2 - c**2 - d**2 - a + b - c + d,
        10 - a**2 - 2 * b**2 - c**2 - 2 * d**2 + a + d,
        5 - 2 * a**2 - b**2 - c**2 - 2 * a + b + d,
    ]


def hs100(*x: Tensor) -> list[Tensor]:
    a, b, c, d, e, f, g = x
    first = (a - 10) ** 2 + 5 * (b - 12) ** 2 + c**4 + 3 * (d - 11) ** 2 + 10 * e**6
    return [
        first + 7 * f**2 + g**4 - 4 * f * g - 10 * f - 8 * g,
        127 - 2 * a**2 - 3 * b**4 - c - 4 * d**2 - 5 * e,
        282 - 7 * a - 3 * b - 10 * c**2 - d + e,
        196 - 23 * a - b**2 - 6 * f**2 + 8 * g,
        -4 * a**2 - b**2 + 3 * a * b - 2 * c**2 - 5 * f + 11 * g,
    ]


_REDUCER = [(2.6, 3.6), (0.7, 0.8), (17, 28), (7.3, 8.3), (7.3, 8.3), (2.9, 3.9), (5, 5.5)]
DESIGNS = {
    "Welded beam": Design(welded_beam, [(0.125, 2), (0.1, 10), (0.1, 10), (0.1, 2)], 1.724852),
    "Speed reducer": Design(speed_reducer, _REDUCER, 2994.471),
    "Hock-Schittkowski 43": Design(hs43, [(-5, 5)] * 4, -44),
    "Hock-Schittkowski 71": Design(hs71, [(1, 5)] * 4, 17.0140173, equalities=1),
    "Hock-Schittkowski 100": Design(hs100, [(-10, 10)] * 7, 680.6300573),
}

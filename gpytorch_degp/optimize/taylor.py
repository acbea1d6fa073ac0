"""A Gaussian process on the Taylor coefficients of a function about its best point.

Its variance shrinks to nothing at that point, so each neighbour is matched relative to its own
distance. That lets it converge to rounding level, where a stationary kernel loses its digits.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dpotrs

# Of t^p for p up to 6, as in exp(t) less its first two terms. Higher powers only extrapolate worse.
SERIES = np.array([0, 0, *(1 / math.factorial(p) for p in range(2, 7))])
DERIVATIVES = np.array([np.pad(polyder(SERIES, k), (0, k)) for k in range(3)]).T
NUGGET = 1e-10  # relative to each row's own variance
STEP = 4.0  # between the values of a hyperparameter that are tried
REACHES = 1e-3, 1e6
# In nats, and per row. Noise gives up the fast convergence of exact data, and passes for slack.
NOISE_PRICE, ROW_PRICE = 3.0, 0.3


@dataclass(frozen=True)
class Settings:
    """The hyperparameters.

    Attributes:
        reach: The squared lengthscale, over the squared distance to the furthest neighbour.
        power: The metric is the Hessian to this power. A function may bend most where it curves
            most, as a barrier does, or along its valley, where it curves least.
        noise: The variance of the gradients' noise, over the kernel's.
    """

    reach: float = 1.0
    power: float = 0.5
    noise: float = 0.0


class Neighbours(NamedTuple):
    """Data about a centre, in the axes of a guess at the Hessian."""

    offsets: NDArray  # (m, d)
    rises: NDArray  # (m,): the values less the centre's
    slopes: NDArray  # (m, d)
    slope: NDArray  # (d,): at the centre
    curvatures: NDArray  # (d,): the guess, which is positive, or zero if there is none


class TaylorModel:
    """f(u) − f(0), with the mean g·u + ½uᵀBu and the kernel Σₚ (uᵀMv)ᵖ/p! over p = 2 to 6.

    g is the measured gradient at the centre. If gradients are noisy, its error adds a linear term.

    Attributes:
        loss: The negative log likelihood at the best output scale, up to a constant.
        slope: The gradient of the mean at the centre.
    """

    def __init__(self, data: Neighbours, settings: Settings) -> None:
        self.data, self.settings = data, settings
        U, curvatures = data.offsets, data.curvatures
        logs = np.log(curvatures) if curvatures.all() else 0 * curvatures
        shape = np.exp(settings.power * (logs - logs.mean()))
        self.metric = shape / (settings.reach * (U**2 @ shape).max(initial=1e-300))
        self._noise = (
            settings.noise * float(np.exp(2 * np.log(self.metric).mean())) if len(U) else 0
        )
        self.weights, self.loss, self.variance = np.zeros((0, 1 + U.shape[1])), 0.0, 0.0
        if len(U):
            rest = data.rises - U @ data.slope - U**2 @ curvatures / 2
            self._fit(np.column_stack([rest, data.slopes - data.slope - U * curvatures]))
        self.slope = self(np.zeros_like(data.slope))[1]

    def __call__(self, u: NDArray, caution: float = 0.0) -> tuple[float, NDArray]:
        """The mean at `u`, `(d,)`, plus `caution` standard deviations; and its gradient.

        Under noise there is no caution, as even the shortest step would then look too risky.
        """
        data, noise, turned = self.data, self._noise, self.metric * u
        k, first, second = polyval(data.offsets @ turned, DERIVATIVES)
        at_values = k + noise * data.offsets @ u
        cross = np.column_stack([at_values, first[:, None] * turned + noise * u])
        value, weights = u @ (data.slope + data.curvatures * u / 2), self.weights
        slope = data.slope + data.curvatures * u
        value += (cross * weights).sum()
        if caution and len(cross) and u.any() and not noise:
            prior, rising, _ = polyval(u @ turned, DERIVATIVES)
            solved = self._solved(cross)
            spread = math.sqrt(self.variance * max(prior - (cross * solved).sum(), NUGGET * prior))
            rate = caution * self.variance / max(spread, 1e-300)
            value, slope = value + caution * spread, slope + rate * rising * turned
            weights = weights - rate * solved
        heights, rays = weights[:, 0], weights[:, 1:]
        bent = (first * heights + second * (rays @ turned)) @ data.offsets + first @ rays
        return value, slope + self.metric * bent + noise * (heights @ data.offsets + rays.sum(0))

    def covariance(self) -> NDArray:
        """Of the neighbours' values and gradients, point by point, `(m(1 + d), m(1 + d))`."""
        U, axes = self.data.offsets, np.arange(1, 1 + len(self.metric))
        (m, d), turned = U.shape, U * self.metric
        k, first, second = polyval(turned @ U.T, DERIVATIVES)
        noise, K = self._noise, np.empty((m, d + 1, m, d + 1))
        K[:, 0, :, 0] = k + noise * U @ U.T
        K[:, 0, :, 1:] = first[..., None] * turned[:, None] + noise * U[:, None]
        K[:, 1:, :, 0] = K[:, 0, :, 1:].transpose(1, 2, 0)
        K[:, 1:, :, 1:] = (second[:, None] * turned.T)[..., None] * turned[:, None, None]
        K[:, axes, :, axes] += self.metric[:, None, None] * first + noise * (1 + np.eye(m))
        return K.reshape(m * (d + 1), -1)

    def _fit(self, residuals: NDArray) -> None:
        K = self.covariance()
        self._scale = scale = K.diagonal() ** -0.5
        K *= scale
        K *= scale[:, None]
        for nugget in NUGGET * 100.0 ** np.arange(6):
            np.fill_diagonal(K, 1 + nugget)
            self._factor, failed = dpotrf(K)
            if not failed:
                break
        self.weights = self._solved(residuals)
        self.variance = max((residuals * self.weights).sum() / len(K), 1e-300)
        self.loss = (
            len(K) / 2 * math.log(self.variance) + np.log(self._factor.diagonal() / scale).sum()
        )
        self.loss += (NOISE_PRICE + ROW_PRICE * len(K)) * (self.settings.noise > 0)

    def _solved(self, table: NDArray) -> NDArray:
        solved = dpotrs(self._factor, table.ravel() * self._scale)[0]
        return (solved * self._scale).reshape(table.shape)

    @property
    def noise_level(self) -> float:
        """The standard deviation of the gradients' noise."""
        return math.sqrt(self._noise * self.variance)


def fitted(data: Neighbours, settings: Settings) -> TaylorModel:
    """The best model within a step of `settings` in each hyperparameter.

    One step per evaluation keeps up with the data, which changes by one point at a time.
    """
    best = TaylorModel(data, settings)
    for changes in (_reaches, _powers, _noises) if len(data.offsets) else ():
        others = [TaylorModel(data, each) for each in changes(best.settings, data)]
        best = min([best, *others], key=lambda model: model.loss)
    return best


def _reaches(settings: Settings, data: Neighbours) -> Iterator[Settings]:
    for reach in settings.reach / STEP, settings.reach * STEP:
        if REACHES[0] <= reach <= REACHES[1]:
            yield replace(settings, reach=reach)


def _powers(settings: Settings, data: Neighbours) -> Iterator[Settings]:
    for power in settings.power - 0.5, settings.power + 0.5:
        if 0 <= power <= 1 and data.curvatures.all():
            yield replace(settings, power=power)


def _noises(settings: Settings, data: Neighbours) -> Iterator[Settings]:
    """A first guess is noise of a tenth of the nearest neighbour's prior spread."""
    if not settings.noise:
        yield replace(settings, noise=0.01 * (data.offsets**2).sum(-1).min())
    for factor in (0, 1 / STEP, STEP) if settings.noise else ():
        yield replace(settings, noise=factor * settings.noise)

"""A Gaussian process on the Taylor coefficients of functions about their best point.

Its variance shrinks to nothing at that point, so each neighbour is matched relative to its own
distance. That lets it converge to rounding level, where a stationary kernel loses its digits.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyder
from numpy.typing import NDArray
from scipy.linalg.lapack import dpotrf, dpotrs

# Of t^p for p up to 6, as in exp(t) less its first two terms. Higher powers only extrapolate worse.
SERIES = np.array([0, 0, *(1 / math.factorial(p) for p in range(2, 7))])
DERIVATIVES = np.array([np.pad(polyder(SERIES, k), (0, k)) for k in range(3)])
POWERS = np.arange(len(SERIES))
NUGGET = 1e-12  # relative to each row's own variance
STEP = 4.0  # between the values of a hyperparameter that are tried
REACHES = 1e-3, 1e6
# In nats, and per row. Noise gives up the fast convergence of exact data, and passes for slack.
NOISE_PRICE, ROW_PRICE = 3.0, 0.3
UNSURE = 0.01  # the share by which the guess at the Hessian is taken to be off, at least
ROUNDING, TINY = 1e-14, 1e-300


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
    """k functions at m points about a centre, in the axes of a guess at the Hessian."""

    offsets: NDArray  # (m, d)
    rises: NDArray  # (k, m): the values less the centre's
    slopes: NDArray  # (k, m, d)
    slope: NDArray  # (k, d): at the centre
    curvatures: NDArray  # (d,): the guess, which is positive, or zero if there is none
    bends: NDArray  # (k, d): the curvatures of each function's prior mean
    errors: NDArray  # (k,): the standard deviation of each one's values

    def of(self, rows: NDArray | slice) -> Neighbours:
        """For some of the functions."""
        names = "rises", "slopes", "slope", "bends", "errors"
        return self._replace(**{name: getattr(self, name)[rows] for name in names})


class TaylorModel:
    """f(u) − f(0), with the mean g·u + ½uᵀBu and the kernel Σₚ (uᵀMv)ᵖ/p! over p = 2 to 6.

    g is the measured gradient at the centre. If gradients are noisy, its error adds a linear term.
    The functions share the kernel, each with its own variance. Slopes across the span of the
    neighbours are independent of the rest, so the cost is only linear in d.

    Attributes:
        losses: Each one's negative log likelihood at its best variance, up to a constant, `(k,)`.
    """

    def __init__(self, data: Neighbours, settings: Settings) -> None:
        self.data, self.settings = data, settings
        U, curvatures = data.offsets, data.curvatures
        logs = np.log(curvatures / curvatures.max()) if curvatures.all() else 0 * curvatures
        shape = np.exp(settings.power * (logs - logs.mean()))
        furthest = (U**2 @ shape).max() if len(U) else 1
        self._root = np.sqrt(shape / (settings.reach * furthest))  # of M
        self._points, self._noise = U * self._root, settings.noise if len(U) else 0
        rest = data.rises - data.slope @ U.T - data.bends @ U.T**2 / 2
        turns = data.slopes - data.slope[:, None]
        # Turning a constant gradient into these axes may have rounded it unevenly.
        curved = np.abs(turns).max((1, 2), initial=0) > ROUNDING * np.abs(data.slope).max(
            -1, initial=0
        )
        curved, turns = curved | data.bends.any(-1), turns - U * data.bends[:, None]
        self._weights = np.concatenate([rest[..., None], turns / self._root], -1)
        self.losses, self.variance = np.zeros((2, len(rest)))
        self.is_linear = not (len(U) and curved.any())
        if not self.is_linear:
            self._fit(self._weights, curved)
        self._weights[~curved] = 0  # a linear function is exact, however its values are rounded

    def __call__(self, u: NDArray, caution: float = 0.0) -> tuple[NDArray, NDArray]:
        """The means at `u`, `(d,)`, plus `caution` standard deviations; and their gradients.

        Under noise there is no caution, as even the shortest step would then look too risky.
        """
        data, noise, points, z = self.data, self._noise, self._points, self._root * u
        values, slopes = (data.slope + data.bends * u / 2) @ u, data.slope + data.bends * u
        if self.is_linear:
            return values, slopes
        (k, first, second), weights = _series(dots := points @ z), self._weights
        cross = np.column_stack([k + noise * dots, (first + noise)[:, None] * z])
        values = values + weights.reshape(len(weights), -1) @ cross.ravel()
        if caution and not noise and u.any():
            (prior, rising, _), solved = _series(z @ z), self._solved(cross[None])
            spread = math.sqrt(max(prior - (cross * solved).sum(), NUGGET * prior, TINY))
            rates = caution * np.sqrt(self.variance) / spread
            values, weights = values + rates * spread**2, weights - rates[:, None, None] * solved
            slopes = slopes + np.outer(rates, rising * z * self._root)
        heights, rays = weights[..., 0], weights[..., 1:]
        along = (first + noise) * heights + second * (rays @ z)
        return values, slopes + self._root * (along @ points + (first + noise) @ rays)

    def of(self, rows: NDArray) -> TaylorModel:
        """For some of the functions."""
        part = copy.copy(self)
        part.data, part.variance = self.data.of(rows), self.variance[rows]
        part._weights, part.is_linear = self._weights[rows], not part.variance.any()
        return part

    @property
    def noise_level(self) -> float:
        """The standard deviation of the first function's gradient, in a typical direction."""
        return math.sqrt(self._noise * self.variance[0]) * math.exp(np.log(self._root).mean())

    def _fit(self, residuals: NDArray, curved: NDArray) -> None:
        self._span, triangle = np.linalg.qr(self._points.T)
        (m, d), r = self._points.shape, len(triangle)
        along, across = _covariances(triangle.T, self._noise)
        # The values' noise must be relative to the variance, of which the slopes give a rough idea.
        bent = self.data.offsets * self.data.bends[curved, None] / self._root
        squares = residuals[curved, :, 1:] ** 2 + (UNSURE * bent) ** 2
        rough_variances = squares.mean(-1) / across.diagonal()
        errors = self.data.errors[curved] ** 2 / (rough_variances.mean(-1) + TINY)
        along[:: r + 1, :: r + 1] += errors.max() * (1 + np.eye(m))
        self._along, self._across = _Factor(along), _Factor(across)
        self._weights = self._solved(residuals)
        rows = m * (d + 1)
        self.variance = curved * ((residuals * self._weights).sum((1, 2)) / rows).clip(TINY)
        logdet = self._along.logdet + (d - r) * self._across.logdet
        shared = logdet / 2 + m * np.log(self._root).sum()
        shared += (NOISE_PRICE + ROW_PRICE * rows) * (self._noise > 0)
        self.losses = curved * (rows / 2 * np.log(self.variance.clip(TINY)) + shared)

    def _solved(self, tables: NDArray) -> NDArray:
        """K⁻¹ times each of `tables`, `(k, m, 1 + d)`."""
        span, (k, m, _), slopes = self._span, tables.shape, tables[..., 1:]
        inside = np.concatenate([tables[..., :1], slopes @ span], -1)
        solved = self._along.solved(inside.reshape(k, -1)).reshape(inside.shape)
        rays = solved[..., 1:] @ span.T
        if span.shape[1] < len(span):
            outside = (slopes - inside[..., 1:] @ span.T).transpose(0, 2, 1)
            rays += self._across.solved(outside.reshape(-1, m)).reshape(k, -1, m).transpose(0, 2, 1)
        return np.concatenate([solved[..., :1], rays], -1)


class _Factor:
    """Cholesky's, with a nugget relative to each row's own variance. It overwrites K."""

    def __init__(self, K: NDArray) -> None:
        self.scale = scale = K.diagonal() ** -0.5
        K *= scale
        K *= scale[:, None]
        for nugget in NUGGET * 100.0 ** np.arange(7):
            np.fill_diagonal(K, 1 + nugget)
            self.factor, failed = dpotrf(K)
            if not failed:
                break
        self.logdet = 2 * np.log(self.factor.diagonal() / scale).sum()

    def solved(self, rows: NDArray) -> NDArray:
        return dpotrs(self.factor, (rows * self.scale).T)[0].T * self.scale


def _series(t: NDArray) -> NDArray:
    """The kernel and its first two derivatives, stacked."""
    if t.ndim < 2:
        return DERIVATIVES @ np.power.outer(t, POWERS).T
    return np.tensordot(DERIVATIVES, np.power.outer(t, POWERS), (1, 2))


def _covariances(Z: NDArray, noise: float) -> tuple[NDArray, NDArray]:
    """Of the values and gradients at `Z`, point by point; and of the slopes along another axis."""
    (m, r), (k, first, second) = Z.shape, _series(dots := Z @ Z.T)
    K, axes = np.empty((m, r + 1, m, r + 1)), np.arange(1, r + 1)
    K[:, 0, :, 0] = k + noise * dots
    K[:, 0, :, 1:] = (first + noise)[..., None] * Z[:, None]
    K[:, 1:, :, 0] = K[:, 0, :, 1:].transpose(1, 2, 0)
    K[:, 1:, :, 1:] = (second[:, None] * Z.T)[..., None] * Z[:, None, None]
    K[:, axes, :, axes] += (across := first + noise * (1 + np.eye(m)))
    return K.reshape(m * (r + 1), -1), across


class TaylorModels:
    """Each function's best model within a step of its `settings` in each hyperparameter.

    One step per evaluation keeps up with the data, which changes by one point at a time. Functions
    that agree on their settings share one model, so that hundreds cost little more than a few.
    """

    def __init__(self, data: Neighbours, settings: list[Settings]) -> None:
        model = cache(partial(TaylorModel, data))
        for changes in _reaches, _powers, _noises:
            options = {
                s: [] if model(s).is_linear else list(changes(model(s))) for s in {*settings}
            }
            settings = [  # rounded, so that no tie is left to chance
                min([own, *options[own]], key=lambda each: model(each).losses[i].round(6))
                for i, own in enumerate(settings)
            ]
        self.data, self.settings, self._groups = data, settings, []
        self.is_linear = np.array([not model(s).variance[i] for i, s in enumerate(settings)], bool)
        for shared in dict.fromkeys(settings):
            rows = np.flatnonzero([own == shared for own in settings])
            self._groups.append((rows, model(shared).of(rows)))

    def __call__(self, u: NDArray, caution: float = 0.0) -> tuple[NDArray, NDArray]:
        values, slopes = np.empty(len(self.settings)), np.empty_like(self.data.slope)
        for rows, model in self._groups:
            values[rows], slopes[rows] = model(u, caution)
        return values, slopes

    @property
    def noise_level(self) -> float:
        return self._groups[0][1].noise_level


def _reaches(model: TaylorModel) -> Iterator[Settings]:
    settings = model.settings
    for reach in settings.reach / STEP, settings.reach * STEP:
        if REACHES[0] <= reach <= REACHES[1]:
            yield replace(settings, reach=reach, noise=settings.noise * settings.reach / reach)


def _powers(model: TaylorModel) -> Iterator[Settings]:
    for power in model.settings.power - 0.5, model.settings.power + 0.5:
        if 0 <= power <= 1 and model.data.curvatures.all():
            yield replace(model.settings, power=power)


def _noises(model: TaylorModel) -> Iterator[Settings]:
    """A first guess is noise of a tenth of the nearest neighbour's prior spread."""
    settings = model.settings
    if not settings.noise:
        yield replace(settings, noise=0.01 * float((model._points**2).sum(-1).min()))
    for factor in (0, 1 / STEP, STEP) if settings.noise else ():
        yield replace(settings, noise=factor * settings.noise)

"""The default model's value and gradient at one point, in a few dozen calls of NumPy.

The general path spends a millisecond in Python before it does any arithmetic.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.warps import AsinhWarp
from ..means import is_constant
from ..rows import Rows
from .predictors import Exact, Predictor
from .prior import Prior
from .smoothing import LATTICE, TOLERATED, is_jittery

_KNOWN: WeakKeyDictionary[Predictor, "PointMean | None"] = WeakKeyDictionary()


def point_mean(predictor: Predictor) -> "PointMean | None":
    """For an exact solve with a scaled RBF, any of its `Terms`, and data of order 1 or less."""
    if predictor not in _KNOWN:
        exact = predictor.latent
        with torch.no_grad():
            usable = isinstance(exact, Exact) and _is_default(exact)
            _KNOWN[predictor] = PointMean(exact) if usable else None  # type: ignore[arg-type]
    return _KNOWN[predictor]


def _is_default(exact: Exact) -> bool:
    prior, kernel = exact.prior, exact.prior.kernel
    return (
        type(kernel) is ScaleKernel
        and type(kernel.base_kernel) is RBFKernel
        and kernel.active_dims is None
        and (prior.warp is None or type(prior.warp) is AsinhWarp)
        and is_constant(prior.mean_module)
        and len(exact.data) > 0
        and exact.data.max_order <= 1
        and not exact.data.has_sums
        and prior.discrete is None
    )


class _Asinh:
    """An `AsinhWarp`, as offset + height × asinh(first + rate × (x − lower))."""

    def __init__(self, warp: AsinhWarp) -> None:
        strength, start, first, last = warp.arc()
        height = warp.width / strength
        parts = warp.lower, first, (last - first) / warp.width, warp.lower - height * start, height
        self.lower, self.first, self.rate, self.offset, self.height = _arrays(*parts)

    def forward(self, x: NDArray) -> tuple[NDArray, NDArray]:
        """The warp and its slope."""
        argument = self.first + self.rate * (x - self.lower)
        slope = self.height * self.rate / np.hypot(argument, 1)
        return self.offset + self.height * np.arcsinh(argument), slope

    def inverse(self, w: NDArray) -> NDArray:
        return self.lower + (np.sinh((w - self.offset) / self.height) - self.first) / self.rate


class _Gaussians(NamedTuple):
    """Σⱼ Σₜ exp(−‖δ‖²/2)(aⱼₜ + δ·vⱼₜ), over data points j and terms t, where δ = zₜ − zⱼₜ."""

    features: NDArray  # (T, F): the features that each term sees
    rates: NDArray  # (T, F): their inverse lengthscales, which give z
    centres: NDArray  # (n, T, F)
    heights: NDArray  # (n, T): a
    tilts: NDArray  # (n, T, F): v

    def at(self, features: NDArray) -> tuple[float, NDArray]:
        """The value, and its gradient in the features."""
        gaps = features[self.features] * self.rates - self.centres
        bells = np.exp(-0.5 * np.einsum("jtf,jtf->jt", gaps, gaps))
        terms = bells * (self.heights + np.einsum("jtf,jtf->jt", gaps, self.tilts))
        slopes = np.einsum("jt,jtf->tf", bells, self.tilts) - np.einsum("jt,jtf->tf", terms, gaps)
        slopes = np.bincount(self.features.ravel(), (slopes * self.rates).ravel(), len(features))
        return terms.sum(), slopes


class PointMean:
    """The features are the warped inputs, and then the coordinates in any subspace."""

    def __init__(self, exact: Exact) -> None:
        prior, scaling = exact.prior, exact.prior.scaling
        origin = Rows(scaling.lower[None])
        self.lower, self.step, self.width = _arrays(
            scaling.lower, LATTICE * scaling.span, scaling.width
        )
        self.start, self.projection, self.bowl = _arrays(
            scaling(origin).X[0], prior.terms.projection(prior.form.subspace), prior.terms.bowl
        )
        self.constant, self.has_bowl = float(prior.mean_module(origin.X)), prior.form.bowl
        self.y_mean, self.y_std = float(scaling.y_mean), float(scaling.y_std)
        self.logarithmic = scaling.logarithmic
        self.warp = _Asinh(prior.warp) if isinstance(prior.warp, AsinhWarp) else None
        self.output = None if prior.output_warp is None else _Asinh(prior.output_warp)
        self.reach = TOLERATED * exact.rounding * is_jittery(exact)

        points, heights, rays = _weighted_points(exact)
        features, slopes = self._features(self._scaled(points))
        rays = rays / self.width
        rays = np.hstack([slopes * rays, rays @ self.projection])
        self.groups = [
            _Gaussians(
                seen,
                rates,
                features[:, seen] * rates,
                heights[:, None] * weights,
                rays[:, seen] * rates * weights[:, None],
            )
            for seen, rates, weights in _terms(prior)
        ]

    def __call__(self, x: NDArray) -> NDArray:
        """The value and then the gradient at `x`, `(d,)`, in the user's units."""
        value, slope = self._latent(x)
        if self.reach:  # as `smoothed` does
            node = self.lower + self.step * np.rint((x - self.lower) / self.step)
            at_node, along = self._latent(node)
            line = at_node + along @ (x - node)
            value = line if abs(line - value) <= self.reach else value
        if self.output is not None:
            unwarped = self.output.inverse(np.array([value]))
            value, slope = unwarped[0], slope / self.output.forward(unwarped)[1]
        value, slope = self.y_mean + self.y_std * value, self.y_std * slope
        if self.logarithmic:
            value = np.exp(value)
            slope = value * slope
        return np.append(value, slope)

    def _scaled(self, x: NDArray) -> NDArray:
        return self.start + (x - self.lower) / self.width

    def _features(self, u: NDArray) -> tuple[NDArray, NDArray | float]:
        """And the warp's slopes."""
        warped, slopes = (u, 1.0) if self.warp is None else self.warp.forward(u)
        return np.concatenate([warped, u @ self.projection], -1), slopes

    def _latent(self, x: NDArray) -> tuple[float, NDArray]:
        u = self._scaled(x)
        features, stretch = self._features(u)
        value, slope = self.constant, np.zeros_like(features)
        for group in self.groups:
            part, part_slope = group.at(features)
            value, slope = value + part, slope + part_slope
        slope = stretch * slope[: len(u)] + self.projection @ slope[len(u) :]
        if self.has_bowl:
            linear, curvature = self.bowl
            value, slope = value + u @ (linear + curvature * u / 2), slope + linear + curvature * u
        return value, slope / self.width


def _weighted_points(exact: Exact) -> list[NDArray]:
    """The mean is Σⱼ (aⱼ + rⱼ·∇)k(x, xⱼ). These are the xⱼ, aⱼ and rⱼ."""
    data, weights = exact.data, exact.trend.solved_residual
    heights = data.points.new_zeros(len(data.points))
    heights.index_add_(0, data.point, weights * (data.orders == 0))
    rays, partial = torch.zeros_like(data.points), data.axes >= 0
    rays.index_put_((data.point[partial], data.axes[partial]), weights[partial], accumulate=True)
    if (along := (data.orders == 1) & ~partial).any():
        own = data.rays[data.directions[along, 0] - data.dim]
        rays.index_add_(0, data.point[along], weights[along, None] * own)
    return _arrays(data.points, heights, rays)


def _terms(prior: Prior) -> list[tuple[NDArray, NDArray, NDArray]]:
    """For the full interaction and any single inputs: features, rates, and each term's variance."""
    terms, form, kernel, d = prior.terms, prior.form, prior.kernel, len(prior.terms.unit)
    one = terms.unit.new_ones(1)
    weights, ratios = _arrays(*(terms.scales() if form.rough else (one, one)))
    (shares, lengthscales) = _arrays(
        terms.shares() if form.additive else one, kernel.base_kernel.lengthscale.expand(1, d)[0]
    )
    weights = weights * float(
        kernel.outputscale * (1 if prior.inflation is None else prior.inflation)
    )
    rates = np.append(1 / lengthscales, np.ones(form.subspace)) / ratios[:, None]
    found = [(np.indices(rates.shape)[1], rates, shares[0] * weights)]
    if form.additive:
        (singles,) = _arrays(terms.single_log_lengthscale.exp() * terms.unit)
        rates = 1 / np.outer(ratios, singles)
        inputs, variances = np.indices(rates.shape)[1], np.outer(weights, shares[1:])
        found.append((inputs.reshape(-1, 1), rates.reshape(-1, 1), variances.ravel()))
    return found


def _arrays(*tensors: Tensor) -> list[NDArray]:
    return [tensor.numpy(force=True) for tensor in tensors]

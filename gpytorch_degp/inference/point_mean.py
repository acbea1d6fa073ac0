"""The default model's value and gradient at one point, in a few dozen calls of NumPy.

The general path spends a millisecond in Python before it does any arithmetic.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor

from ..data.dataset import Dataset
from ..kernels.warps import AsinhWarp
from ..operators.rows import Rows
from ..prior.means import is_constant
from ..prior.outputs import OutputTransform
from ..prior.prior import Prior
from .smoothing import LATTICE, TOLERATED

PointMean = Callable[[NDArray], tuple[float, NDArray]]
"""From a point, `(d,)`, to the value and the gradient there."""

WRITTEN_OUT = {"additive", "rough", "subspace", "bowl"}  # other terms take the general path


def has_point_mean(prior: Prior, data: Dataset) -> bool:
    """Whether `LatentMean` serves: for a scaled RBF, and data of order 1 or less."""
    kernel = prior.kernel
    return (
        type(kernel) is ScaleKernel
        and type(kernel.base_kernel) is RBFKernel
        and kernel.active_dims is None
        and all(name in WRITTEN_OUT for name, size in vars(prior.form).items() if size)
        and (prior.warp is None or type(prior.warp) is AsinhWarp)
        and is_constant(prior.mean_module)
        and len(data) > 0
        and data.max_order <= 1
        and not data.has_sums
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


class LatentMean:
    """Σⱼ (aⱼ + rⱼ·∇)k(x, xⱼ), from the `weights` of the rows of `data`.

    The kernel's features are the warped inputs, and then the coordinates in any subspace.
    """

    def __init__(self, prior: Prior, data: Dataset, weights: Tensor, rounding: float) -> None:
        scaling, terms, origin = prior.scaling, prior.terms, Rows(prior.scaling.lower[None])
        self.lower, self.step, self.width, self.start = _arrays(
            scaling.lower, LATTICE * scaling.span, scaling.width, scaling(origin).X[0]
        )
        (self.projection,) = _arrays(terms.subspace.projection(prior.form.subspace))
        self.bowl = terms.bowl.coefficients.numpy(force=True) if prior.form.bowl else None
        self.constant, self.reach = float(prior.mean_module(origin.X)), TOLERATED * rounding
        self.warp = _Asinh(prior.warp) if isinstance(prior.warp, AsinhWarp) else None
        points, heights, rays = _weighted_points(data, weights)
        features, slopes = self._features(self._scaled(points))
        rays = np.hstack([slopes * rays / self.width, rays / self.width @ self.projection])
        self.groups = [
            _Gaussians(
                seen,
                rates,
                features[:, seen] * rates,
                heights[:, None] * variances,
                rays[:, seen] * rates * variances[:, None],
            )
            for seen, rates, variances in _terms(prior)
        ]

    def __call__(self, x: NDArray) -> tuple[float, NDArray]:
        value, slope = self._plain(x)
        if self.reach:  # as `from_lattice` does
            node = self.lower + self.step * np.rint((x - self.lower) / self.step)
            at_node, along = self._plain(node)
            line = at_node + along @ (x - node)
            value = line if abs(line - value) <= self.reach else value
        return value, slope

    def _scaled(self, x: NDArray) -> NDArray:
        return self.start + (x - self.lower) / self.width

    def _features(self, u: NDArray) -> tuple[NDArray, NDArray | float]:
        """And the warp's slopes."""
        warped, slopes = (u, 1.0) if self.warp is None else self.warp.forward(u)
        return np.concatenate([warped, u @ self.projection], -1), slopes

    def _plain(self, x: NDArray) -> tuple[float, NDArray]:
        u = self._scaled(x)
        features, stretch = self._features(u)
        value, slope = self.constant, np.zeros_like(features)
        for group in self.groups:
            part, part_slope = group.at(features)
            value, slope = value + part, slope + part_slope
        slope = stretch * slope[: len(u)] + self.projection @ slope[len(u) :]
        if self.bowl is not None:
            linear, curvature = self.bowl
            value, slope = value + u @ (linear + curvature * u / 2), slope + linear + curvature * u
        return value, slope / self.width


def transformed_mean(latent: PointMean, output: OutputTransform) -> PointMean:
    """`output.inverse` of `latent`."""
    warp = None if output.warp is None else _Asinh(output.warp)
    y_mean, y_std = float(output.scaling.y_mean), float(output.scaling.y_std)

    def mean(x: NDArray) -> tuple[float, NDArray]:
        value, slope = latent(x)
        if warp is not None:
            unwarped = warp.inverse(np.array([value]))
            value, slope = unwarped[0], slope / warp.forward(unwarped)[1]
        value, slope = y_mean + y_std * value, y_std * slope
        if output.scaling.logarithmic:
            return np.exp(value), np.exp(value) * slope
        return value, slope

    return mean


def _weighted_points(data: Dataset, weights: Tensor) -> list[NDArray]:
    """The xⱼ, aⱼ and rⱼ."""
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
    kernel, form, additive = prior.kernel, prior.form, prior.terms.additive
    main, one = prior.terms.main(kernel, prior.warp, form), additive.unit.new_ones(1)
    size = float(kernel.outputscale * (1 if prior.inflation is None else prior.inflation))
    weights, ratios = _arrays(*(main.scales() if main.scales else (one, one)))
    (lengthscales,) = _arrays(main.rbf.lengthscale[0].expand_as(additive.unit))
    rates = np.append(1 / lengthscales, np.ones(form.subspace)) / ratios[:, None]
    share = float(additive.shares()[0]) if form.additive else 1
    found = [(np.indices(rates.shape)[1], rates, size * share * weights)]
    if form.additive:
        weights, lengths = _arrays(*additive.singles(main))
        inputs = np.indices(lengths.shape)[1]
        found.append((inputs.reshape(-1, 1), 1 / lengths.reshape(-1, 1), size * weights.ravel()))
    return found


def _arrays(*tensors: Tensor) -> list[NDArray]:
    return [tensor.numpy(force=True) for tensor in tensors]

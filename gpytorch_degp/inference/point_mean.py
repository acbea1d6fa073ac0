"""The default model's value and gradient at one point, in a few dozen calls of NumPy.

The general path spends a millisecond in Python before it does any arithmetic.
"""

from collections.abc import Callable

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

WRITTEN_OUT = {
    "additive",
    "rough",
    "subspace",
    "bowl",
    "tail",
    "metric",
    "product",
}  # other terms take the general path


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
        and not (prior.odd or (prior.form.subspace and prior.form.metric))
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

    def inverse(self, w: float, gain: float) -> tuple[NDArray, NDArray]:
        """With its sinh times `gain`; and its slope."""
        angle = (w - self.offset) / self.height
        slope = gain * np.cosh(angle) / (self.height * self.rate)
        return self.lower + (gain * np.sinh(angle) - self.first) / self.rate, slope


class LatentMean:
    """Σⱼ (aⱼ + rⱼ·∇)k(x, xⱼ), from the `weights` of the rows of `data`.

    The kernel's features are the warped inputs, and then any projections of the inputs.
    """

    def __init__(self, prior: Prior, data: Dataset, weights: Tensor, rounding: float) -> None:
        scaling, terms, origin = prior.scaling, prior.terms, Rows(prior.scaling.lower[None])
        self.lower, self.step, self.width, self.start = _arrays(
            scaling.lower, LATTICE * scaling.span, scaling.width, scaling(origin).X[0]
        )
        form, one = prior.form, weights.new_ones(1)
        main, size = terms.main(prior.kernel, prior.warp, form), prior.kernel.outputscale
        size = size * (1 if prior.inflation is None else prior.inflation)
        self.of_raw, self.of_warped, self.rates = _arrays(
            terms.subspace.projection(form.subspace),
            terms.metric.projection(form.metric),
            1 / main.rbf.lengthscale[0].expand_as(scaling.span),
        )
        shares, ratios = main.scales() if main.scales else (one, one)
        shares = size * shares * (terms.additive.shares()[0] if form.additive else 1)
        self.shares, self.decays = _arrays(shares, ratios**-2)
        self.alpha = main.tail and float(main.tail())
        self.factors = _arrays(*terms.product.factors()) if form.product else None
        heights, lengths = terms.additive.singles(main)
        self.singles = (
            _arrays(size * heights[:, None], lengths[:, None] ** -2) if form.additive else None
        )
        self.bowl = terms.bowl.coefficients.numpy(force=True) if form.bowl else None
        self.constant, self.reach = float(prior.mean_module(origin.X)), TOLERATED * rounding
        self.warp = _Asinh(prior.warp) if isinstance(prior.warp, AsinhWarp) else None
        points, self.heights, rays = _weighted_points(data, weights)
        self.points, stretch = self._warped(u := self._scaled(points))
        self.rays = stretch * rays / self.width
        self.centres, self.tilts = (
            self._features(u, self.points),
            self._features(rays / self.width, self.rays),
        )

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

    def _warped(self, u: NDArray) -> tuple[NDArray, NDArray | float]:
        """And the warp's slopes."""
        return (u, 1.0) if self.warp is None else self.warp.forward(u)

    def _features(self, u: NDArray, w: NDArray) -> NDArray:
        return np.concatenate([w * self.rates, w @ self.of_warped, u @ self.of_raw], -1)

    def _profile(self, half_squares: NDArray) -> list[NDArray]:
        """`Mixture.derivatives`, up to the second."""
        exponents = half_squares[:, None] * self.decays
        if self.alpha is None:
            terms, first, second = np.exp(-exponents), self.decays, self.decays
        else:
            terms = np.exp(-self.alpha * np.log1p(exponents / self.alpha))
            first = self.decays * self.alpha / (self.alpha + exponents)
            second = first * (1 + 1 / self.alpha)
        return [each @ self.shares for each in (terms, -terms * first, terms * first * second)]

    def _plain(self, x: NDArray) -> tuple[float, NDArray]:
        w, stretch = self._warped(u := self._scaled(x))
        gaps, steps, a = self._features(u, w) - self.centres, w - self.points, self.heights
        k, first, second = self._profile(np.einsum("jf,jf->j", gaps, gaps) / 2)
        if self.factors:
            share, length = self.factors
            pulls = -steps / length**2
            bells = share * np.exp(pulls * steps / 2)
            parts, product = bells / (bells + 1 - share), (bells + 1 - share).prod(-1)
            k, first, second = k * product, first * product, second * product
            a = a - np.einsum("jd,jd->j", parts * pulls, self.rays)
        along = np.einsum("jf,jf->j", gaps, self.tilts)
        terms, by_feature = (
            k * a - first * along,
            (first * a - second * along) @ gaps - first @ self.tilts,
        )
        own, on_warped, on_raw = np.split(by_feature, [len(u), len(u) + self.of_warped.shape[1]])
        value, slope = self.constant + terms.sum(), own * self.rates + self.of_warped @ on_warped
        if self.factors:
            bends = parts * (pulls**2 * (1 - parts) - length**-2)
            slope += terms @ (parts * pulls) - k @ (bends * self.rays)
        if self.singles:
            heights, rates = self.singles
            bells, tilts = heights * np.exp(-rates * steps**2 / 2), rates * self.rays
            singles = bells * (self.heights[:, None] + tilts * steps)
            value, slope = (
                value + singles.sum(),
                slope + (bells * tilts - singles * rates * steps).sum((0, 1)),
            )
        slope = stretch * slope + self.of_raw @ on_raw
        if self.bowl is not None:
            linear, curvature = self.bowl
            value, slope = value + u @ (linear + curvature * u / 2), slope + linear + curvature * u
        return value, slope / self.width


def transformed_mean(latent: PointMean, output: OutputTransform) -> PointMean:
    """`output.inverse` of `latent`."""
    warp = None if output.warp is None else _Asinh(output.warp)
    y_mean, y_std = float(output.scaling.y_mean), float(output.scaling.y_std)
    gain = 1.0 if output.warp is None else float(output.warp.gain(output.lift))
    y_mean += y_std**2 * float(output.lift) / 2 if output.scaling.logarithmic else 0

    def mean(x: NDArray) -> tuple[float, NDArray]:
        value, slope = latent(x)
        if warp is not None:
            (value,), stretch = warp.inverse(value, gain)
            slope = stretch * slope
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


def _arrays(*tensors: Tensor) -> list[NDArray]:
    return [tensor.numpy(force=True) for tensor in tensors]

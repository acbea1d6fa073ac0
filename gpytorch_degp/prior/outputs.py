"""The map from f to the function that the kernel models."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.dataset import Dataset
from ..data.preparation import composed
from ..kernels.warps import AsinhWarp
from .scaling import Scaling


class OutputWarp(AsinhWarp):
    """An asinh of the standardised values, which maps their range onto itself."""

    def __init__(self, like: Tensor) -> None:
        super().__init__(like.new_tensor([[0], [1]]))

    def on_values(self, values: Tensor, order: int) -> list[Tensor]:
        """`derivatives` for values `(..., N)`."""
        return [term[..., 0] for term in self.derivatives(values[..., None], order)]

    def inverse(self, latent: Tensor, variance: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Its mean, if `latent` has normal noise of that `variance`; and the slope of that."""
        strength, start, first, last = self.arc()
        angle, gain = start + strength * (latent - self.lower) / self.width, self.gain(variance)
        value = self.lower + self.width * (angle.sinh() * gain - first) / (last - first)
        return value, angle.cosh() * gain * strength / (last - first)

    def gain(self, variance: Tensor | float) -> Tensor:
        """The factor by which such noise raises the mean of the sinh."""
        return ((self.strength / self.width) ** 2 * variance / 2).exp()


class OutputTransform(NamedTuple):
    """f = g(z), for the kernel's function z: g undoes any learned warp, the scaling and any log.

    f is the mean of a measurement. So where z has noise with the variance `lift`, g is the mean of
    the plain map over that. For a + b sinh(cz + e) or b exp(cz), b gains exp(c² lift/2).
    """

    scaling: Scaling
    warp: OutputWarp | None
    lift: Tensor | float = 0.0

    @property
    def is_linear(self) -> bool:
        """Whether z is f in other units."""
        return self.warp is None and not self.scaling.logarithmic

    def forward(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """The prepared rows as rows of z, and the learned warp's slope at each; `(..., N)` both."""
        values = (data.values - self.scaling.y_mean * data.value_part) / self.scaling.y_std
        if self.warp is None:
            return values, torch.ones_like(values)
        return composed(data, values, self.warp.on_values)

    def inverse(self, latent: Tensor) -> Tensor:
        """g."""
        return self.linearised(latent)[0]

    def linearised(self, latent: Tensor) -> list[Tensor]:
        """g and g′."""
        scaling = self.scaling
        value, slope = self.warp.inverse(latent, self.lift) if self.warp else (latent, 1)
        value, slope = scaling.y_std * value + scaling.y_mean, scaling.y_std * slope
        if scaling.logarithmic:
            value = (value + scaling.y_variance * self.lift / 2).exp()
            slope = slope * value
        return [value, slope.expand_as(value)]

    @torch.no_grad()
    def written_out(self) -> Callable[..., tuple[Any, Any]]:
        """`linearised` with fixed parameters, for tensors, or with `xp=numpy` for arrays."""
        scaling = self.scaling
        shift, scale, lift = float(scaling.y_mean), float(scaling.y_std), float(self.lift)
        shift += scale**2 * lift / 2 if scaling.logarithmic else 0
        if warp := self.warp:
            offset, height, first, rate, lower = map(float, warp.affine_parts())
            shift, scale = shift + scale * (lower - first / rate), scale / rate
            scale *= float(warp.gain(self.lift))

        def linearised(latent: Any, xp: Any = torch) -> tuple[Any, Any]:
            slope = scale
            if warp:
                angle = (latent - offset) / height
                latent, slope = xp.sinh(angle), scale / height * xp.cosh(angle)
            value = shift + scale * latent
            return (xp.exp(value), xp.exp(value) * slope) if scaling.logarithmic else (value, slope)

        return linearised

"""Monotone maps of each input, smooth on the whole line."""

import math

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import logsigmoid

from ..arrays import ArrayLike, as_points

Limits = dict[str, tuple[float, Tensor | float]]


class InputWarp(torch.nn.Module):
    """A trainable map of each input on its own. Subclasses define `shape`.

    Args:
        X: Points `(n, d)`, such as the data or its two bounds. The warp maps their range
            onto itself.
    """

    lower: Tensor
    width: Tensor

    def __init__(self, X: ArrayLike) -> None:
        super().__init__()
        points = as_points(X, "X").detach()
        lower, upper = points.aminmax(dim=0)
        self.register_buffer("lower", lower)
        self.register_buffer("width", torch.where(upper > lower, upper - lower, 1))

    def forward(self, X: Tensor) -> Tensor:
        """Warp points `(..., d)`."""
        return self.lower + self.width * self.shape((X - self.lower) / self.width)

    def shape(self, u: Tensor) -> Tensor:
        """The warp in units where the data spans [0, 1]."""
        raise NotImplementedError

    def penalty(self) -> Tensor:
        """A weak prior toward no warping, in nats."""
        return self.lower.new_zeros(())

    def limits(self, X: Tensor) -> Limits:
        """Bounds on each parameter, by name, for fitting data at `X`."""
        return {}

    def starts(self, X: Tensor) -> list[dict[str, Tensor]]:
        """Parameter values from which to fit data at `X`."""
        return [{name: value.detach().clone() for name, value in self.named_parameters()}]

    def sharper(self, X: Tensor) -> list[dict[str, Tensor]]:
        """Parameter values just past any `limits` that now hold the warp back."""
        return []


class AsinhWarp(InputWarp):
    """asinh((x − c)/s) for each input: anything from linear to logarithmic.

    c and s are set through two better-conditioned numbers. `strength` is the length of the arc
    of asinh that the data covers: near 0 the warp is linear. `tilt` slides that arc: at 0 the
    warp stretches the middle of the range, and past ±1 it is a logarithm from the lower or the
    upper end, whose slope changes by exp(strength).

    Args:
        X: Points `(n, d)` that give each input's range.
    """

    NEARLY_LINEAR = math.log(0.5)
    STRONGEST = 28.0  # twelve decades
    UNEVEN = 6.0  # nats by which a logarithm must even out an input to be tried as a start

    def __init__(self, X: ArrayLike) -> None:
        super().__init__(X)
        self.log_strength = Parameter(torch.full_like(self.lower, self.NEARLY_LINEAR))
        self.tilt = Parameter(torch.zeros_like(self.lower))

    @property
    def strength(self) -> Tensor:
        return self.log_strength.exp()

    def shape(self, u: Tensor) -> Tensor:
        strength = self.strength
        start = self.tilt * (strength / 2 + 2) - strength / 2
        argument = (1 - u) * start.sinh() + u * (start + strength).sinh()
        return (argument.asinh() - start) / strength

    def penalty(self) -> Tensor:
        return (self.strength + self.tilt.square() / 2).sum()

    def limits(self, X: Tensor) -> Limits:
        """A strength just past its usual limit is on trial, and free. One well past may creep."""
        usual, strength = self._usual_limit(X), self.strength.detach()
        limit = torch.where(strength > 1.01 * usual, self.STRONGEST, usual)
        limit = torch.where(strength > 1.1 * usual, strength + 1, limit)
        return {"log_strength": (-5.0, limit.log()), "tilt": (-2.0, 2.0)}

    def sharper(self, X: Tensor) -> list[dict[str, Tensor]]:
        held = (self.strength / self._usual_limit(X) - 1).abs() < 0.01
        return [{"log_strength": self.log_strength.detach() + 0.05 * held}] if held.any() else []

    def starts(self, X: Tensor) -> list[dict[str, Tensor]]:
        """Nearly linear; and logarithmic for inputs whose points crowd toward one end."""
        linear, evening = torch.full_like(self.lower, self.NEARLY_LINEAR), self._evening(X)
        starts = [{"log_strength": linear, "tilt": torch.zeros_like(linear)}]
        if evening.any():
            log_strength = torch.where(evening != 0, evening.abs().log(), linear)
            starts.append({"log_strength": log_strength, "tilt": evening.sign()})
        return starts

    def _usual_limit(self, X: Tensor) -> Tensor:
        """A warp sharper than the points' spacing singles one out, and is wild just beyond it."""
        return (self._evening(X).abs() + 2).clamp_min(math.log(len(X) + 2))

    def _evening(self, X: Tensor) -> Tensor:
        """The strength of the logarithm that evens out each input, signed as its tilt; or 0."""
        u = (X - self.lower) / self.width
        from_end = torch.stack([u, 1 - u])[:, None].clamp(0, 1)
        strengths = torch.arange(1.0, 25.0, device=X.device, dtype=X.dtype)
        growth = strengths.expm1()[:, None, None]
        slopes = growth / (1 + growth * from_end) / strengths[:, None, None]
        # The extreme point lies at the end by construction, so its slope is no evidence.
        evenness = slopes.log().sum(-2) - slopes.log().amax(-2)
        gain, best = evenness.flatten(0, 1).max(0)
        uneven = (gain > self.UNEVEN) & (u.amax(0) > u.amin(0))
        return torch.cat([strengths, -strengths])[best] * uneven


class KumaraswamyWarp(InputWarp):
    """The Kumaraswamy distribution function 1 − (1 − vᵃ)ᵇ, for each input.

    The data's range is first squeezed to v in about [0.1, 0.9] by a logistic curve, which is
    undone afterwards. So the warp and its slopes are finite everywhere, and a = b = 1 is linear
    to 1% over the data.

    Args:
        X: Points `(n, d)` that give each input's range.
    """

    def __init__(self, X: ArrayLike) -> None:
        super().__init__(X)
        self.log_a = Parameter(torch.zeros_like(self.lower))
        self.log_b = Parameter(torch.zeros_like(self.lower))

    def shape(self, u: Tensor) -> Tensor:
        start, end = self._logit(u.new_zeros(())), self._logit(u.new_ones(()))
        return (self._logit(u) - start) / (end - start)

    def penalty(self) -> Tensor:
        return (self.log_a.square() + self.log_b.square()).sum() / 2

    def limits(self, X: Tensor) -> Limits:
        return {"log_a": (-2.0, 2.0), "log_b": (-2.0, 2.0)}

    def _logit(self, u: Tensor) -> Tensor:
        log_v = logsigmoid(20 * torch.tanh((u - 0.5) / 5))
        log_survival = self.log_b.exp() * _log_one_minus_exp(self.log_a.exp() * log_v)
        return _log_one_minus_exp(log_survival) - log_survival


def _log_one_minus_exp(x: Tensor) -> Tensor:
    near_zero = x > -1
    near, far = torch.where(near_zero, x, -1), torch.where(near_zero, -1, x)
    return torch.where(near_zero, (-near.expm1()).log(), (-far.exp()).log1p())

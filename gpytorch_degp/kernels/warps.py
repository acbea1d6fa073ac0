"""Monotone maps of each input, smooth on the whole line."""

import math
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import logsigmoid

from ..arguments.arrays import ArrayLike, as_points
from ..operators.calculus import elementwise_derivatives


class InputWarp(torch.nn.Module):
    """A trainable map of each input on its own. Subclasses define `shape`.

    Args:
        X: Points `(n, d)`, such as the data or its two bounds. The warp maps their range
            onto itself.
    """

    LIMITS: ClassVar[dict[str, tuple[float, float]]] = {}
    """Bounds on each parameter, by name."""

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

    def derivatives(self, X: Tensor, order: int) -> list[Tensor]:
        """The warp at `X` and its derivatives up to `order`, each `(..., d)`."""
        shape = torch.broadcast_shapes(X.shape, *(p.shape for p in self.parameters()))
        return elementwise_derivatives(self, X.expand(shape), order)

    def penalty(self) -> Tensor:
        """A weak prior toward no warping, in nats."""
        return self.lower.new_zeros(())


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
    LIMITS: ClassVar = {"log_strength": (-5.0, math.log(28)), "tilt": (-2.0, 2.0)}  # 12 decades

    def __init__(self, X: ArrayLike) -> None:
        super().__init__(X)
        self.log_strength = Parameter(torch.full_like(self.lower, self.NEARLY_LINEAR))
        self.tilt = Parameter(torch.zeros_like(self.lower))

    @property
    def strength(self) -> Tensor:
        return self.log_strength.exp()

    def shape(self, u: Tensor) -> Tensor:
        strength, start, first, last = self.arc()
        return (((1 - u) * first + u * last).asinh() - start) / strength

    def derivatives(self, X: Tensor, order: int) -> list[Tensor]:
        if order != 1:
            return super().derivatives(X, order)
        # The usual case, written out, since autograd within autograd is much of a small fit's time.
        # It rounds as autograd does: stored models are ill-conditioned enough to show any change.
        (strength, start, first, last), u = self.arc(), (X - self.lower) / self.width
        argument = (1 - u) * first + u * last
        warped = self.lower + self.width * ((argument.asinh() - start) / strength)
        outer = self.width / strength * (argument.square() + 1).rsqrt()
        return [warped, (outer * last - outer * first) / self.width]

    def penalty(self) -> Tensor:
        """Half the square of a small strength, and twice a large one."""
        log_swell = self.plainly(self.log_strength, self.tilt)[1]
        return (2 * (4 + self.strength.square()).sqrt() - 4 + (log_swell + 1) ** 2 / 50).sum(-1)

    @staticmethod
    def plainly(log_strength: Tensor, tilt: Tensor) -> tuple[Tensor, Tensor]:
        """As a bend c toward a logarithm, and the log of a swell b of the middle.

        The strength is √(c² + b²). In these, the warp passes smoothly through a straight line.
        """
        middle = tilt * (log_strength.exp() / 2 + 2)
        return log_strength.exp() * middle.tanh(), log_strength - middle.cosh().log()

    @staticmethod
    def from_plain(bend: Tensor, log_swell: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `plainly`."""
        strength = bend.hypot(log_swell.exp())
        return strength.log(), (bend / log_swell.exp()).asinh() / (strength / 2 + 2)

    def affine_parts(self) -> tuple[Tensor, ...]:
        """a, b, c, r and l, such that the warp is a + b asinh(c + r(x − l))."""
        strength, start, first, last = self.arc()
        height = self.width / strength
        return self.lower - height * start, height, first, (last - first) / self.width, self.lower

    def arc(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arc's length and start, and asinh's argument at each of its ends."""
        strength = self.strength
        start = self.tilt * (strength / 2 + 2) - strength / 2
        return strength, start, start.sinh(), (start + strength).sinh()


class KumaraswamyWarp(InputWarp):
    """The Kumaraswamy distribution function 1 − (1 − vᵃ)ᵇ, for each input.

    The data's range is first squeezed to v in about [0.1, 0.9] by a logistic curve, which is
    undone afterwards. So the warp and its slopes are finite everywhere, and a = b = 1 is linear
    to 1% over the data.

    Args:
        X: Points `(n, d)` that give each input's range.
    """

    LIMITS: ClassVar = {"log_a": (-2.0, 2.0), "log_b": (-2.0, 2.0)}

    def __init__(self, X: ArrayLike) -> None:
        super().__init__(X)
        self.log_a = Parameter(torch.zeros_like(self.lower))
        self.log_b = Parameter(torch.zeros_like(self.lower))

    def shape(self, u: Tensor) -> Tensor:
        start, end = self._logit(u.new_zeros(())), self._logit(u.new_ones(()))
        return (self._logit(u) - start) / (end - start)

    def penalty(self) -> Tensor:
        return (self.log_a.square() + self.log_b.square()).sum(-1) / 2

    def _logit(self, u: Tensor) -> Tensor:
        log_v = logsigmoid(20 * torch.tanh((u - 0.5) / 5))
        log_survival = self.log_b.exp() * _log_one_minus_exp(self.log_a.exp() * log_v)
        return _log_one_minus_exp(log_survival) - log_survival


def _log_one_minus_exp(x: Tensor) -> Tensor:
    near_zero = x > -1
    near, far = torch.where(near_zero, x, -1), torch.where(near_zero, -1, x)
    return torch.where(near_zero, (-near.expm1()).log(), (-far.exp()).log1p())

"""The default kernel on values and gradients, written out for all pairs of points.

Tables are `(n, n)`, or `(d, n, n)` with an input first. Rows run by kind and then by point: the
values, then the slopes in the first input, and so on. All are in the warped inputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.additive import gaussian_derivatives
from ..kernels.interactions import log_factors
from ..kernels.radial import profile_derivatives
from ..prior.prior import Prior
from ..prior.terms import Form, Terms
from ..prior.terms.term import MainKernel


class Jet(NamedTuple):
    """A function u of the gap Δ between two points, with all that `Changes` needs of it.

    v is the second point's weights on its slopes, and C the block of Q between the points' slopes.
    """

    value: Tensor  # u
    slope: Tensor  # ∇u
    along: Tensor  # v·∇u
    bend: Tensor  # ∇²u v
    pull: Tensor  # C∇u
    trace: Tensor  # tr(C∇²u)

    def times(self, other: Jet) -> Jet:
        u, w = self, other
        value, slope, along, bend, pull, trace = (
            torch.addcmul(u.value * b, w.value, a) for a, b in zip(u, w, strict=True)
        )
        bend.addcmul_(u.slope, w.along).addcmul_(w.slope, u.along)
        # C and its transpose give the same sum over all the pairs.
        return Jet(value / 2, slope, along, bend, pull, trace + 2 * (u.slope * w.pull).sum(0))

    def through(self, h: Tensor, first: Tensor, second: Tensor) -> Jet:
        """h(u), given h and its two derivatives at u."""
        bend = torch.addcmul(first * self.bend, self.slope, second * self.along)
        trace = first * self.trace + second * (self.slope * self.pull).sum(0)
        return Jet(h, first * self.slope, first * self.along, bend, first * self.pull, trace)


class Pairs:
    """k = σ²(a₀ φ(‖Δ/ℓ‖² + ‖VᵀΔ‖²) Πᵢ exp qᵢ(Δᵢ) + Σᵢ κᵢ(Δᵢ)), at warped points `W`.

    `size` is σ², as one number or as one for each pair.
    """

    def __init__(
        self, terms: Terms, form: Form, main: MainKernel, size: Tensor, W: Tensor, V: Tensor
    ) -> None:
        self.main, self.V = main, V
        self.gaps = gaps = W.mT[:, :, None] - W.mT[:, None]
        self.rates = self.main.rbf.lengthscale.view(-1, 1, 1) ** -2
        self.heights = torch.tensordot(V.mT, gaps, 1)  # VᵀΔ
        self.pulls = torch.addcmul(torch.tensordot(V, self.heights, 1), self.rates, gaps)  # AΔ
        self.squares = (self.pulls * gaps).sum(0)
        self.shares = terms.additive.shares()
        self.size = size * self.shares[0] if form.additive else size
        self.profile = profile_derivatives(self.main.profile, self.squares, 3)
        self.share, length = (part.view(-1, 1, 1) for part in terms.product.factors())
        self.logs = log_factors(gaps, self.share, length, 3) if form.product else None
        self.product = self.size * (self.logs[0].sum(0).exp() if self.logs else 1)
        self.singles = None
        if form.additive:  # each (scales, d, n, n)
            weights, lengths = (part[..., None, None] for part in terms.additive.singles(self.main))
            self.singles = gaussian_derivatives(gaps, size * weights, lengths, 3)

    @classmethod
    def of(cls, prior: Prior, W: Tensor, V: Tensor, weights: Tensor | float = 1.0) -> Pairs:
        """For the `prior`'s main kernel, times the `weights` of each pair."""
        main = prior.terms.main(prior.kernel, prior.warp, prior.form)
        return cls(prior.terms, prior.form, main, prior.kernel.outputscale * weights, W, V)

    def matrix(self) -> Tensor:
        """K, whose block for two points is [[k, −∇kᵀ], [∇k, −∇²k]]."""
        d, n, _ = self.gaps.shape
        k, first, second = (self.product * term for term in self.profile[:3])
        slope, other = first * self.pulls, second * self.pulls
        diagonal = first * self.rates
        if self.logs:
            slope.addcmul_(k, self.logs[1]), other.addcmul_(first, self.logs[1])
            diagonal.addcmul_(k, self.logs[2])
        K = k.new_empty(d + 1, n, d + 1, n)
        blocks = K.transpose(1, 2)
        inner = torch.mul(-self.pulls[:, None], other, out=blocks[1:, 1:])
        if self.logs:
            inner.addcmul_(self.logs[1][:, None], slope, value=-1)
        if self.V.numel():
            inner.addcmul_((self.V @ self.V.mT)[..., None, None], first, value=-1)
        if self.singles:
            k, slope = k + self.singles[0].sum((0, 1)), slope + self.singles[1].sum(0)
            diagonal += self.singles[2].sum(0)
        inner.diagonal().sub_(diagonal.permute(1, 2, 0))
        blocks[0, 0], blocks[1:, 0], blocks[0, 1:] = k, slope, -slope
        return K.view((d + 1) * n, -1)


class Changes:
    """For changes δK of the `pairs`' matrix, gives δKα and tr(Q δK)/2, for a symmetric Q.

    Each method returns a table with a column for each of its changes. That holds δKα, and then the
    trace, `(N + 1, changes)`. Nothing in it takes more than n²d² steps for each kind of change.
    """

    def __init__(self, pairs: Pairs, alpha: Tensor, Q: Tensor) -> None:
        (d, n, _), self.pairs = pairs.gaps.shape, pairs
        self.a, self.v = alpha[:n], alpha[n:].view(d, 1, n)
        blocks = Q.view(d + 1, n, d + 1, n).transpose(1, 2)
        self.of_values, self.of_slopes, C = blocks[0, 0], blocks[1:, 0], blocks[1:, 1:].contiguous()
        self.of_bends = C.diagonal().permute(2, 0, 1).contiguous()
        V, t, v = pairs.V, pairs.pulls, self.v
        pulled = (V.mT @ C.view(d, d, -1)).view(d, -1, n, n).unbind(1)
        zero = t.new_zeros(1, 1)
        self.heights = [
            Jet(y, column.view(d, 1, 1), column @ v[:, 0], zero, pull, zero)
            for y, column, pull in zip(pairs.heights, V.mT, pulled, strict=True)
        ]
        bend = pairs.rates * v + (V @ (V.mT @ v[:, 0]))[:, None]
        trace = sum((y.slope * y.pull for y in self.heights), pairs.rates * self.of_bends).sum(0)
        self.half_square = Jet(zero, t, (t * v).sum(0), bend, (C * t).sum(1), trace)
        self.product = None
        if pairs.logs:
            q, bends = pairs.logs[1:3]
            log = Jet(
                zero, q, (q * v).sum(0), bends * v, (C * q).sum(1), (bends * self.of_bends).sum(0)
            )
            self.product = log.through(*[pairs.product] * 3)
        self.kernel, self.steeper = self.radial(pairs.profile[:3]), self.radial(pairs.profile[1:])
        self.leaning = [self.steeper.times(y) for y in self.heights]

    def radial(self, profile: list[Tensor]) -> Jet:
        """The main kernel with another `profile`, given with its two derivatives."""
        if self.product is None:
            return self.half_square.through(*(self.pairs.size * term for term in profile))
        return self.half_square.through(*profile).times(self.product)

    def whole(self, u: Jet) -> Tensor:
        """For the one change δk = u."""
        value, slope, weight = self._applied(u)
        return torch.cat([value.sum(-1), slope.sum(-1).flatten(), weight.sum()[None] / 2])[:, None]

    def each(self, u: Jet, m: Tensor, *derivatives: Tensor) -> Tensor:
        """For each input i, the change δk = u mᵢ(Δᵢ). Any `derivatives` of m left out are zero."""
        value, slope, weight = self._applied(u)
        values, traces = (m * value).sum(-1), m.flatten(1) @ weight.flatten()
        slopes = slope.transpose(0, 1) @ m.permute(1, 2, 0)  # (n, d, d)
        if derivatives:
            first, second = derivatives
            along = first * self.v
            values -= (along * u.value).sum(-1)
            slopes.baddbmm_(u.slope.transpose(0, 1), along.permute(1, 2, 0), alpha=-1)
            own = torch.addcmul(first * value, second * self.v, u.value, value=-1)
            slopes.diagonal(dim1=1, dim2=2).add_(own.sum(-1).mT)
            linear = first * (u.value * self.of_slopes - u.pull)
            traces += (
                torch.addcmul(linear, second * self.of_bends, u.value, value=-0.5).sum((1, 2)) * 2
            )
        return torch.cat([values.mT, slopes.transpose(0, 1).flatten(0, 1), traces[None] / 2])

    def added(self, m: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """For each input i, the change δk = mᵢ(Δᵢ)."""
        values = (m * self.a - first * self.v).sum(-1)
        slopes = (first * self.a - second * self.v).sum(-1).mT.diag_embed()
        traces = (m * self.of_values + 2 * first * self.of_slopes - second * self.of_bends).sum(
            (1, 2)
        )
        return torch.cat([values.mT, slopes.transpose(0, 1).flatten(0, 1), traces[None] / 2])

    def lengthscales(self) -> Tensor:
        """Per unit of each log ℓ."""
        rates, gaps = self.pairs.rates, self.pairs.gaps
        pull = -rates * gaps
        return self.each(self.steeper, pull * gaps, 2 * pull, -2 * rates)

    def directions(self) -> Iterator[Tensor]:
        """Per unit of each entry of V, column by column."""
        one = self.a.new_ones(1, 1, 1).expand_as(self.pairs.gaps)
        return (self.each(u, self.pairs.gaps, one, 0 * self.v) for u in self.leaning)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Per unit of each logit of a share in the product, and of each of its log lengthscales."""
        pairs = self.pairs
        assert pairs.logs
        share, gaps, (q, first, second) = pairs.share, pairs.gaps, pairs.logs[:3]
        rest = (1 - share) * (-q).exp()
        logits = 1 - share - rest, rest * first, rest * (second - first.square())
        return self.each(self.kernel, *logits), self.each(self.kernel, *_widened(gaps, pairs.logs))

    def singles(self) -> tuple[Tensor, Tensor]:
        """Per unit of the log of each input's own weight, and lengthscale, `(scales, N + 1, d)`."""
        assert self.pairs.singles
        scales = list(zip(*self.pairs.singles, strict=True))
        weights = [self.added(*each[:3]) for each in scales]
        lengths = [self.added(*_widened(self.pairs.gaps, each)) for each in scales]
        return torch.stack(weights), torch.stack(lengths)

    def moved(self, shifts: Tensor) -> Tensor:
        """For each input, that of moving the points in it by their `shifts`, `(n, d)`."""
        pairs = self.pairs
        c = shifts.mT[:, :, None] - shifts.mT[:, None]
        rates = c * pairs.rates
        found = self.each(self.steeper, rates * pairs.gaps, rates, 0 * self.v)
        for u, column in zip(self.leaning, pairs.V.mT, strict=True):
            found += self.each(u, c) * column
        if pairs.logs:
            found += self.each(self.kernel, *(c * term for term in pairs.logs[1:]))
        if pairs.singles:
            found += self.added(*(c * term.sum(0) for term in pairs.singles[1:]))
        return found

    def _applied(self, u: Jet) -> tuple[Tensor, Tensor, Tensor]:
        """Each pair's part of Kα, for values and for slopes, and of tr(QK), if u is the kernel."""
        if id(u) not in (known := vars(self).setdefault("_known", {})):
            weight = self.of_values * u.value + 2 * (self.of_slopes * u.slope).sum(0) - u.trace
            known[id(u)] = u, (self.a * u.value - u.along, self.a * u.slope - u.bend, weight)
        return known[id(u)][1]


def _widened(gaps: Tensor, m: list[Tensor] | tuple[Tensor, ...]) -> list[Tensor]:
    """The change of m(Δ/λ) per unit of log λ, and two derivatives of that, from m's three."""
    return [-torch.addcmul(p * m[p], gaps, m[p + 1]) for p in range(3)]

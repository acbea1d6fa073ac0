"""The default kernel between a few new points and the data, in a few dozen steps.

The general path spends milliseconds in Python before it does any arithmetic, and optimisers call
it thousands of times. These formulas take tensors, or the quicker NumPy arrays for one point.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor

from ..data.dataset import Dataset
from ..kernels.covariance import Pairing
from ..kernels.radial import is_in_forward_mode
from ..kernels.warps import AsinhWarp
from ..operators.rows import Rows, piece_size
from ..prior.means import is_constant
from ..prior.prior import Prior
from .smoothing import FLOOR, TOLERATED

Array = Any
"""A tensor or a NumPy array."""

PointMean = Callable[[NDArray], tuple[float, NDArray]]
"""From a point, `(d,)`, to the value and the gradient there."""

LATTICE = 2.0**-12  # of the range; a trapezoid misses about the cube of that
TABLES = 16  # as large as the gaps, that `_pairs` holds at once
TERMS = {"additive", "rough", "subspace", "bowl", "tail", "metric", "product"}


def is_written_out(prior: Prior, data: Dataset) -> bool:
    """Whether `WrittenOut` serves: for a scaled RBF with any of `TERMS`, on data up to order 1."""
    kernel, form = prior.kernel, prior.form
    return (
        type(kernel) is ScaleKernel
        and type(kernel.base_kernel) is RBFKernel
        and kernel.active_dims is None
        and TERMS.issuperset(form.used)
        and (prior.warp is None or type(prior.warp) is AsinhWarp)
        and is_constant(prior.mean_module)
        and len(data) > 0
        and data.max_order <= 1
        and not data.has_sums
        and prior.discrete is None
        and prior.input_map is None
        and not (prior.odd or (form.subspace and (form.metric or prior.warp)))
    )


def crossing(prior: Prior, data: Dataset, is_traced: bool = False) -> Callable[[Rows], Tensor]:
    """From rows to their covariances with the data; for values, written out if that is quicker."""
    general = partial(prior.covariance.cross, blocks=data.blocks)
    quick = WrittenOut(prior, data) if is_written_out(prior, data) and not is_traced else None
    if not (quick and quick.has_single_inputs):  # the general way is then a few matrix products
        return general
    return lambda at: quick.cross(at.X) if at.are_values and at.width == 1 else general(at)


class _Pairs(NamedTuple):
    """k = ψ(h) exp q + Σᵢ κᵢ at gaps Δ, `(..., d)`, in the warped inputs. Here h = ΔᵀAΔ/2."""

    value: Array  # (..., 1)
    slope: Array  # ∇k
    ends: list[Array]  # ψ exp q, and the same with ψ′ and ψ″; each (..., 1)
    of_h: Array  # ∇h
    of_q: Array  # ∇q, or `None` without a product
    diagonal: Array  # the part of ∇²k that q and κ add in single inputs, or 0


class WrittenOut:
    """Covariances under a prior; and once it is `weighted`, a posterior's mean."""

    xp: Any = torch
    weights: list[Array]
    rounding: float

    @torch.no_grad()
    def __init__(self, prior: Prior, data: Dataset) -> None:
        scaling, terms, form = prior.scaling, prior.terms, prior.form
        origin, one = Rows(scaling.lower[None]), scaling.span.new_ones(1)
        self.lower, self.span, self.width = scaling.lower, scaling.span, scaling.width
        self.start, self.constant = scaling(origin).X[0], float(prior.mean_module(origin.X))
        self.bowl = list(terms.bowl.coefficients) if form.bowl else []
        self.warp = list(prior.warp.affine_parts()) if isinstance(prior.warp, AsinhWarp) else []

        main = terms.main(prior.kernel, prior.warp, form)
        size = prior.kernel.outputscale * (1 if prior.inflation is None else prior.inflation)
        self.variance, self.rates = float(size), main.rbf.lengthscale[0] ** -2
        self.V = terms.projection(form)
        shares, ratios = main.scales() if main.scales else (one, one)
        shares = size * shares * (terms.additive.shares()[0] if form.additive else 1)
        self.scales = list(zip(shares.tolist(), (ratios**-2).tolist(), strict=True))
        self.alpha = main.tail and float(main.tail())
        share, length = terms.product.factors()
        self.factors = [share, -(length**-2)] if form.product else []
        heights, lengths = terms.additive.singles(main)
        self.singles = [size * heights, -(lengths**-2)] if form.additive else []
        self.has_single_inputs = bool(self.factors or self.singles)

        self.centres, self.stretch = map(_by_input, self._warped(data.points))
        self.places = data.point * (data.dim + 1) + data.axes + 1
        self.along = ((data.orders == 1) & (data.axes < 0)).nonzero()[:, 0]
        self.along_points = data.point[self.along]
        self.rays = data.rays[data.directions[self.along].flatten() - data.dim]

    @torch.no_grad()
    def weighted(self, weights: Tensor, rounding: float) -> WrittenOut:
        """For a posterior mean that has these `weights` on the rows, and that `rounding` error."""
        own, table = copy.copy(self), self._tabled(weights)
        own.weights = [_by_input(part) for part in (table[:, :1], table[:, 1:] * self.stretch)]
        own.rounding = rounding
        return own

    def mean(self, X: Array) -> Array:
        """The prior's, `(..., d)` → `(...)`, or a number."""
        if not self.bowl:
            return self.constant
        u, (linear, curvature) = self._scaled(X), self.bowl
        return self.constant + (u * (linear + curvature * u / 2)).sum(-1)

    def cross(self, X: Tensor) -> Tensor:
        """The covariances of the values at `X`, `(..., d)`, with the data's rows, `(..., N)`."""
        if X.ndim == 2 and len(X) > self._most_points:
            return torch.cat([self.cross(piece) for piece in X.split(self._most_points)])
        return self._at_rows(_applied(partial(self._table, curved=X.requires_grad), X))

    def among(self, X: Tensor) -> Tensor:
        """Those of the values with each other, `(..., q, d)` → `(..., q, q)`."""
        return _applied(self._matrix, X)

    def block(self, a: Rows, b: Rows, pairing: Pairing) -> Tensor:
        """`Covariance.block` for rows up to first order."""
        (w, idle, u), (w_b, idle_b, v) = self._operators(a), self._operators(b)
        if pairing is Pairing.DIAGONAL:
            gaps = (w - w_b)[..., None, :]
        else:
            gaps = w[..., :, None, None, None, :] - w_b[..., None, None, :, None, :]
            idle, u = (part[..., None, None, :] for part in (idle, u))
            idle_b, v = (part[..., None, None, :, :, :] for part in (idle_b, v))
        pairs = self._pairs(gaps)
        found = idle * (idle_b * pairs.value - (v * pairs.slope).sum(-1, keepdim=True))
        found = found[..., 0] + ((u * self._pulled(pairs, idle_b, v)).sum(-1) if a.slots else 0)
        return pairing.left(found) if pairing is Pairing.DIAGONAL else found

    def point_mean(self) -> PointMean:
        """`steady_mean` in NumPy."""
        own = copy.copy(self)
        vars(own).update({name: _numpy(part) for name, part in vars(self).items()}, xp=np)
        return own.steady_mean

    def steady_mean(self, X: Array) -> tuple[Array, Array]:
        """The posterior mean at `X`, `(..., d)`, and its gradient."""
        if not self.rounding:
            return self.plain_mean(X)
        return self._steadied(self.plain_mean, X, TOLERATED * self.rounding)

    def steady_variance(self, X: Tensor, solve: Callable[[Tensor], Tensor]) -> Tensor:
        """The posterior's, where `solve` multiplies by the inverse of the data's covariance."""

        def plain(X: Tensor) -> tuple[Tensor, Tensor]:
            table, gradient = self._table(X)
            weights = solve((cross := self._at_rows(table)).flatten(0, -2)).view_as(cross)
            left = self.variance - torch.linalg.vecdot(cross, weights)
            return left, -2 * gradient(self._tabled(weights))

        return self._steadied(plain, X, FLOOR * self.variance)[0]

    def _steadied(self, function: Callable, X: Array, tolerance: float) -> tuple[Array, Array]:
        """`function` gives values and gradients, whose rounding error would ruin a line search.

        So the value is that of the nearest node of a lattice, plus the integral of the gradient
        from there, by a trapezoid; unless that changes it by more than the `tolerance`.
        """
        step = LATTICE * self.span
        node = self.lower + step * self.xp.round((X - self.lower) / step)
        (value, at_node), (slope, first) = function(self.xp.stack([X, node]))
        steady = at_node + ((first + slope) * (X - node)).sum(-1) / 2
        return self.xp.where(abs(steady - value) <= tolerance, steady, value)[()], slope

    def plain_mean(self, X: Array) -> tuple[Array, Array]:
        """`steady_mean`, with its rounding error as it comes."""
        (w, stretch), (heights, rays) = self._warped(X), self.weights
        pairs = self._pairs(w[..., None, :] - self.centres)
        slope = stretch * self._pulled(pairs, heights, rays).sum(-2)
        if self.bowl:
            slope = slope + (self.bowl[0] + self.bowl[1] * self._scaled(X)) / self.width
        return self.mean(X) + self._shift(pairs), slope

    def values(self, X: Tensor) -> Tensor:
        """`plain_mean` without its gradient, `(n, d)` → `(n,)`."""
        pieces = self._warped(X)[0][:, None].split(self._most_points)
        shifts = [self._shift(self._pairs(w - self.centres, curved=False)) for w in pieces]
        return self.mean(X) + torch.cat(shifts)

    @property
    def _most_points(self) -> int:
        """Whose tables stay in the cache."""
        return piece_size(TABLES * self.centres.numel(), self.centres.device)

    def _shift(self, pairs: _Pairs) -> Array:
        """Of the mean from the prior's, by the data."""
        heights, rays = self.weights
        return ((heights * pairs.value).sum(-1) - (rays * pairs.slope).sum(-1)).sum(-1)

    def _table(self, X: Tensor, curved: bool = True) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """With the value and the gradient at each of the data's points, `(..., n, 1 + d)`.

        Its own gradient, which comes second, needs `curved`.
        """

        def gradient(of_table: Tensor) -> Tensor:
            rays = of_table[..., 1:] * self.stretch
            return stretch * self._pulled(pairs, of_table[..., :1], rays).sum(-2)

        w, stretch = self._warped(X)
        pairs = self._pairs(w[..., None, :] - self.centres, curved)
        return torch.cat([pairs.value, pairs.slope * -self.stretch], -1), gradient

    def _matrix(self, X: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        w, stretch = self._warped(X)
        value, slope, *_ = self._pairs(w[..., None, :] - w[..., None, :, :])
        return value[..., 0], lambda G: stretch * ((G + G.mT)[..., None] * slope).sum(-2)

    def _at_rows(self, table: Tensor) -> Tensor:
        rows = table.flatten(-2).index_select(-1, self.places)
        if not len(self.along):
            return rows
        slopes = table[..., 1:].index_select(-2, self.along_points)
        return rows.index_copy(-1, self.along, (slopes * self.rays).sum(-1))

    def _tabled(self, rows: Tensor) -> Tensor:
        """The transpose of `_at_rows`."""
        n, d = self.centres.shape
        table = rows.new_zeros(*rows.shape[:-1], n * (1 + d))
        table = table.index_add_(-1, self.places, rows.index_fill(-1, self.along, 0))
        table = table.unflatten(-1, (n, 1 + d))
        if len(self.along):
            table[..., 1:].index_add_(
                -2, self.along_points, rows[..., self.along, None] * self.rays
            )
        return table

    def _operators(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        """The warped points, and each operator's weights on the value and the gradient there."""
        w, stretch = self._warped(rows.X)
        ray = rows.slots[0].ray if rows.slots else w.new_zeros(1, 1, 1)
        return w, rows.value_part()[..., None], ray * stretch[..., None, :]

    def _scaled(self, X: Array) -> Array:
        return self.start + (X - self.lower) / self.width

    def _warped(self, X: Array) -> tuple[Array, Array]:
        """And its slopes."""
        if not self.warp:
            return self._scaled(X), 1 / self.width
        offset, height, first, rate, lower = self.warp
        argument = first + rate * (self._scaled(X) - lower)
        slopes = height * rate / self.width * (1 + argument * argument) ** -0.5
        return offset + height * self.xp.arcsinh(argument), slopes

    def _bent(self, steps: Array) -> Array:
        """A times each of them."""
        own = self.rates * steps
        return own + (self.V @ (self.V.T @ steps.mT)).mT if self.V.shape[-1] else own

    def _profile(self, h: Array) -> list[Array]:
        """ψ, ψ′ and ψ″, as `Mixture.derivatives` has them."""
        found: list[Array] = []
        for share, decay in self.scales:
            if self.alpha is None:
                value, first, second = share * self.xp.exp(-decay * h), -decay, -decay
            else:
                value = share * self.xp.exp(-self.alpha * self.xp.log1p(decay / self.alpha * h))
                first = -self.alpha / (self.alpha / decay + h)
                second = first * (1 + 1 / self.alpha)
            terms = [value, slope := value * first, slope * second]
            found = [a + b for a, b in zip(found, terms, strict=True)] if found else terms
        return found

    def _pairs(self, gaps: Array, curved: bool = True) -> _Pairs:
        """Without their `diagonal`, unless `curved`."""
        of_h, of_q, diagonal = self._bent(gaps), None, 0
        ends = self._profile((of_h * gaps).sum(-1)[..., None] / 2)
        squares = gaps * gaps / 2 if self.has_single_inputs else 0
        if self.factors:
            share, rate = self.factors
            pulls = rate * gaps
            bells = share * self.xp.exp(rate * squares)
            factors = bells + (1 - share)
            parts, product = bells / factors, factors.prod(-1)[..., None]
            of_q, ends = parts * pulls, [product * end for end in ends]
            diagonal = ends[0] * (of_q * (pulls - of_q) + parts * rate) if curved else 0
        value, slope = ends[0], ends[1] * of_h
        slope = slope if of_q is None else slope + ends[0] * of_q
        for height, rate in zip(*self.singles, strict=True):
            pulls = rate * gaps
            bells = height * self.xp.exp(rate * squares)
            value, slopes = value + bells.sum(-1)[..., None], bells * pulls
            slope = slope + slopes
            diagonal = diagonal + slopes * pulls + bells * rate if curved else 0
        return _Pairs(value, slope, ends, of_h, of_q, diagonal)

    def _pulled(self, pairs: _Pairs, heights: Array, rays: Array) -> Array:
        """The gradient of heights × k − rays·∇k, for each pair."""
        _, slope, (k, first, second), of_h, of_q, diagonal = pairs
        along_h = (of_h * rays).sum(-1)[..., None]
        found = heights * slope - first * self._bent(rays) - diagonal * rays
        if of_q is None:
            return found - second * along_h * of_h
        along_q = (of_q * rays).sum(-1)[..., None]
        found = found - (second * along_h + first * along_q) * of_h
        return found - (first * along_h + k * along_q) * of_q


def _by_input(table: Tensor) -> Tensor:
    """Stored with the points innermost. Results inherit that, and so have long inner loops."""
    return table.t().contiguous().t()


def _numpy(part: Any) -> Any:
    if isinstance(part, list):
        return list(map(_numpy, part))
    return part.numpy(force=True) if isinstance(part, Tensor) else part


def _applied(formula: Callable, X: Tensor) -> Tensor:
    """The first result of `formula(X)`. The second is its gradient, which beats autograd's."""
    return formula(X)[0] if is_in_forward_mode(X) else _WithGradient.apply(formula, X)


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Callable, X: Tensor) -> Tensor:
        ctx.save_for_backward(X)
        ctx.formula, (result, ctx.gradient) = formula, formula(X)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        # For a second derivative, the gradient needs a graph of its own.
        gradient = ctx.formula(*ctx.saved_tensors)[1] if torch.is_grad_enabled() else ctx.gradient
        return None, gradient(grad)

"""The loss with its average information, a Hessian that needs no further factorisation.

That is H = UᵀK⁻¹U/2σ², where column i of U is (∂K/∂θᵢ)K⁻¹r, and the mean and the scale are
projected out (Gilmour, Thompson and Cullis 1995).
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple
from weakref import proxy

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor

from ..kernels.radial import Mixture
from ..solvers.blocked import inverse
from ..solvers.cholesky import NUGGET, factorise, log_determinant, unwhiten, whiten
from ..solvers.solver import Evidence
from .levels import LevelChanges, Levels, Parts
from .objective import Objective
from .pairs import Changes, Pairs
from .problem import Fit

MOST_ROWS = 3500  # past this, the tables of pairs take too much memory
# Rows of a table that is mostly missing, up to which it still beats L-BFGS-B: for values alone, and
# with slopes.
SMALL = 300, 700
MISSING = 1e40  # the variance of a row that the table has, and the data lacks
PRIOR_STEPS = 6  # for which one Hessian of the priors will do, as most are normal
STEP = 1e-4  # for central differences of what is cheap and smooth
FINE_STEP = 1e-6  # for a curvature that is huge in some directions, and slight in others
FLATTEST = 1e-2  # curvature, as that of a prior whose standard deviation is ten
MOST_LEVERAGE = 0.98  # past this, one Newton step is no guide
WRITTEN_OUT = {"tail", "metric", "product", "additive", "rough", "subspace", "bowl"}

Derive = Callable[[], tuple[NDArray, NDArray]]
"""Gives the gradient, `(p,)`, and the Hessian, `(p, p)`."""


class _Shape(NamedTuple):
    """What the parameters make of the data and of the kernel, each with any batch dimension."""

    points: Tensor  # (n, d), warped
    log_stretch: Tensor  # (n, d): the warp's slopes
    latent: Tensor  # (N,)
    noise: Tensor  # (N,)
    V: Tensor  # (d, rank)
    weights: Tensor  # as for `Mixture`
    ratios: Tensor
    alpha: Tensor
    related: Tensor  # as from `Discrete.weights`


class _Factored(NamedTuple):
    shape: _Shape
    pairs: Pairs
    parts: Parts | None  # with discrete columns
    stretch: Tensor  # of each row of the table
    noise: Tensor  # the same, in the warped inputs
    L: Tensor
    nugget: Tensor
    white: Tensor  # the data and the linear terms, times L⁻ᵀ


class _Sensitivity(NamedTuple):
    """How the hyperparameters move the fit. The tables are times L⁻ᵀ."""

    L: Tensor
    linear: Tensor  # (c, N): the terms that are solved for
    Z: Tensor  # (p, N): the Hessian is ZZᵀ, plus that of the priors
    hessian: Tensor

    def leverage(self, rows: Tensor) -> float:
        """The mean share of each row's held-out error that the hyperparameters would take up."""
        unit = self.L.new_zeros(len(rows), len(self.L)).scatter_(1, rows[:, None], 1)
        own, basis = whiten(unit, self.L), torch.linalg.qr(self.linear.mT).Q
        own = torch.nn.functional.normalize(own - own @ basis @ basis.mT)
        curvatures, axes = torch.linalg.eigh(self.hessian.nan_to_num())
        shares = (own @ self.Z.mT @ axes).square() / curvatures.abs().clamp_min(FLATTEST)
        return float(shares.sum(-1).mean().nan_to_num().clamp_max(MOST_LEVERAGE))


class Informed(Objective):
    """For an RBF or the default kernel, on values and first partials, as one dense table."""

    _state: _Factored
    _steps = 0
    _lowest: tuple[float, Derive, bytes] | None = None

    def applies(self) -> bool:
        data, prior = self.likelihood.data, self.prior
        kernel, form, size = prior.kernel, prior.form, len(data.points) * (data.dim + 1)
        if not (type(kernel) is ScaleKernel and type(rbf := kernel.base_kernel) is RBFKernel):
            return False
        limits = kernel.raw_outputscale_constraint, rbf.raw_lengthscale_constraint
        return (
            self.likelihood.is_dense
            and not prior.noise.module.follows_kernel
            and 0 < size <= min(max(3 * len(data), SMALL[data.max_order > 0]), MOST_ROWS)
            and bool(((data.orders == 0) | (data.axes >= 0)).all())
            and len(self._places.unique()) == len(data)
            and all(each.lower_bound == 0 and each.upper_bound.isinf() for each in limits)
            and kernel.active_dims is None
            and rbf.lengthscale.numel() == data.dim
            and WRITTEN_OUT.issuperset(form.used)
            and not (form.subspace and (form.metric or prior.warp))
            and prior.input_map is None
            and self.is_simple
        )

    def at(self, theta: NDArray, member: int) -> tuple[float, Derive]:
        """The loss of one of the starts at `theta`, which is infinite if K breaks down."""
        if (
            self._lowest
            and self._lowest[2] == theta.tobytes()
            and self.best[member].loss == self._lowest[0]
        ):
            return self._lowest[:2]  # a search starts from the best of those that were screened
        self.problem.progress.count(1)
        point = self.likelihood.data.values.new_tensor(theta).requires_grad_()
        try:
            with torch.enable_grad():
                loss, solved = self.using(point, self._loss)
        except torch.linalg.LinAlgError:
            return math.inf, lambda: (0 * theta, np.eye(len(theta)))
        value = float(loss.detach().nan_to_num(math.inf, math.inf, math.inf))
        self.keep(member, value, theta, solved)
        # `_lowest` keeps this. A cycle through it would keep the factor after the search.
        weak: Any = proxy(self)
        derive = cache(partial(Informed._derived, weak, member, point, loss, solved, self._state))
        if self._lowest is None or value < self._lowest[0]:
            self._lowest = value, derive, theta.tobytes()
        return value, derive

    def first_losses(self) -> NDArray:
        return np.array([self.at(theta, i)[0] for i, theta in enumerate(self.theta)])

    def result(self, member: int, converged: bool = False) -> Fit:
        """With the `leverage` at its last step."""
        leverage = self.starts[member].leverage
        if member in self._sensitivities and self.likelihood.pooled is None:
            values = self._places[self.likelihood.data.orders == 0]
            leverage = self._sensitivities[member].leverage(values)
        return replace(super().result(member, converged), leverage=leverage)

    @cached_property
    def _sensitivities(self) -> dict[int, _Sensitivity]:
        return {}

    @cached_property
    def _places(self) -> Tensor:
        """Each row's number in the table."""
        data = self.likelihood.data
        return (data.axes + 1) * len(data.points) + data.point

    def _tabled(self, rows: Tensor, missing: float = 0.0) -> Tensor:
        data = self.likelihood.data
        table = rows.new_full((*rows.shape[:-1], len(data.points) * (data.dim + 1)), missing)
        return table.index_copy(-1, self._places, rows)

    @cached_property
    def _levels(self) -> Levels | None:
        if (discrete := self.prior.discrete) is None:
            return None
        data = self.likelihood.data
        quadratic = self._tabled(self._tabled(discrete.quadratic.among(data.blocks)).mT)
        return Levels.of(data.points, discrete.axes, quadratic)

    def _shape(self) -> _Shape:
        prior, data = self.prior, self.likelihood.data
        terms, form, X, one = prior.terms, prior.form, data.points, data.points.new_ones(1)
        main, related = terms.main(prior.kernel, prior.warp, form), one
        if prior.discrete is not None and self._levels:
            X, related = prior.discrete.hidden(X), prior.discrete.weights(self._levels.examples)
        W, stretch = prior.warp.derivatives(X, 1) if prior.warp else (X, one)
        latent, noise = prior.output.forward(data)[0], prior.row_noise(data, prior.covariance)
        profile = *(main.scales() if main.scales else (one, one)), main.tail() if main.tail else one
        V = terms.projection(form)
        return _Shape(W, stretch.log().expand_as(W), latent, noise, V, *profile, related)

    def _evidence(self, vectors: Tensor) -> Evidence:
        with torch.no_grad():
            prior, shape, parts = self.prior, self._shape(), None
            stretch = torch.nn.functional.pad(shape.log_stretch, (1, 0)).mT.flatten().exp()
            if self._levels:
                parts = Parts(prior, self._levels, shape.related, shape.points, shape.V, stretch)
            pairs = parts.main if parts else Pairs.of(prior, shape.points, shape.V)
            noise, K = self._tabled(shape.noise, MISSING) / stretch**2, (parts or pairs).matrix()
            L, nugget = factorise(K, noise, K.diagonal().clone(), NUGGET)
            logdet = log_determinant(L) + 2 * stretch.log().sum()
        pooled = self.likelihood.pooled
        white = whiten(self._tabled(vectors if pooled is None else pooled) / stretch, L)
        self._state = _Factored(shape, pairs, parts, stretch, noise, L, nugget, white.detach())
        count, gram = vectors.shape[-1], white @ white.mT
        gram = gram if pooled is None else gram.trace()[None, None]
        return Evidence(logdet - (len(L) - count) * math.log(MISSING), gram, count)

    def _derived(
        self, member: int, point: Tensor, loss: Tensor, solved: Tensor, state: _Factored
    ) -> tuple[NDArray, NDArray]:
        variance, L, white = solved[0], state.L, state.white
        # The gradient needs each pooled column. For the Hessian, their sum will do.
        columns, linear = white.tensor_split([len(white) + 1 - len(solved)])
        alphas = unwhiten(residuals := columns - solved[1:] @ linear, L)
        alpha, residual = alphas.sum(0), residuals.sum(0)
        Q = inverse(L[None])[0].addmm_(alphas.mT, alphas, alpha=-1 / float(variance)).tril_()
        Q = Q + Q.mT
        Q.diagonal().mul_(0.5)
        of_noise = Q.diagonal().clone()
        Q.diagonal().mul_(1 + state.nugget)
        changes = (
            Changes(state.pairs, alpha, Q),
            state.parts and LevelChanges(state.parts, alpha, Q),
        )
        table, stretches = self._columns(point.detach(), state, *changes, alpha, of_noise)

        # In the given inputs, a change D of the log stretches changes the signal by DK + KD.
        U, traces, given = table[:-1].mT, table[-1], residuals @ L.mT
        pull = 1 - (alphas * given).sum(0) / variance - of_noise * state.noise
        U = U + stretches * (given.sum(0) - 2 * state.noise * alpha).where(self._is_present, 0)
        if state.parts and self.prior.warp:  # like the noise, its quadratic is not warped
            quadratic = state.parts.quadratic
            pull -= (Q * quadratic).sum(-1)
            U -= stretches * (quadratic @ alpha) + (stretches * alpha) @ quadratic
        Z = whiten(U, L)
        for at in (at for module, at in self._differenced if module is self.prior.warp):
            Z[at] += (stretches[at] * alpha) @ L
        gradient = traces + stretches @ pull.where(self._is_present, 0)
        if loss.requires_grad:
            gradient += torch.autograd.grad(loss, point, materialize_grads=True)[0]
        solved_for = torch.cat([linear, residual[None]]) if self.solves_scale else linear
        basis = torch.linalg.qr(solved_for.mT).Q
        Z = (Z - Z @ basis @ basis.mT) / (2 * variance).sqrt()
        if self._steps % PRIOR_STEPS == 0:
            self._of_prior = self._prior_hessian(point.detach())
        hessian, self._steps = Z @ Z.mT + self._of_prior, self._steps + 1
        if changes[1]:
            hessian = hessian + self._of_mixing(
                point.detach(), changes[1].slopes / state.shape.related
            )
        self._sensitivities[member] = _Sensitivity(L, linear, Z, hessian)
        return gradient.cpu().numpy(), hessian.cpu().numpy()

    @cached_property
    def _is_present(self) -> Tensor:
        return self._tabled(torch.ones_like(self.likelihood.data.values)) > 0

    def _columns(
        self,
        point: Tensor,
        state: _Factored,
        changes: Changes,
        levels: LevelChanges | None,
        alpha: Tensor,
        of_noise: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """The `changes` for each coordinate, `(N + 1, p)`, and those of the log stretches, `(p, N)`."""
        table, slices = alpha.new_zeros(len(alpha) + 1, len(point)), self.coordinates.slices
        stretches, (n, d) = alpha.new_zeros(len(point), len(alpha)), state.shape.points.shape
        direct, others = self._direct(changes, levels, state.shape), self._differenced
        for name in slices.keys() & direct.keys():
            table[:, slices[name]] = direct[name]
        if not others:
            return table, stretches
        steps = point.new_zeros(len(others), len(point))
        for step, (_, at) in zip(steps, others, strict=True):
            step[at] = STEP
        both = self.using(point + torch.cat([steps, -steps]), self._shape)
        slopes = _Shape(*map(partial(_central, len(others)), both, state.shape, strict=True))
        noise = self._tabled(slopes.noise) / state.stretch**2
        # A change of the data counts twice as much as one of the kernel.
        data = math.sqrt(2) * self._tabled(slopes.latent) / state.stretch
        outer = torch.column_stack([noise * alpha - data, noise @ of_noise / 2])
        for i, (module, at) in enumerate(others):
            own = _Shape(*(part[i] for part in slopes))
            if module is self.prior.warp:
                table[:, at] = changes.moved(own.points) + (
                    levels.rbf.moved(own.points) if levels else 0
                )
                stretches[at, n:].view(d, d, n).diagonal().copy_(own.log_stretch)
            elif module is self.prior.terms.subspace:
                table[:, at] = direct["V"] @ own.V.mT.reshape(-1, 1)
            elif module in (self.prior.terms.tail, self.prior.terms.rough):
                table[:, at] = _of_profile(changes, state.shape, own, direct)
            elif levels and module is self.prior.discrete:
                table[:, at] = levels.reweighted(own.related / state.shape.related)
            else:
                table[:, at] = outer[i, :, None]
        return table, stretches

    def _direct(
        self, changes: Changes, levels: LevelChanges | None, shape: _Shape
    ) -> dict[str, Tensor]:
        """By the parameter's name, for those whose coordinates `Changes` knows."""
        kernel, terms, form, name = self.prior.kernel, self.prior.terms, self.prior.form, self._name
        found = {name(kernel.base_kernel, "raw_lengthscale"): changes.lengthscales()}
        whole = changes.whole(changes.kernel)
        if form.additive:
            found["weights"], found["lengths"] = weights, lengths = changes.singles()
            whole = whole + weights.sum((0, 2))[:, None]
            found[name(terms.additive, "logit")] = weights.sum(0) - whole * changes.pairs.shares[1:]
            found[name(terms.additive, "log_lengthscale")] = lengths.sum(0)
        if form.product:
            logits, lengths = changes.factors()
            found[name(terms.product, "logit")] = logits
            found[name(terms.product, "log_lengthscale")] = lengths
        if rank := shape.V.shape[-1]:
            found["V"] = torch.cat(list(changes.directions()), -1)
            found[name(terms.metric, "entries")] = found["V"] / terms.metric.unit.repeat(rank)
        if levels and (discrete := self.prior.discrete):
            lengths = levels.rbf.lengthscales()
            found[name(discrete, "log_lengthscale")] = lengths[:, discrete.continuous]
            whole = levels.reweighted(torch.ones_like(shape.related))
        return found | {name(kernel, "raw_outputscale"): whole}

    def _name(self, module: torch.nn.Module, parameter: str) -> str:
        return self.problem.name(getattr(module, parameter))

    @cached_property
    def _differenced(self) -> list[tuple[torch.nn.Module, slice]]:
        """The other coordinates, by module. A warp's go together, as each moves its own input."""
        prior, found = self.prior, []
        terms: list[Any] = [prior.terms.subspace, prior.terms.tail, prior.terms.rough]
        modules = [prior.warp, prior.output_warp, prior.noise.module, *terms, prior.discrete]
        for module in filter(None, modules):
            for own, parameter in module.named_parameters():
                at = self.coordinates.slices.get(self.problem.name(parameter))
                if at and own != "log_lengthscale":
                    singly = [slice(i, i + 1) for i in range(at.start, at.stop)]
                    found += [(module, part) for part in ([at] if module is prior.warp else singly)]
        return found

    def _of_mixing(self, point: Tensor, slopes: Tensor) -> Tensor:
        """The curvature that the information misses, as K is quadratic in the levels' mixing.

        It is huge where levels are exactly related. `slopes` are the loss's, in their weights.
        """
        discrete: Any = self.prior.discrete
        moving, slopes = torch.zeros_like(point, dtype=torch.bool), slopes.nan_to_num(0, 0, 0)
        for column in discrete.columns:
            moving[self.coordinates.slices.get(self._name(column, column.MIXING), slice(0))] = True
        examples = self._levels and self._levels.examples
        hessian = self._hessian(
            lambda: discrete.weights(examples) * slopes, point, moving, FINE_STEP
        )
        curvatures, axes = torch.linalg.eigh(hessian.nan_to_num())
        return axes * curvatures.clamp_min(0) @ axes.mT

    def _prior_hessian(self, point: Tensor) -> Tensor:
        return self._hessian(self._penalty, point, torch.ones_like(point, dtype=torch.bool), STEP)

    def _hessian(
        self, terms: Callable[[], Tensor], point: Tensor, moving: Tensor, step: float
    ) -> Tensor:
        """Of the sum of the `terms`, from differences of its gradient; zero unless `moving`."""
        axes = torch.ones_like(point).diag()[moving]
        with torch.enable_grad():
            points = torch.cat([point + step * axes, point[None]]).requires_grad_()
            if not (total := self.using(points, terms).sum()).requires_grad:
                return point.new_zeros(len(point), len(point))
            (slopes,) = torch.autograd.grad(total, points)
        hessian = axes.mT @ ((slopes[:-1] - slopes[-1]) * moving) / step
        return (hessian + hessian.mT) / 2


def _central(count: int, both: Tensor, like: Tensor) -> Tensor:
    """The slopes from `count` steps up and as many down."""
    up, down = both.expand(2 * count, *like.shape).split(count)
    return (up - down) / (2 * STEP)


def _of_profile(changes: Changes, at: _Shape, slope: _Shape, direct: dict[str, Tensor]) -> Tensor:
    """For a change of the `Mixture`. A complex step differentiates it with no cancellation."""
    weights, ratios, alpha = (
        torch.complex(a, 1e-20 * b) for a, b in zip(at[-4:-1], slope[-4:-1], strict=True)
    )
    mixture = Mixture(lambda: (weights, ratios), changes.pairs.main.tail and (lambda: alpha))
    profile = [1e20 * term.imag for term in mixture.derivatives(changes.pairs.squares, 2)]
    found = changes.whole(changes.radial(profile))
    if changes.pairs.singles:
        found[:, 0] += (slope.weights / at.weights) @ direct["weights"].sum(-1)
        found[:, 0] += (slope.ratios / at.ratios) @ direct["lengths"].sum(-1)
    return found

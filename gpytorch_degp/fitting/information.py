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

from ..solvers.blocked import inverse
from ..solvers.cholesky import log_determinant, unwhiten, whiten
from ..solvers.solver import Evidence
from .columns import STEP, Columns
from .objective import Objective
from .problem import Fit
from .table import MISSING, Factored, Table, is_tabled, table_places

MOST_ROWS = 3500  # past this, the tables of pairs take too much memory
# Rows of a table that is mostly missing, up to which it still beats L-BFGS-B: for values alone, and
# with slopes.
SMALL = 300, 700
PRIOR_STEPS = 6  # for which one Hessian of the priors will do, as most are normal
FINE_STEP = 1e-6  # for a curvature that is huge in some directions, and slight in others
FLATTEST = 1e-2  # curvature, as that of a prior whose standard deviation is ten
MOST_LEVERAGE = 0.98  # past this, one Newton step is no guide
WRITTEN_OUT = {"tail", "metric", "product", "additive", "rough", "subspace", "bowl"}

Derive = Callable[[], tuple[NDArray, NDArray]]
"""Gives the gradient, `(p,)`, and the Hessian, `(p, p)`."""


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

    _state: tuple[Factored, Tensor]  # with the data and the linear terms, times L⁻ᵀ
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
            and bool(is_tabled(data).all())
            and len(table_places(data).unique()) == len(data)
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
        derive = cache(partial(Informed._derived, weak, member, point, loss, solved, *self._state))
        if self._lowest is None or value < self._lowest[0]:
            self._lowest = value, derive, theta.tobytes()
        return value, derive

    def first_losses(self) -> NDArray:
        return np.array([self.at(theta, i)[0] for i, theta in enumerate(self.theta)])

    def result(self, member: int, converged: bool = False) -> Fit:
        """With the `leverage` at its last step."""
        leverage = self.starts[member].leverage
        if member in self._sensitivities and self.likelihood.pooled is None:
            values = self._table.places[self.likelihood.data.orders == 0]
            leverage = self._sensitivities[member].leverage(values)
        return replace(super().result(member, converged), leverage=leverage)

    @cached_property
    def _sensitivities(self) -> dict[int, _Sensitivity]:
        return {}

    @cached_property
    def _table(self) -> Table:
        return Table(self.prior, self.likelihood.data)

    def _evidence(self, vectors: Tensor) -> Evidence:
        state, pooled = self._table.factored(), self.likelihood.pooled
        rows = self._table.of(vectors if pooled is None else pooled)
        white = whiten(rows / state.stretch, state.L)
        self._state = state, white.detach()
        count, gram = vectors.shape[-1], white @ white.mT
        gram = gram if pooled is None else gram.trace()[None, None]
        logdet = log_determinant(state.L) + 2 * state.stretch.log().sum()
        return Evidence(logdet - (len(state.L) - count) * math.log(MISSING), gram, count)

    def _derived(
        self,
        member: int,
        point: Tensor,
        loss: Tensor,
        solved: Tensor,
        state: Factored,
        white: Tensor,
    ) -> tuple[NDArray, NDArray]:
        variance, L, is_present = solved[0], state.L, self._table.is_present
        # The gradient needs each pooled column. For the Hessian, their sum will do.
        columns, linear = white.tensor_split([len(white) + 1 - len(solved)])
        alphas = unwhiten(residuals := columns - solved[1:] @ linear, L)
        alpha, residual = alphas.sum(0), residuals.sum(0)
        Q = inverse(L[None])[0].addmm_(alphas.mT, alphas, alpha=-1 / float(variance)).tril_()
        Q = Q + Q.mT
        Q.diagonal().mul_(0.5)
        of_noise = Q.diagonal().clone()
        Q.diagonal().mul_(1 + state.nugget)
        changes = Columns(self, state, alpha, Q)
        table, stretches = changes.at(point.detach(), self._table, of_noise)

        # In the given inputs, a change D of the log stretches changes the signal by DK + KD.
        U, traces, given = table[:-1].mT, table[-1], residuals @ L.mT
        pull = 1 - (alphas * given).sum(0) / variance - of_noise * state.noise
        U = U + stretches * (given.sum(0) - 2 * state.noise * alpha).where(is_present, 0)
        if state.parts and self.prior.warp:  # like the noise, its quadratic is not warped
            quadratic = state.parts.quadratic
            pull -= (Q * quadratic).sum(-1)
            U -= stretches * (quadratic @ alpha) + (stretches * alpha) @ quadratic
        Z = whiten(U, L)
        for at in changes.of_warp:
            Z[at] += (stretches[at] * alpha) @ L
        gradient = traces + stretches @ pull.where(is_present, 0)
        if loss.requires_grad:
            gradient += torch.autograd.grad(loss, point, materialize_grads=True)[0]
        solved_for = torch.cat([linear, residual[None]]) if self.solves_scale else linear
        basis = torch.linalg.qr(solved_for.mT).Q
        Z = (Z - Z @ basis @ basis.mT) / (2 * variance).sqrt()
        if self._steps % PRIOR_STEPS == 0:
            self._of_prior = self._prior_hessian(point.detach())
        hessian, self._steps = Z @ Z.mT + self._of_prior, self._steps + 1
        if changes.levels:
            hessian += self._of_mixing(point.detach(), changes.levels.slopes / state.shape.related)
        self._sensitivities[member] = _Sensitivity(L, linear, Z, hessian)
        return gradient.cpu().numpy(), hessian.cpu().numpy()

    def _of_mixing(self, point: Tensor, slopes: Tensor) -> Tensor:
        """The curvature that the information misses, as K is quadratic in the levels' mixing.

        It is huge where levels are exactly related. `slopes` are the loss's, in their weights.
        """
        discrete: Any = self.prior.discrete
        moving, slopes = torch.zeros_like(point, dtype=torch.bool), slopes.nan_to_num(0, 0, 0)
        for column in discrete.columns:
            name = self.problem.name(getattr(column, column.MIXING))
            moving[self.coordinates.slices.get(name, slice(0))] = True
        examples = self._table.levels and self._table.levels.examples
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

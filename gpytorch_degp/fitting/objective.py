"""The loss as an optimiser sees it, for a batch of starts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.means import ConstantMean
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import Module

from ..inference.likelihood import Likelihood
from ..prior.hyperpriors import registered_penalty
from ..solvers.cholesky import NUGGET
from ..solvers.solver import Evidence
from .coordinates import Coordinates
from .problem import Fit, Parameters, Problem, derived_buffers

# Of the kernel, relative to the data's; the least is reached if the mean fits exactly. The nugget
# grows with it, and acts as noise. That is 6e-5 of the spread at the usual ceiling, and 1e-3 at the
# highest, which is only for fits whose own errors are far larger.
LEAST_VARIANCE, USUAL_CEILING, HIGHEST_CEILING = 1e-24, 4e4, 1e7


class _Point(NamedTuple):
    loss: float
    theta: NDArray
    solved: Tensor  # the variance, and then the coefficients of the linear terms


class Objective:
    """The loss of each of `starts`, which have one structure.

    The constant mean, the output scale and the factors of rescaled derivatives have closed-form
    optima. Each evaluation takes them, so that the optimiser need not follow the narrow ridges
    they make. Noise levels are then measured against the output scale.

    Args:
        nugget_noise: How much noise the nugget may add, as a share of the values' spread.
        only: The one module whose parameters move, if not all do. The starts share the others.

    Attributes:
        theta: The starts' coordinates, `(b, p)`.
        best: The lowest loss that each has reached, and where.
    """

    def __init__(
        self,
        problem: Problem,
        likelihood: Likelihood,
        starts: list[Fit],
        nugget_noise: float = 0.0,
        only: Module | None = None,
    ) -> None:
        self.problem, self.likelihood, self.starts = problem, likelihood, starts
        model, structure, data = problem.model, starts[0].structure, likelihood.data
        self.view = problem.view(structure.trust)
        self.prior = self.view.prior(structure)
        self._active = problem.switches(structure)
        warps = *model.warp.parameters(), *model.output_warp.parameters()
        self._warp = [problem.name(parameter) for parameter in warps]
        self._level = problem.name(model.likelihood.log_level)
        self._held = self._closed_forms()
        wanted = [nugget_noise**2 / NUGGET, *(self._variance(s.parameters) for s in starts)]
        self._ceiling = min(max(USUAL_CEILING, *wanted), HIGHEST_CEILING)

        if only is not None:
            moving, shared = set(map(problem.name, only.parameters())), starts[0].parameters
            still = {k: value for k, value in self._relative(shared).items() if k not in moving}
            self._held = still | self._held
        self.coordinates = Coordinates(problem, starts[0], set(self._held), list(structure.noisy))
        terms = [term for term, _ in model.terms.used(structure.form)]
        means = model.mean_module, *(t for t in terms if t.has_mean)
        of_means = {problem.name(parameter) for mean in means for parameter in mean.parameters()}
        trained_mean = of_means & self.coordinates.entries.keys()
        derived = derived_buffers(model)
        self._held |= {name: starts[0].parameters[name] for name in map(problem.name, derived)}
        relative = [self.coordinates.read(self._relative(start.parameters)) for start in starts]
        self.theta = torch.stack(relative).cpu().numpy()
        self.best = [_Point(math.inf, theta, data.values[:0]) for theta in self.theta]

        self._own_priors = any(
            module._priors for module in model.modules() if isinstance(module, gpytorch.Module)
        )
        has_modules = self.prior.input_map or any(term._modules for term in terms)
        self.is_simple = not (self._own_priors or trained_mean or has_modules)
        self._batched = likelihood.takes_batches and model.has_default_kernel and self.is_simple
        self._sources = [source.rows(data) for source, _ in structure.trust.rescaled]
        self._trend = None
        if not trained_mean:
            with torch.no_grad():
                self._trend = problem.call(self._mean_and_basis, self._held, self._active)

    def __call__(
        self, theta: NDArray, members: NDArray, gradient: bool = True
    ) -> tuple[NDArray, NDArray]:
        """For the starts numbered `members`, the losses at `theta`, `(b, p)`, and their gradients.

        A loss is infinite where the covariance breaks down.
        """
        self.problem.progress.count(len(members))
        together = self._batched and len(members) > 1
        parts = [self._evaluate(theta, members, gradient)] if together else [None]
        if parts[0] is None:
            parts = [self._evaluate(*one, gradient) for one in zip(theta, members, strict=True)]
        failed = np.full(1, np.inf), np.zeros((1, theta.shape[1]))
        losses, slopes = zip(*(part or failed for part in parts), strict=True)
        return np.concatenate(losses), np.concatenate(slopes)

    @torch.no_grad()
    def result(self, member: int, converged: bool = False) -> Fit:
        """The best that a start has reached."""
        start, (loss, theta, solved) = self.starts[member], self.best[member]
        if math.isinf(loss):
            return start
        found = start.parameters | self._held
        found |= self.coordinates.parameters(solved.new_tensor(theta))
        variance, coefficients = solved[0], solved[1:]
        if self._scale:
            found[self._scale] = self._raw_scale(variance)
            found[self._level] = found[self._level] + self._active * variance.log() / 2
        if self._constant and self._has_values:
            found[self._constant] = found[self._constant] + coefficients[-1]
        trust = start.structure.trust
        shares = zip(trust.rescaled, coefficients.tolist(), strict=False)
        rescaled = tuple((source, factor / (1 - share)) for (source, factor), share in shares)
        structure = replace(start.structure, trust=replace(trust, rescaled=rescaled))
        return Fit(structure, found, loss, converged, len(self.coordinates), start.is_held)

    @property
    def solves_scale(self) -> bool:
        return bool(self._scale)

    def using[T](self, point: Tensor, work: Callable[[], T]) -> T:
        """`work()`, while the model has the coordinates `point`, `(..., p)`."""
        parameters = self._held | self.coordinates.parameters(point)
        for name in self._warp if point.ndim > 1 else ():
            if name in self.coordinates.entries:  # to broadcast against points
                parameters[name] = parameters[name][:, None]
        return self.problem.call(work, parameters, self._active)

    def keep(self, member: int, loss: float, theta: NDArray, solved: Tensor) -> None:
        """Note a start's result, if it is its best."""
        if loss < self.best[member].loss:
            self.best[member] = _Point(float(loss), theta.copy(), solved)

    def first_losses(self) -> NDArray:
        """Those of the starts as they are."""
        return self(self.theta, np.arange(len(self.theta)), gradient=False)[0]

    def leader(self) -> Fit:
        """The result with the lowest loss."""
        return self.result(int(np.argmin([point.loss for point in self.best])))

    def _closed_forms(self) -> Parameters:
        """The parameters that evaluations solve for, at the values that they measure from."""
        problem, kernel = self.problem, self.prior.kernel
        mean: Any = self.prior.mean_module
        held: Parameters = {}
        values = self.view.data.values[self.view.data.orders == 0]
        self._has_values = bool(self.likelihood.data.value_part.any())
        self._constant = self._scale = ""
        # A prior on the model as a whole could be about any parameter.
        unowned = any(module._priors for module in (problem.model, problem.model.full))
        if type(mean) is ConstantMean and _is_free(mean, "raw_constant") and not unowned:
            self._constant = problem.name(mean.raw_constant)
            held[self._constant] = values.mean() if len(values) else mean.raw_constant.detach()
        noise = problem.model.likelihood
        fixed_noise = self._active.any() and (noise._priors or not noise.log_level.requires_grad)
        if fixed_noise or unowned or (self.likelihood.data.variances > 0).any():
            return held
        if type(kernel) is ScaleKernel and _is_free(kernel, "raw_outputscale"):
            self._scale = problem.name(kernel.raw_outputscale)
            held[self._scale] = self._raw_scale(values.new_ones(()))
        return held

    def _raw_scale(self, variance: Tensor) -> Tensor:
        """The kernel's raw output scale, for a variance relative to the data's."""
        limits = self.prior.kernel.raw_outputscale_constraint
        return limits.inverse_transform(variance * self.view.relative_size[0] ** 2)

    def _variance(self, parameters: Parameters) -> float:
        """The inverse of `_raw_scale`; 1 unless the output scale is solved for."""
        if not self._scale:
            return 1.0
        scale = self.prior.kernel.raw_outputscale_constraint.transform(parameters[self._scale])
        return float(scale / self.view.relative_size[0] ** 2)

    def _relative(self, parameters: Parameters) -> Parameters:
        """With the noise measured against the output scale, if that is solved for."""
        offset = math.log(max(self._variance(parameters), LEAST_VARIANCE)) / 2
        return parameters | {self._level: parameters[self._level] - offset}

    def _mean_and_basis(self) -> tuple[Tensor, Tensor]:
        """`Prior.trend`, with the constant as one more term if it is solved for."""
        data = self.likelihood.data
        mean, basis = self.prior.trend(data)
        if self._constant and self._has_values:
            basis = torch.cat([basis, data.value_part[None]])
        return mean, basis

    def _evaluate(
        self, theta: NDArray, members: NDArray, gradient: bool
    ) -> tuple[NDArray, NDArray] | None:
        """For a batch or for a single start. `None` if a factorisation fails."""
        point = self.likelihood.data.values.new_tensor(theta).requires_grad_(gradient)

        def work() -> tuple[Tensor, Tensor, Tensor]:
            loss, solved = self._loss()
            if not loss.requires_grad:
                return loss, torch.zeros_like(point), solved
            # Inside the call, as large solvers read the parameters again on the way back.
            return loss, torch.autograd.grad(loss.sum(), point, materialize_grads=True)[0], solved

        with torch.set_grad_enabled(gradient):
            try:
                loss, slope, solved = self.using(point, work)
            except torch.linalg.LinAlgError:
                return None
        theta, members = np.atleast_2d(theta), np.atleast_1d(members)
        table = torch.cat([loss.detach()[..., None], slope], -1).view(len(theta), -1).cpu().numpy()
        failed = ~np.isfinite(table).all(-1)
        losses, slopes = np.where(failed, np.inf, table[:, 0]), table[:, 1:]
        slopes[failed] = 0
        for found in zip(members, losses, theta, solved.view(len(theta), -1), strict=True):
            self.keep(*found)
        return losses, slopes

    def _loss(self) -> tuple[Tensor, Tensor]:
        """The loss up to a constant, `(...)`, and what was solved for, `(..., c)`."""
        latent, slopes = self.prior.output.forward(self.likelihood.data)
        mean, basis = self._trend or self._mean_and_basis()
        own = torch.stack([latent - mean, *(rows * latent for rows in self._sources)], -2)
        vectors = torch.cat([own, basis.expand(*own.shape[:-2], -1, -1)], -2)
        evidence = self._evidence(vectors)
        misfit, coefficients = evidence.least_squares()
        variance = torch.ones_like(misfit)
        if self._scale:
            variance = (misfit.detach() / evidence.count).clamp(LEAST_VARIANCE, self._ceiling)
        loss = evidence.loss(misfit, variance)
        for i, rows in enumerate(self._sources):
            slopes = slopes * (1 - rows * coefficients[..., i, None])
        if self._sources or self.prior.output_warp is not None:
            loss = loss - self.likelihood.log_jacobian(evidence, slopes)
        return loss + self._penalty(), torch.cat([variance[..., None], coefficients.detach()], -1)

    def _evidence(self, vectors: Tensor) -> Evidence:
        return self.likelihood.evidence(self.prior, vectors)

    def _penalty(self) -> Tensor:
        total = self.prior.penalty(self.problem.model.has_default_kernel)
        return total + registered_penalty(self.problem.model) if self._own_priors else total


def _is_free(module: Module, name: str) -> bool:
    """Whether a parameter is trainable, with no prior and no limit but being positive."""
    limits = getattr(module, f"{name}_constraint", None)
    if limits is not None and not (
        name == "raw_outputscale" and limits.lower_bound == 0 and limits.upper_bound.isinf()
    ):
        return False
    return getattr(module, name).requires_grad and not module._priors

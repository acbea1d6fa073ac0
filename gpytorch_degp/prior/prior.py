"""A model's modules, seen as one prior over rows in the user's input units."""

import copy
from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Module

from ..data.dataset import Dataset
from ..data.trust import Oddity
from ..kernels.combinations import Mapped, Scaled, Sum
from ..kernels.covariance import Covariance
from ..kernels.discrete import Discrete
from ..kernels.local import Local
from ..kernels.translate import covariance_of, warped
from ..kernels.warps import AsinhWarp, InputWarp, KumaraswamyWarp
from ..operators.calculus import applied_flat
from ..operators.rows import Rows
from ..solvers.solver import System
from .hyperpriors import (
    LENGTHSCALE_SPREAD,
    MEAN_LENGTHSCALE_SPREAD,
    SINGLE_SPREAD,
    pooled_penalty,
    typical_lengthscale,
)
from .means import Trend, is_constant, mean_of
from .noise import RowNoise
from .outputs import OutputTransform, OutputWarp
from .scaling import Scaling
from .terms import Form, Terms
from .transforms import InputMap


class OptionalWarp(Module):
    """A warp that `fit` may switch on. The switch is part of the `state_dict`."""

    def __init__(self, choice: str | None, scaling: Scaling) -> None:
        super().__init__()
        lower = scaling(Rows(scaling.lower[None])).X
        corners = torch.cat([lower, lower + scaling.span / scaling.width])
        self.name = "kumaraswamy" if choice == "kumaraswamy" else "asinh"
        self.map = (KumaraswamyWarp if choice == "kumaraswamy" else AsinhWarp)(corners)
        self.enabled, self.automatic = choice == self.name, choice == "auto"

    @property
    def chosen(self) -> str | None:
        return self.name if self.enabled else None

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.enabled, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.enabled = bool(state)


@dataclass(frozen=True, eq=False)
class Prior:
    """Means and covariances of the standardised f, and of measurements of it."""

    kernel: Kernel
    mean_module: Module  # a GPyTorch mean, a `Trend` or any smooth module
    warp: InputWarp | None
    terms: Terms
    form: Form
    output_warp: OutputWarp | None
    scaling: Scaling
    noise: RowNoise
    discrete: Discrete | None
    odd: tuple[Oddity, ...] = ()
    is_unbiased: bool = True  # as in `Record`
    input_map: InputMap | None = None
    inflation: Tensor | None = None  # multiplies the kernel

    @property
    def covariance(self) -> Covariance:
        if self.form != Form():
            covariance = self.terms.covariance(self.kernel, self.warp, self.form)
        else:
            covariance = warped(covariance_of(self.kernel), self.warp)
        if self.discrete is not None:
            covariance = self.discrete.covariance(covariance, self.kernel, self.warp)
        covariance = warped(covariance, self.input_map)
        if (inflation := self.inflation) is not None:
            covariance = Scaled(covariance, lambda: inflation)
        if self.scaling.scales_inputs:
            covariance = Mapped(covariance, lambda rows: [self.scaling(rows)], per_input=True)
        return Sum(covariance, self._local()) if self.odd else covariance

    @property
    def output(self) -> OutputTransform:
        if not self.is_unbiased or (self.output_warp is None and not self.scaling.logarithmic):
            return OutputTransform(self.scaling, self.output_warp)
        return OutputTransform(self.scaling, self.output_warp, self.noise.of_values)

    def frozen(self) -> Prior:
        """A copy that needs no gradients, and that later changes to the model leave alone."""
        frozen = copy.deepcopy(self)
        for module in (*vars(frozen).values(), frozen.noise.module):
            if isinstance(module, Module):
                module.requires_grad_(False).eval()
        return frozen

    def inflated(self, factor: Tensor, stated_too: bool) -> Prior:
        """With the kernel and the noise times `factor`, which widens the posterior alone."""
        noise = replace(
            self.noise, inflation=factor, stated_inflation=factor if stated_too else 1.0
        )
        return replace(self, inflation=factor, noise=noise)

    def mean(self, rows: Rows) -> Tensor:
        """`(..., size)`, without any `Trend`."""
        added = sum(term.mean(rows, self.scaling) for term, _ in self.terms.used(self.form))
        if isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(rows.size) + added
        constant = is_constant(self.mean_module)
        return mean_of(self.mean_module, rows if constant else self.scaling.forward(rows)) + added

    def basis(self, rows: Rows) -> Tensor:
        """The `Trend`'s terms, `(..., size, p)`; p = 0 if there is no `Trend`."""
        if not isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(*rows.batch_shape, rows.size, 0)
        return applied_flat(self.mean_module.basis, self.scaling.in_unit_cube(rows))

    def penalty(self, default_kernel: bool) -> Tensor:
        """Minus the log priors of the warps, the terms and the levels, `(*batch,)`, in nats."""
        total = self.scaling.span.new_zeros(1)
        for warp in self.warp, self.output_warp:
            total = total if warp is None else total + warp.penalty()
        if default_kernel:
            typical = typical_lengthscale(self.scaling, self.noise.module.steepness)
            logs = (self.kernel.base_kernel.lengthscale / typical).log()
            total = total + pooled_penalty(logs, LENGTHSCALE_SPREAD, MEAN_LENGTHSCALE_SPREAD)
        parts = [each for term, _ in self.terms.used(self.form) for each in term.penalties()]
        if (discrete := self.discrete) is not None:
            parts.append(discrete.penalty())
            if (logs := discrete.log_lengthscale).numel():
                parts.append(pooled_penalty(logs, SINGLE_SPREAD, 2.0))
        return sum(parts, total[..., 0]) + self.noise.penalty()

    def trend(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """The mean at the rows, `(N,)`, and the `Trend`'s terms, `(p, N)`."""
        if is_constant(self.mean_module) and not any(
            t.has_mean for t, _ in self.terms.used(self.form)
        ):
            # The blocks' rays would take d² numbers.
            mean = self.mean(Rows(data.points.new_zeros(1, data.dim))) * data.value_part
            return mean, mean.new_zeros(0, len(data))
        mean = torch.cat([self.mean(block) for block in data.blocks])
        return mean, torch.cat([self.basis(block) for block in data.blocks]).mT

    def vectors(self, data: Dataset) -> Tensor:
        """The data less the mean, and then the `Trend`'s terms, `(1 + p, N)`."""
        mean, basis = self.trend(data)
        return torch.cat([(self.output.forward(data)[0] - mean)[None], basis])

    def row_noise(self, data: Dataset, covariance: Covariance) -> Tensor:
        """The variance of each row's noise, `(..., N)`."""
        noise = self.noise.of_data(data, covariance)
        if self.output_warp is not None and (stated := data.variances > 0).any():
            return torch.where(stated, noise * self.output.forward(data)[1] ** 2, noise)
        return noise

    def system(self, data: Dataset) -> System:
        """The covariance of `data`, noise included."""
        covariance = self.covariance
        noise = self.row_noise(data, covariance)
        isotropic = self.noise.is_isotropic(data, warped=self.warp is not None)
        terms = (term for term, _ in self.terms.used(self.form))
        modules = self.kernel, *terms, self.warp, self.discrete, self.input_map
        trained = [module for module in modules if module is not None]
        parameters = tuple(p for module in trained for p in module.parameters() if p.requires_grad)
        return System(covariance, data, noise, (*parameters, *data.tracked), isotropic)

    @torch.no_grad()
    def _local(self) -> Local:
        span = self.scaling.span
        centres, neighbours, expected, surprises, lengths = map(
            span.new_tensor, zip(*self.odd, strict=True)
        )
        steps = (neighbours - centres[:, None]) / span
        squares = steps.square().sum(-1, keepdim=True)
        ends = (
            torch.stack([expected, expected + surprises]) - self.scaling.y_mean
        ) / self.scaling.y_std
        ends = ends if self.output_warp is None else self.output_warp.on_values(ends, 0)[0]
        return Local(
            centres, steps / squares / span, (ends[1] - ends[0]).abs(), lengths.min() * span
        )

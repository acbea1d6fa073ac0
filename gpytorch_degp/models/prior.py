"""A model's modules, seen as one prior over rows in the user's input units."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor
from torch.nn import Module, ModuleList

from ..calculus import apply
from ..dataset import Dataset
from ..kernels.combinations import Mapped, Scaled
from ..kernels.covariance import Covariance
from ..kernels.translate import covariance_of, warped
from ..kernels.warps import InputWarp
from ..means import Trend, is_constant, mean_of
from ..rows import Rows, Slot
from ..solvers.cholesky import cholesky, whiten
from ..solvers.solver import Evidence, System
from .noise import Noise
from .scaling import Scaling

WIDE_ROWS = 3000
# The default kernel's log lengthscales are normal about their mean, and that about a typical one.
# Independent priors would pull on the mean d times over.
LENGTHSCALE_SPREAD, MEAN_LENGTHSCALE_SPREAD = 2.0, 4.0


class OptionalWarp(Module):
    """A warp that `fit` may switch on. The switch is part of the `state_dict`."""

    def __init__(self, warp: InputWarp, name: str, enabled: bool, automatic: bool) -> None:
        super().__init__()
        self.map, self.name, self.enabled, self.automatic = warp, name, enabled, automatic

    @property
    def chosen(self) -> str | None:
        return self.name if self.enabled else None

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.enabled, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.enabled = bool(state)


def is_wide(data: Dataset) -> bool:
    """Whether only the span solver is practical, so that defaults must keep to its structure."""
    return len(data.points) < data.dim and len(data) > WIDE_ROWS


def typical_lengthscale(scaling: Scaling) -> Tensor:
    return 0.5 * math.sqrt(len(scaling.span)) * (scaling.span / scaling.width)


@dataclass(eq=False)
class Prior:
    """Means and covariances of (f − y_mean)/y_std."""

    kernel: Kernel
    mean_module: Mean  # or any smooth module
    noise: Noise
    warp: OptionalWarp
    scaling: Scaling
    default_kernel: bool
    inflation: Tensor | None = None  # multiplies the kernel and the learned noise

    @cached_property
    def modules(self) -> ModuleList:
        return ModuleList([self.kernel, self.mean_module, self.noise, self.warp, self.scaling])

    @property
    def covariance(self) -> Covariance:
        covariance = covariance_of(self.kernel)
        if (inflation := self.inflation) is not None:
            covariance = Scaled(covariance, lambda: inflation)
        if self.warp.enabled:
            covariance = warped(covariance, self.warp.map)
        return Mapped(covariance, lambda rows: [self.scaling.forward(rows)], per_input=True)

    def frozen(self, inflation: Tensor | None = None) -> "Prior":
        """A copy that needs no gradients, and that later changes to the model leave alone."""
        frozen = copy.deepcopy(replace(self, inflation=inflation))
        frozen.modules.requires_grad_(False).eval()
        return frozen

    def mean(self, rows: Rows) -> Tensor:
        """`(..., size)`, without any `Trend`."""
        if isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(rows.size)
        constant = is_constant(self.mean_module)
        return mean_of(self.mean_module, rows if constant else self.scaling.forward(rows))

    def basis(self, rows: Rows) -> Tensor:
        """The `Trend`'s terms, `(..., size, p)`; p = 0 if there is no `Trend`."""
        if not isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(*rows.batch_shape, rows.size, 0)
        return rows.flatten(apply(self.mean_module.basis, self.scaling.in_unit_cube(rows)), -3)

    def standardised(self, values: Tensor, value_part: Tensor | float) -> Tensor:
        return (values - self.scaling.y_mean * value_part) / self.scaling.y_std

    def vectors(self, data: Dataset) -> Tensor:
        """The data less the mean, and then the `Trend`'s terms, `(1 + p, N)`."""
        mean = torch.cat([self.mean(block) for block in data.blocks])
        residual = self.standardised(data.values, data.orders == 0) - mean
        return torch.cat([residual[None], torch.cat([self.basis(b) for b in data.blocks]).mT])

    @property
    def learned_noise(self) -> Tensor:
        """The variance at each order, along rays of length `noise_unit`."""
        inflation = 1 if self.inflation is None else self.inflation
        return inflation * self.noise.variances / self.scaling.y_std**2

    def noise_unit(self, data: Dataset) -> Tensor:
        """The steps in each input, `(d,)`, along which slopes are equally noisy."""
        span = self.scaling.span
        if is_wide(data):
            form = self.covariance.radial_form(Rows(data.points[:1], (Slot(span[None, None]),)))
            if form is not None and form.per_input:
                steepness = form.rows.slots[0].ray.flatten()
                return span * steepness.square().mean().sqrt() / steepness
        return span

    def system(self, data: Dataset) -> System:
        learned = self.learned_noise[data.orders] * data.ray_lengths(self.noise_unit(data)) ** 2
        stated = data.variances.nan_to_num() / self.scaling.y_std**2
        noise = torch.where(data.variances.isnan(), learned, stated)
        trained = ModuleList([self.kernel, self.warp]).parameters()
        parameters = tuple(p for p in trained if p.requires_grad)
        return System(self.covariance, data, noise, parameters, self._is_isotropic(data))

    def penalty(self) -> Tensor:
        """Minus the log prior of the hyperparameters, in nats."""
        total = self.warp.enabled * self.warp.map.penalty()
        for module in (self.kernel, self.mean_module):
            for _, owner, prior, value, _ in getattr(module, "named_priors", tuple)():
                total = total - prior.log_prob(value(owner)).sum()
        if self.default_kernel:
            logs = (self.kernel.base_kernel.lengthscale / typical_lengthscale(self.scaling)).log()
            spread = ((logs - logs.mean()) / LENGTHSCALE_SPREAD).square().sum()
            total = total + (spread + (logs.mean() / MEAN_LENGTHSCALE_SPREAD).square()) / 2
        return total

    def _is_isotropic(self, data: Dataset) -> bool:
        if len(data.points) >= data.dim:
            return False  # only the span solver asks
        stated = data.variances[data.orders > 0]
        if not self.noise.active[1]:
            return not (stated > 0).any()
        return is_wide(data) and not self.warp.enabled and bool(stated.isnan().all())


def trend_factor(gram: Tensor) -> Tensor:
    """The Cholesky factor of HᵀK⁻¹H."""
    return cholesky(gram, torch.zeros_like(gram.diagonal()), gram.diagonal().clone())


def misfit(gram: Tensor) -> Tensor:
    """rᵀK⁻¹r for the first vector, less its least-squares fit by the others."""
    if len(gram) == 1:
        return gram[0, 0]
    return gram[0, 0] - whiten(gram[:1, 1:], trend_factor(gram[1:, 1:])).square().sum()


def negative_log_likelihood(evidence: Evidence) -> Tensor:
    return (evidence.logdet + misfit(evidence.gram) + evidence.count * math.log(2 * math.pi)) / 2

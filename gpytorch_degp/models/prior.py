"""A model's modules, seen as one prior over rows in the user's input units."""

import copy
from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import Mean
from torch import Tensor
from torch.nn import Module

from ..calculus import applied_flat
from ..dataset import Dataset
from ..kernels.combinations import Mapped, Scaled
from ..kernels.covariance import Covariance
from ..kernels.discrete import Discrete
from ..kernels.terms import Form, Terms
from ..kernels.translate import covariance_of, warped
from ..kernels.warps import InputWarp
from ..means import Trend, is_constant, mean_of
from ..rows import Rows
from ..solvers.solver import System
from .noise import RowNoise
from .outputs import OutputWarp, composed
from .scaling import Scaling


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


@dataclass(frozen=True, eq=False)
class Prior:
    """Means and covariances of the standardised f, and of measurements of it."""

    kernel: Kernel
    mean_module: Mean  # or any smooth module
    warp: InputWarp | None
    terms: Terms
    form: Form
    output_warp: OutputWarp | None
    scaling: Scaling
    noise: RowNoise
    discrete: Discrete | None
    inflation: Tensor | None = None  # multiplies the kernel

    @property
    def covariance(self) -> Covariance:
        if self.form != Form():
            covariance = self.terms.covariance(self.kernel, self.warp, self.form)
        else:
            covariance = covariance_of(self.kernel)
            covariance = covariance if self.warp is None else warped(covariance, self.warp)
        if self.discrete is not None:
            covariance = self.discrete.covariance(covariance, self.kernel, self.warp)
        if (inflation := self.inflation) is not None:
            covariance = Scaled(covariance, lambda: inflation)
        if self.scaling.scales_inputs:
            return Mapped(covariance, lambda rows: [self.scaling.forward(rows)], per_input=True)
        return covariance

    @property
    def is_linear(self) -> bool:
        """Whether the kernel's function is f in other units, with no warp of the output."""
        return self.output_warp is None and not self.scaling.logarithmic

    def frozen(self) -> "Prior":
        """A copy that needs no gradients, and that later changes to the model leave alone."""
        frozen = copy.deepcopy(self)
        for module in (*vars(frozen).values(), frozen.noise.module):
            if isinstance(module, Module):
                module.requires_grad_(False).eval()
        return frozen

    def inflated(self, factor: Tensor, stated_too: bool) -> "Prior":
        """With the kernel and the noise times `factor`, which widens the posterior alone."""
        noise = replace(
            self.noise, inflation=factor, stated_inflation=factor if stated_too else 1.0
        )
        return replace(self, inflation=factor, noise=noise)

    def mean(self, rows: Rows) -> Tensor:
        """`(..., size)`, without any `Trend`."""
        bowl = rows.totals(self.terms.mean(self.scaling(rows.terms))) if self.form.bowl else 0
        if isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(rows.size) + bowl
        constant = is_constant(self.mean_module)
        return mean_of(self.mean_module, rows if constant else self.scaling.forward(rows)) + bowl

    def basis(self, rows: Rows) -> Tensor:
        """The `Trend`'s terms, `(..., size, p)`; p = 0 if there is no `Trend`."""
        if not isinstance(self.mean_module, Trend):
            return rows.X.new_zeros(*rows.batch_shape, rows.size, 0)
        return applied_flat(self.mean_module.basis, self.scaling.in_unit_cube(rows))

    def latent(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """The rows in the kernel's units, and the output warp's slope at each; `(..., N)` both."""
        values = self.scaling.standardised(data.values, data.value_part)
        if self.output_warp is None:
            return values, torch.ones_like(values)
        return composed(data, values, self.output_warp.on_values)

    def restored(self, latent: Tensor) -> Tensor:
        """Values of f in the user's units, from those of the kernel's function."""
        values = latent if self.output_warp is None else self.output_warp.inverse(latent)
        values = self.scaling.restored(values, 1.0)
        return values.exp() if self.scaling.logarithmic else values

    def trend(self, data: Dataset) -> tuple[Tensor, Tensor]:
        """The mean at the rows, `(N,)`, and the `Trend`'s terms, `(p, N)`."""
        mean = torch.cat([self.mean(block) for block in data.blocks])
        return mean, torch.cat([self.basis(block) for block in data.blocks]).mT

    def vectors(self, data: Dataset) -> Tensor:
        """The data less the mean, and then the `Trend`'s terms, `(1 + p, N)`."""
        mean, basis = self.trend(data)
        return torch.cat([(self.latent(data)[0] - mean)[None], basis])

    def system(self, data: Dataset) -> System:
        """The covariance of `data`, noise included."""
        covariance = self.covariance
        noise = self.noise.of_data(data, covariance)
        if self.output_warp is not None and (stated := data.variances > 0).any():
            noise = torch.where(stated, noise * self.latent(data)[1] ** 2, noise)
        isotropic = self.noise.is_isotropic(data, warped=self.warp is not None)
        trained = [m for m in (self.kernel, self.terms, self.warp, self.discrete) if m is not None]
        parameters = tuple(p for module in trained for p in module.parameters() if p.requires_grad)
        return System(covariance, data, noise, parameters, isotropic)

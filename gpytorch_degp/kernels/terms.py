"""What `fit` may add to the default kernel: single inputs, a subspace, a short scale, a bowl."""

import math
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from ..calculus import chain_rule, elementwise_rays, operator_polynomials
from ..rows import Rows, side_by_side
from .additive import Additive
from .combinations import Mapped, Scaled, Sum
from .covariance import Covariance
from .radial import Gaussians, Radial, rbf_profile
from .translate import warped
from .warps import InputWarp

MAX_RANK = 4  # more directions than that are no better than the inputs themselves


@dataclass(frozen=True)
class Form:
    """Which of the `Terms` are in use.

    Attributes:
        additive: Terms in single inputs, beside the full interaction.
        subspace: How many learned directions join the inputs in the distance.
        rough: A short scale beside the long one.
        bowl: A quadratic in each input, in the mean.
    """

    additive: bool = False
    subspace: int = 0
    rough: bool = False
    bowl: bool = False


class Terms(torch.nn.Module):
    """k = σ² (a₀ φ(‖Δw/ℓ‖² + ‖ΔxᵀVM‖²) + Σᵢ aᵢ φ(Δwᵢ²/λᵢ²)), for warped inputs w.

    φ(s) = exp(−s/2) + c exp(−s/2ρ²). The shares a sum to 1, V holds fixed `directions`, and M is
    triangular. σ and ℓ are the default kernel's own. Any parameter may have a batch dimension.

    Args:
        unit: The data's range in each of the kernel's inputs, `(d,)`.
    """

    LIMITS: ClassVar = {
        "single_logit": (-30.0, 30.0),  # until the nugget hides one of the two parts
        "single_log_lengthscale": (math.log(1e-3), math.log(1e3)),
        "short_log_slope": (-15.0, 15.0),
        "short_log_ratio": (math.log(1e-4), math.log(0.7)),  # a longer one is the long scale again
        "subspace_log_rate": (-15.0, 8.0),
    }

    unit: Tensor
    directions: Tensor  # (d, MAX_RANK)
    bowl: Tensor  # (2, d): the coefficients of x and x²/2

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("unit", unit.clone())
        self.single_logit = Parameter(torch.zeros_like(unit))
        self.single_log_lengthscale = Parameter(torch.zeros_like(unit))
        # c is set through the short scale's slope, c/ρ², which the data pins down whatever ρ is.
        self.short_log_slope = Parameter(unit.new_zeros(1))
        self.short_log_ratio = Parameter(unit.new_full((1,), -1))
        self.subspace_log_rate = Parameter(unit.new_zeros(MAX_RANK))
        self.subspace_shear = Parameter(unit.new_zeros(math.comb(MAX_RANK, 2)))
        self.register_buffer("directions", unit.new_zeros(len(unit), MAX_RANK))
        self.register_buffer("bowl", unit.new_zeros(2, len(unit)))

    def in_use(self, form: Form) -> dict[str, int]:
        """For each parameter by name, how many of its first elements `form` uses."""
        singles = form.additive * len(self.unit)
        return {
            "single_logit": singles,
            "single_log_lengthscale": singles,
            "short_log_slope": int(form.rough),
            "short_log_ratio": int(form.rough),
            "subspace_log_rate": form.subspace,
            "subspace_shear": math.comb(form.subspace, 2),
        }

    def derived(self, form: Form) -> int:
        """How many numbers the kernel of `form` takes straight from the gradients."""
        return form.subspace * (len(self.unit) - form.subspace)

    def covariance(self, kernel: Kernel, warp: InputWarp | None, form: Form) -> Covariance:
        """The default `kernel`, on the output of any `warp`, with the terms of `form`."""
        profile = Gaussians(self.scales) if form.rough else rbf_profile
        parts: list[Covariance] = [Radial("RBFKernel", profile, kernel.base_kernel)]
        if form.additive:
            parts.append(Additive(partial(self._singles, form.rough)))
        parts = parts if warp is None else [warped(part, warp) for part in parts]
        if form.subspace:
            push = partial(self._with_subspace, kernel.base_kernel, warp, form.subspace)
            parts[0] = Mapped(Radial("RBFKernel", profile, None), push)
        if form.additive:
            parts = [Sum(Scaled(parts[0], lambda: self.shares()[..., 0]), parts[1])]
        return Scaled(parts[0], lambda: kernel.outputscale)

    def mean(self, rows: Rows) -> Tensor:
        """`rows` applied to the bowl, `(..., size)`."""
        x, (slope, curvature) = rows.X[..., None, :], self.bowl
        derivatives = [x * (slope + curvature * x / 2), slope + curvature * x, curvature]
        pairs = zip(operator_polynomials(rows), derivatives, strict=False)
        return rows.flatten(reduce(torch.add, ((c * term).sum(-1) for c, term in pairs)))

    def shares(self) -> Tensor:
        """a, `(..., 1 + d)`."""
        return torch.nn.functional.pad(self.single_logit, (1, 0)).softmax(-1)

    def scales(self) -> tuple[Tensor, Tensor]:
        """φ's weights (1, c), scaled to sum to 1, and its lengthscales (1, ρ), each `(..., 2)`."""
        log_weight = 2 * (self.short_log_slope + self.short_log_ratio)
        weights, ratios = (
            torch.nn.functional.pad(x, (1, 0)) for x in (log_weight, self.short_log_ratio)
        )
        return weights.softmax(-1), ratios.exp()

    def _singles(self, rough: bool) -> tuple[Tensor, Tensor]:
        weights = self.shares()[..., None, 1:]
        lengthscales = (self.single_log_lengthscale.exp() * self.unit)[..., None, :]
        if not rough:
            return weights, lengthscales
        shares, ratios = self.scales()
        return weights * shares[..., None], lengthscales * ratios[..., None]

    def projection(self, rank: int) -> Tensor:
        """VM, `(..., d, rank)`."""
        rates = self.subspace_log_rate[..., None, :rank].exp()
        i, j = torch.tril_indices(rank, rank, -1, device=rates.device)
        shear = self.subspace_shear.new_zeros(*self.subspace_shear.shape[:-1], rank, rank)
        shear[..., i, j] = self.subspace_shear[..., : len(i)]
        scaled = self.directions[:, :rank] * rates
        return scaled + scaled @ shear

    def _with_subspace(
        self, rbf: Kernel, warp: InputWarp | None, rank: int, rows: Rows
    ) -> list[Rows]:
        """The chain rule through x → (w/ℓ, xᵀVM)."""
        lengthscale, projection = rbf.lengthscale, self.projection(rank)

        def linear(ray: Tensor, warped_ray: Tensor, bends: bool = False) -> Tensor:
            projected = ray @ projection[..., None, :, :]
            return side_by_side(warped_ray / lengthscale[..., None, :], projected * (not bends))

        terms = [rows.X] if warp is None else warp.derivatives(rows.X, len(rows.slots))
        image = side_by_side(terms[0] / lengthscale, rows.X @ projection)
        if warp is None:
            return [rows.mapped(image, lambda ray: linear(ray, ray))]
        return chain_rule(
            rows,
            image,
            lambda rays: linear(rays[0], elementwise_rays(terms, rays), len(rays) > 1),
            per_input=True,
        )

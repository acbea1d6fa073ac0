"""A few directions along which f varies most."""

import math
from functools import partial
from typing import ClassVar

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from ...kernels.warps import InputWarp
from ...operators.calculus import chain_rule, elementwise_rays
from ...operators.rows import Rows, side_by_side
from .term import NOT_RADIAL, KernelTerm, MainKernel, Naming

MAX_RANK = 4  # more directions than that are no better than the inputs themselves


class Subspace(KernelTerm):
    """z = (w/ℓ, xᵀVM), where V holds `size` fixed `directions` and M is triangular."""

    CONFLICTS = NOT_RADIAL
    LIMITS: ClassVar = {"log_rate": (-15.0, 8.0)}
    directions: Tensor  # (d, MAX_RANK)

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.log_rate = Parameter(unit.new_zeros(MAX_RANK))
        self.shear = Parameter(unit.new_zeros(math.comb(MAX_RANK, 2)))
        self.register_buffer("directions", unit.new_zeros(len(unit), MAX_RANK))

    def projection(self, rank: int) -> Tensor:
        """VM, `(..., d, rank)`."""
        rates = self.log_rate[..., None, :rank].exp()
        i, j = torch.tril_indices(rank, rank, -1, device=rates.device)
        shear = self.shear.new_zeros(*self.shear.shape[:-1], rank, rank)
        shear[..., i, j] = self.shear[..., : len(i)]
        scaled = self.directions[:, :rank] * rates
        return scaled + scaled @ shear

    def reshaped(self, main: MainKernel, size: int) -> MainKernel:
        return main._replace(coordinates=partial(self._coordinates, main.rbf, main.warp, size))

    def in_use(self, name: str, size: int) -> int:
        return math.comb(size, 2) if name == "shear" else size

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        return f"varies mostly along {size} direction{'s' if size > 1 else ''}"

    def _coordinates(
        self, rbf: Kernel, warp: InputWarp | None, rank: int, rows: Rows
    ) -> list[Rows]:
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

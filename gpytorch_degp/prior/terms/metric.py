"""A distance that is also measured along a few learned directions."""

from functools import partial

from gpytorch.kernels import Kernel
from torch import Tensor
from torch.nn import Parameter

from ...kernels.warps import InputWarp
from ...operators.calculus import through_elementwise
from ...operators.rows import Rows, side_by_side
from .subspace import MAX_RANK
from .term import NOT_RADIAL, KernelTerm, MainKernel, Naming

SPREAD = 0.3  # of a direction's length, in inverse ranges; with a wider prior, V overfits


class Metric(KernelTerm):
    """z = (w/ℓ, wᵀV), for warped inputs w. All the entries of V, `(d, size)`, are learned."""

    CONFLICTS = NOT_RADIAL
    unit: Tensor

    def __init__(self, unit: Tensor) -> None:
        super().__init__()
        self.register_buffer("unit", unit.clone())
        self.entries = Parameter(unit.new_zeros(MAX_RANK * len(unit)))  # column by column

    def projection(self, rank: int) -> Tensor:
        """V, `(..., d, rank)`."""
        return (self.entries.unflatten(-1, (MAX_RANK, -1))[..., :rank, :] / self.unit).mT

    def reshaped(self, main: MainKernel, size: int) -> MainKernel:
        return main._replace(coordinates=partial(self._coordinates, main.rbf, main.warp, size))

    def penalties(self) -> list[Tensor]:
        return [(self.entries / SPREAD).square().sum(-1) * len(self.unit) / 2]

    def in_use(self, name: str, size: int) -> int:
        return size * len(self.unit)

    def described(self, rbf: Kernel, size: int, naming: Naming) -> str:
        return f"{size} learned direction{'s' if size > 1 else ''}"

    def _coordinates(
        self, rbf: Kernel, warp: InputWarp | None, rank: int, rows: Rows
    ) -> list[Rows]:
        lengthscale, V = rbf.lengthscale, self.projection(rank)

        def along(ray: Tensor) -> Tensor:
            return side_by_side(ray / lengthscale[..., None, :], ray @ V[..., None, :, :])

        parts = [rows] if warp is None else through_elementwise(warp.derivatives, rows)
        image = side_by_side(parts[0].X / lengthscale, parts[0].X @ V)
        return [part.mapped(image, along) for part in parts]

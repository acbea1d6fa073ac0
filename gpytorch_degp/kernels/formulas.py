"""Covariances of kernels that users write, with checks that autograd can be trusted on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from ..operators.calculus import directional, elementwise_derivatives
from ..operators.rows import Rows, Slot
from .covariance import Covariance, Pairing
from .matern import NODES
from .radial import Radial, profile_derivatives


@dataclass
class Formula(Covariance):
    """Any smooth k(x, x′), differentiated in forward mode for each pair of rows."""

    kernel: Kernel
    formula: Callable[[Tensor, Tensor], Tensor]

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        tables = [a.X[..., None, :], b.X[..., None, :], *(s.ray for s in a.slots + b.slots)]
        batch = torch.broadcast_shapes(self.kernel.batch_shape, *(t.shape[:-3] for t in tables))
        a, b = replace(a, present=None), replace(b, present=None)

        def right(table: Tensor) -> Tensor:
            return b.flatten(table, -3).expand(*batch, -1, -1)

        def left(table: Tensor) -> Tensor:
            # Rows lead, so that parameters shaped (*batch, 1, d) broadcast as in GPyTorch.
            flat = a.flatten(table, -3).expand(*batch, -1, -1)
            return flat.movedim(-2, 0)[..., None, :] if pairing is Pairing.ALL else flat

        def placed(rows: Rows, side: Callable[[Tensor], Tensor]) -> list[Slot]:
            return [
                Slot(side(ray), None if idle is None else side(idle[..., None])[..., 0])
                for ray, idle in rows.slots
            ]

        def right_applied(x1: Tensor) -> Tensor:
            return directional(lambda x2: self.formula(x1, x2), right(tables[1]), placed(b, right))

        if a.slots:
            flat = directional(right_applied, left(tables[0]), placed(a, left))
        else:  # a mean's case: forward mode cannot be exported for an open number of points
            flat = _in_reverse(self.formula, left(tables[0]), right(tables[1]), placed(b, right))
        if pairing is Pairing.DIAGONAL:
            return factor * pairing.left(flat.unflatten(-1, a.shape))
        return factor * flat.movedim(0, -2).reshape(*batch, *a.shape, *b.shape)

    def copies(self, d: int) -> int:
        """Each entry has its own pair of points, and their tangents."""
        return 25 * d

    @torch.no_grad()
    def check(self, order: int, probe: Rows | None) -> None:
        """A derivative's variance must be the limit of its covariance with nearby points."""
        if probe is None or (X := probe.X).shape[-2] == 0:
            return
        x, spread = X[..., :1, :], X.amax(-2, keepdim=True) - X.amin(-2, keepdim=True)
        ray = torch.where(spread > 0, spread, 1)
        nearby = x + ray * X.new_tensor([0, 1e-4, 1e-6])[:, None]
        for p in range(1, order + 1):
            slots = (Slot(ray[..., None, :]),) * p
            row = self.matrix(Rows(x, slots), Rows(nearby, slots))
            at_zero, near = row[..., :1], row[..., 1:]
            agrees = (near - at_zero).abs() <= 0.02 * at_zero + 1e-6 * near.abs().amax()
            vanishes = (at_zero == 0) & (near[..., 1:].abs() <= 0.1 * near[..., :1].abs())
            if not (at_zero.isfinite().all() and (agrees.any(-1, True) | vanishes).all()):
                raise _not_smooth(type(self.kernel).__name__, p)


class Profile(Radial):
    """A radial kernel whose profile comes from the user."""

    @torch.no_grad()
    def check(self, order: int, probe: Rows | None) -> None:
        """The profile's derivatives at 0 must be the limits of those nearby."""
        lengthscale: Tensor = self.kernel.lengthscale  # type: ignore[assignment,union-attr]
        s = lengthscale.new_tensor([[0, 1e-7]]).double().expand(*lengthscale.shape[:-2], 1, 2)
        for p, term in enumerate(profile_derivatives(self.profile, s, order)[1:], start=1):
            at_zero, near = (-1) ** p * term[..., 0], (-1) ** p * term[..., 1]
            if not ((near - at_zero).abs() < 0.02 * at_zero).all():
                raise _not_smooth(self.name, p)


@dataclass
class Matern(Radial):
    """A Matérn kernel, which has derivatives of order below ν."""

    nu: float

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return _up_to_order(math.ceil(self.nu) - 1, super().block, a, b, pairing, factor)

    def check(self, order: int, probe: Rows | None) -> None:
        if order >= self.nu and _is_moved(probe):
            raise ValueError(
                f"{self.name} with nu={self.nu} has no derivative of order {order}; "
                f"use HalfIntegerMaternKernel(nu={order + 0.5}) or a smoother kernel."
            )


class GeneralMatern(Matern):
    """Its `nu` is the start of a learned one."""

    def copies(self, d: int) -> int:
        return 8 + 8 * NODES // (1 + d) ** 2


@dataclass
class ValuesOnly(Covariance):
    """An unknown kernel. Its `forward` may clamp distances, so it is never differentiated."""

    kernel: Kernel

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        return _up_to_order(0, self._of_values, a, b, pairing, factor)

    def _of_values(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        batch = torch.broadcast_shapes(a.X.shape[:-2], b.X.shape[:-2])
        x1, x2 = a.X.expand(*batch, -1, -1), b.X.expand(*batch, -1, -1)
        if pairing is Pairing.ALL:
            return factor * to_dense(self.kernel.forward(x1, x2))[..., :, None, :, None]
        found = self.kernel.forward(x1, x2, diag=True)
        if isinstance(found, LinearOperator):  # some kernels ignore `diag`
            found = found.diagonal(dim1=-2, dim2=-1)
        return factor * found[..., None, None, None]

    def check(self, order: int, probe: Rows | None) -> None:
        if order > 0 and _is_moved(probe):
            raise ValueError(
                f"{type(self.kernel).__name__} cannot be differentiated safely. "
                "Write it as a subclass of RadialKernel or SmoothKernel, or keep it to columns "
                "with no derivatives by active_dims."
            )


def _is_moved(probe: Rows | None) -> bool:
    return probe is None or any(slot.ray.any() for slot in probe.slots)


def _up_to_order(
    highest: float, block: Callable, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float
) -> Tensor:
    """`block`, for rows that `check` lets past the `highest` order since their rays are zero."""
    lower = [replace(rows, slots=()) if len(rows.slots) > highest else rows for rows in (a, b)]
    result = block(*lower, pairing, factor)
    for rows, own, side in zip((a, b), lower, (pairing.left, pairing.right), strict=True):
        result = result if own is rows else result * side(rows.value_part())
    return result


def _in_reverse(
    formula: Callable[[Tensor, Tensor], Tensor], x1: Tensor, x2: Tensor, slots: list[Slot]
) -> Tensor:
    """`slots` applied to x2. Each pair steps along the ray on its own, so one pass serves all."""
    if not slots:
        return formula(x1, x2)
    (ray, idle), start = slots[0], torch.zeros_like(x1[..., 0] + x2[..., 0])
    value, slope = elementwise_derivatives(
        lambda step: _in_reverse(formula, x1, x2 + step[..., None] * ray, slots[1:]), start, 1
    )
    return slope if idle is None else slope + idle * value


def _not_smooth(name: str, order: int) -> ValueError:
    return ValueError(
        f"{name} has no derivative of order {order} that autograd can find at zero distance. "
        "Write it without sqrt, abs or clamp of the distance, or use HalfIntegerMaternKernel."
    )

"""Derivative covariances of k = φ(‖x − x′‖²/ℓ²), at any order, from φ's derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from itertools import combinations, cycle, islice

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ..arguments.arrays import is_transformed
from ..operators.calculus import Function, elementwise_derivatives
from ..operators.rows import Rows, piece_size
from .covariance import Covariance, Pairing, RadialForm


def squared_distances(z1: Tensor, z2: Tensor) -> Tensor:
    """‖z1 − z2‖², `(..., n, m)`: exact near zero, and differentiable any number of times."""
    exact = _distances(z1.detach(), z2.detach()) ** 2
    if not any(z.requires_grad or is_in_forward_mode(z) for z in (z1, z2)):
        return exact
    # The expanded square cancels badly, so it supplies the derivatives but not the value.
    expanded = z1.square().sum(-1)[..., None] + z2.square().sum(-1)[..., None, :] - 2 * z1 @ z2.mT
    return exact + (expanded - expanded.detach())


def _distances(z1: Tensor, z2: Tensor) -> Tensor:
    if z1.is_cpu:
        return torch.cdist(z1, z2, compute_mode="donot_use_mm_for_euclid_dist")
    # On CUDA, that gives a whole block of threads to each pair.
    a, b = torch.broadcast_tensors(z1[..., None, :], z2[..., None, :, :])
    step = piece_size(a.shape[:-1].numel(), a.device)
    parts = zip(a.split(step, -1), b.split(step, -1), strict=True)
    return reduce(torch.add, ((u - v).square().sum(-1) for u, v in parts)).sqrt()


def is_in_forward_mode(z: Tensor) -> bool:
    """Or else in any other transform of `torch.func`."""
    return is_transformed(z) or unpack_dual(z).tangent is not None


def rbf_profile(s: Tensor) -> Tensor:
    return torch.exp(-0.5 * s)


@dataclass
class Mixture:
    """The profile Σⱼ wⱼ (1 + s/2αρⱼ²)^−α, which is a sum of Gaussians if there is no α.

    Attributes:
        scales: Gives w and ρ, each `(*batch, J)`. By default, both are just 1.
        tail: Gives α, `(*batch, 1)`.
    """

    scales: Callable[[], tuple[Tensor, Tensor]] | None
    tail: Callable[[], Tensor] | None

    def __call__(self, s: Tensor) -> Tensor:
        return self.derivatives(s[..., None, :], 0)[0][..., 0, :]

    def derivatives(self, s: Tensor, order: int) -> list[Tensor]:
        """As `profile_derivatives`."""
        scales = self.scales() if self.scales else (s.new_ones(1), s.new_ones(1))
        weights, ratios = (part[..., None, None] for part in scales)
        rates = -(ratios**-2)
        exponent = rates / 2 * s[..., None, :, :]
        if self.tail is None:
            terms = weights * exponent.exp()
            return [(terms * rates**p).sum(-3) for p in range(order + 1)]
        alpha = self.tail()[..., None, None]
        found = [weights * (-alpha * (-exponent / alpha).log1p()).exp()]
        for p in range(order):
            found.append(found[p] * (rates * (alpha + p)) / (alpha - exponent))
        return [term.sum(-3) for term in found]


def profile_derivatives(profile: Function, s: Tensor, order: int) -> list[Tensor]:
    """Derivatives 0..`order` of `profile` with respect to s/2, at `s`, `(..., n, m)`."""
    if profile is rbf_profile:  # the default, for which autograd is needless overhead
        value = profile(s)
        return list(islice(cycle([value, -value]), order + 1))
    if isinstance(profile, Mixture):
        return profile.derivatives(s, order)
    terms = elementwise_derivatives(lambda half: profile(2 * half), s.flatten(-2) / 2, order)
    return [term.unflatten(-1, s.shape[-2:]) for term in terms]


@dataclass
class Radial(Covariance):
    """k = profile(s), where s is the squared distance in lengthscales."""

    name: str
    profile: Function  # on (..., P), so that parameters of shape (*batch, 1) broadcast
    kernel: Kernel | None  # holds the lengthscale; None means 1

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        centre = b.X.detach().sum(-2, keepdim=True) / max(b.shape[0], 1)
        if a is b:
            a = b = self._in_lengthscales(a, centre)
        else:
            a, b = self._in_lengthscales(a, centre), self._in_lengthscales(b, centre)
        if pairing is Pairing.ALL:
            s = squared_distances(a.X, b.X)
        else:
            s = (a.X - b.X).square().sum(-1, keepdim=True)
        terms = profile_derivatives(self.profile, s, len(a.slots) + len(b.slots))
        terms = [factor * term[..., :, None, :, None] for term in terms]
        return _Expansion(a, b, pairing, terms).total()

    def radial_form(self, rows: Rows) -> RadialForm:
        return RadialForm(self.profile, self._in_lengthscales(rows, 0.0), per_input=True)

    def _in_lengthscales(self, rows: Rows, centre: Tensor | float) -> Rows:
        if self.kernel is None:
            return rows.mapped(rows.X - centre, lambda ray: ray)
        lengthscale = self.kernel.lengthscale
        if lengthscale.shape[-1] not in (1, rows.X.shape[-1]):
            raise ValueError(
                f"{self.name} has ard_num_dims={lengthscale.shape[-1]}; "
                f"expected {rows.X.shape[-1]}, the number of its inputs."
            )
        return rows.mapped(
            (rows.X - centre) / lengthscale, lambda ray: ray / lengthscale[..., None, :]
        )


class _Expansion:
    """Applies the slots of both sides to ψ(h), where h = ½‖z − z′‖².

    h is quadratic, so each ray either differentiates h alone or pairs up with one other ray,
    and either way raises the order of ψ by one. Shared sub-sums are computed once.
    """

    def __init__(self, a: Rows, b: Rows, pairing: Pairing, profile_terms: list[Tensor]) -> None:
        slots = [(s, pairing.left) for s in a.slots] + [(s, pairing.right) for s in b.slots]
        self.idles = [None if slot.idle is None else side(slot.idle) for slot, side in slots]
        self.singles = _singles(a, b, pairing)
        self.pairs = {}
        for i, j in combinations(range(len(slots)), 2):
            (u, side), v = (slots[i][0].ray, slots[i][1]), slots[j][0].ray
            across = i < len(a.slots) <= j
            self.pairs[i, j] = pairing.dot(-u, v) if across else side((u * v).sum(-1))
        self.known: dict[tuple[tuple[int, ...], int], Tensor] = {
            ((), order): term for order, term in enumerate(profile_terms)
        }

    def total(self) -> Tensor:
        return self._applied(tuple(range(len(self.singles))), 0)

    def _applied(self, slots: tuple[int, ...], order: int) -> Tensor:
        """`slots` applied to ψ's derivative of `order`."""
        if (slots, order) not in self.known:
            first, rest = slots[0], slots[1:]
            terms = [
                (self.pairs[first, other], self._applied(rest[:i] + rest[i + 1 :], order + 1))
                for i, other in enumerate(rest)
            ]
            if (idle := self.idles[first]) is not None:
                terms.append((idle, self._applied(rest, order)))
            total = self.singles[first] * self._applied(rest, order + 1)
            for weight, term in terms:
                total.addcmul_(weight, term)
            self.known[slots, order] = total
        return self.known[slots, order]


def _singles(a: Rows, b: Rows, pairing: Pairing) -> list[Tensor]:
    """The derivative of ½‖z − z′‖² along each ray of `a`, and then of `b`."""
    if pairing is Pairing.DIAGONAL:  # `dot` would copy shared rays for every point
        sides = (a, a.X - b.X), (b, b.X - a.X)
        return [pairing.left(_own_dot(ray, gap)) for rows, gap in sides for ray, _ in rows.slots]
    z1, z2 = a.X[..., None, :], b.X[..., None, :]
    return [
        *(pairing.left(_own_dot(u, a.X)) - pairing.dot(u, z2) for u, _ in a.slots),
        *(pairing.right(_own_dot(v, b.X)) - pairing.dot(z1, v) for v, _ in b.slots),
    ]


def _own_dot(rays: Tensor, X: Tensor) -> Tensor:
    """Each point's rays times that point, `(..., n, k)`, without copying shared rays."""
    return X @ rays[..., 0, :, :].mT if rays.shape[-3] == 1 else (rays * X[..., None, :]).sum(-1)

"""A kernel for functions that permuting their inputs leaves unchanged."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from ..operators.rows import Rows
from .covariance import Covariance, Pairing

MAX_GROUP = 720  # all the orders of six things; the work grows at least in proportion


class SymmetricKernel(Kernel):
    """k(x, x′) = Σ_P Σ_Q kernel(Px, Qx′)/g², over a group of g permutations of the inputs.

    Its functions satisfy f(Px) = f(x). If `kernel` is unchanged by permuting both its arguments,
    as one with a single lengthscale is, one of the sums suffices, and the work grows with g.
    Otherwise it grows with g². A model scales inputs that swap places by one common range.

    Args:
        kernel: Any kernel on all the columns.
        permutations: Each lists all the column numbers, in a new order. The group is what they
            generate, so one swap stands for itself and the identity.
        kwargs: As for `gpytorch.kernels.Kernel`.
    """

    permutations: Tensor  # (|G|, d)

    def __init__(self, kernel: Kernel, permutations: Iterable[Sequence[int]], **kwargs: Any):
        super().__init__(**kwargs)
        self.base_kernel = kernel
        self.register_buffer("permutations", torch.tensor(_generated(permutations)))
        # Filled on first use. A model would take a plain bool's change for a new setting.
        self._invariant: list[bool] = []

    def expand_batch(self, *sizes: Any) -> SymmetricKernel:
        """GPyTorch's own would give the permutations a batch too."""
        return self._around(self.base_kernel.expand_batch(*sizes))

    def __getitem__(self, index: Any) -> SymmetricKernel:
        return self._around(self.base_kernel[index])

    def _around(self, kernel: Kernel) -> SymmetricKernel:
        dims = None if self.active_dims is None else self.active_dims.tolist()
        made = SymmetricKernel(kernel, self.permutations.tolist(), active_dims=dims)
        return made.to(self.permutations.device)

    def is_invariant(self, X: Tensor) -> bool:
        """Whether kernel(Px, Px′) = kernel(x, x′) for any parameters, near the points `X`."""
        if X.shape[-1] != self.permutations.shape[-1]:
            raise ValueError(
                f"SymmetricKernel permutes {self.permutations.shape[-1]} columns; expected "
                f"{X.shape[-1]}, the number of its inputs."
            )
        if not self._invariant and X.numel():
            self._invariant = [_is_invariant(self.base_kernel, self.permutations, X)]
        return any(self._invariant)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        lefts = self.permutations[:1] if self.is_invariant(x1) else self.permutations
        terms = [
            to_dense(self.base_kernel(x1[..., p], x2[..., q], diag=diag, **params))
            for p in lefts
            for q in self.permutations
        ]
        return reduce(torch.add, terms) / len(terms)


@dataclass
class Symmetric(Covariance):
    """The covariance of a `SymmetricKernel`, from that of the kernel inside it."""

    inner: Covariance
    kernel: SymmetricKernel

    def block(self, a: Rows, b: Rows, pairing: Pairing, factor: Tensor | float) -> Tensor:
        lefts, rights = [a] if self.kernel.is_invariant(b.X) else self.images(a), self.images(b)
        factor = factor / (len(lefts) * len(rights))
        terms = (self.inner.block(u, v, pairing, factor) for u in lefts for v in rights)
        return reduce(torch.add, terms)

    def check(self, order: int, probe: Rows | None) -> None:
        if probe is not None:
            self.kernel.is_invariant(probe.X)
        for image in [None] if probe is None else self.images(probe):
            self.inner.check(order, image)

    def copies(self, d: int) -> int:
        sides = 1 if any(self.kernel._invariant) else 2
        return len(self.kernel.permutations) ** sides * self.inner.copies(d)

    def images(self, rows: Rows) -> list[Rows]:
        """`rows` under each permutation."""
        return [rows.on_columns(order) for order in self.kernel.permutations]


def _generated(permutations: Iterable[Sequence[int]]) -> list[tuple[int, ...]]:
    """The smallest group that holds them, with the identity first."""
    given = [torch.as_tensor(each).tolist() for each in permutations]
    identity = list(range(len(given[0]))) if given and isinstance(given[0], list) else []
    if not identity or any(not isinstance(p, list) or sorted(p) != identity for p in given):
        raise ValueError(
            f"permutations is {given}; expected lists that each hold the column numbers, from 0, "
            "exactly once."
        )
    group = [tuple(identity)]
    for element in group:
        group += sorted({tuple(element[int(i)] for i in p) for p in given}.difference(group))
        if len(group) > MAX_GROUP:
            raise ValueError(f"permutations generate a group of more than {MAX_GROUP}, the limit.")
    return group


@torch.no_grad()
def _is_invariant(kernel: Kernel, permutations: Tensor, X: Tensor) -> bool:
    generator = torch.Generator().manual_seed(0)

    def draws(like: Tensor) -> Tensor:
        return torch.rand(like.shape, generator=generator, device="cpu").to(like)

    # Lengthscales that start equal need not stay so, and data may lie on a mirror plane.
    kernel, X = copy.deepcopy(kernel), X.detach().flatten(0, -2)
    for parameter in kernel.parameters():
        parameter.add_(0.1 * parameter.requires_grad * draws(parameter))
    X = X[:3].repeat(2, 1)
    X = X + 0.05 * draws(X) * (X.amax() - X.amin() + 1e-3)
    plain, *others = (to_dense(kernel(X[:, order])) for order in permutations)
    # A kernel that cannot tell these points apart, or relates none of them, shows nothing.
    telling = (plain - plain.diagonal(0, -2, -1)[..., None]).abs().minimum(plain.abs()).max()
    return all((other - plain).abs().max() < 1e-7 * telling for other in others)

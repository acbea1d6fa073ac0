"""Finds the lengthscales inside a composed kernel, and the inputs that they measure."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel, PeriodicKernel
from torch import Tensor

from .custom import WarpedKernel
from .networks import pointwise
from .parts import direct_parts
from .warps import InputWarp


class Measured(NamedTuple):
    kernel: Kernel
    span: Tensor  # the range of the data, in the shape and units of the kernel's lengthscale
    axes: Tensor | None  # the inputs that it measures; None if it measures features or angles


@torch.no_grad()
def lengthscales_in(kernel: Kernel, X: Tensor) -> list[Measured]:
    """Each part of `kernel` that has a lengthscale, when `kernel` is called on `X`, `(n, d)`."""
    return list(_walk(kernel, X, torch.arange(X.shape[-1], device=X.device)))


def _walk(
    kernel: Kernel, X: Tensor, axes: Tensor | None, select: bool = True
) -> Iterator[Measured]:
    if select and kernel.active_dims is not None:
        dims = kernel.active_dims.reshape(-1)
        X, axes = X[:, dims], None if axes is None else axes[dims]
    if isinstance(kernel, PeriodicKernel):
        yield Measured(kernel, torch.ones_like(kernel.lengthscale), None)
    elif kernel.has_lengthscale:
        span = X.amax(0) - X.amin(0)
        span = span if len(span) == kernel.lengthscale.shape[-1] else span.square().mean().sqrt()
        yield Measured(kernel, torch.where(span > 0, span, 1).expand_as(kernel.lengthscale), axes)
    if isinstance(kernel, WarpedKernel):
        X = pointwise(kernel.feature_map)(X)
        axes = axes if isinstance(kernel.feature_map, InputWarp) else None
    for part, selects in direct_parts(kernel):
        yield from _walk(part, X, axes, selects)

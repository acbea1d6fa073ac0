"""What the parts of a composed kernel need from the scaling of its inputs."""

from collections.abc import Iterator

import torch
from gpytorch.kernels import IndexKernel, Kernel, ScaleKernel

from .custom import WarpedKernel
from .symmetric import SymmetricKernel


def parts_on_inputs(
    kernel: Kernel, axes: list[int], select: bool = True
) -> Iterator[tuple[Kernel, list[int]]]:
    """Each part that sees the inputs `axes` themselves, and not features; with those it sees."""
    if select and kernel.active_dims is not None:
        axes = [axes[i] for i in kernel.active_dims.reshape(-1).tolist()]
    yield kernel, axes
    for part, selects in () if isinstance(kernel, WarpedKernel) else direct_parts(kernel):
        yield from parts_on_inputs(part, axes, selects)


def direct_parts(kernel: Kernel) -> Iterator[tuple[Kernel, bool]]:
    """Each with whether its `active_dims` apply; a `ScaleKernel` takes over those of its base."""
    for child in kernel.children():
        for part in child if isinstance(child, torch.nn.ModuleList) else [child]:
            if isinstance(part, Kernel):
                yield part, not isinstance(kernel, ScaleKernel)


def named_axes(kernel: Kernel, d: int) -> set[int]:
    """The inputs that some part picks out with `active_dims`."""
    parts = parts_on_inputs(kernel, list(range(d)))
    return {axis for part, axes in parts if part.active_dims is not None for axis in axes}


def coded_axes(kernel: Kernel, d: int) -> list[int]:
    """The inputs that are read as whole numbers, and so must not be scaled."""
    parts = parts_on_inputs(kernel, list(range(d)))
    return [axis for part, axes in parts if isinstance(part, IndexKernel) for axis in axes]


def swapped_axes(kernel: Kernel, d: int) -> list[list[int]]:
    """The sets of inputs that a symmetry moves among each other, and so must be scaled alike."""
    return [
        [axes[i] for i in orbit]
        for part, axes in parts_on_inputs(kernel, list(range(d)))
        if isinstance(part, SymmetricKernel) and part.permutations.shape[-1] == len(axes)
        for orbit in part.permutations.mT.tolist()
    ]
